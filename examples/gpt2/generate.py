"""Loads the trained weights back into the Python model, and continues a prompt."""

import argparse

from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="a run's model.safetensors")
    parser.add_argument("prompt")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.load_state_dict(load_file(arguments.weights))

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(arguments.prompt, return_tensors="pt")
    tokens = model.generate(
        **prompt, max_new_tokens=40, do_sample=True, pad_token_id=tokenizer.eos_token_id
    )
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()

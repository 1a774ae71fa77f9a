"""Loads the trained adapters back into the peft model, and saves them in peft's own format."""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

DATA = Path(__file__).parent / "data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="a run's model.safetensors")
    weights = parser.parse_args().weights

    config = LoraConfig.from_pretrained(DATA)
    base = AutoModelForCausalLM.from_pretrained(config.base_model_name_or_path)
    model = get_peft_model(base, config)
    model.load_state_dict(model.state_dict() | load_file(weights))
    model.save_pretrained(weights.parent / "adapter")
    print("wrote", weights.parent / "adapter")


if __name__ == "__main__":
    main()

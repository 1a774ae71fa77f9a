"""Exports a pretrained language model, and splits a text file into training and validation."""

import argparse
from pathlib import Path

import roundpen
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

DATA = Path(__file__).parent / "data"
MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file; its last tenth is held out")
    text = parser.parse_args().text.read_text(encoding="utf-8-sig")
    cut = len(text) * 9 // 10
    DATA.mkdir(exist_ok=True)
    (DATA / "train.txt").write_text(text[:cut], encoding="utf-8")
    (DATA / "val.txt").write_text(text[cut:], encoding="utf-8")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(DATA)

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    # The labels are the tokens themselves: the model shifts them, so the data must not.
    tokens = torch.zeros(1, 8, dtype=torch.long)
    # An attention_mask would rule out FlashAttention. Blocks of text need none: their only padding
    # comes last, where no token attends to it, and has no labels.
    example = {"input_ids": tokens, "labels": tokens}
    print("wrote", roundpen.export(model, example, DATA / "model.pt2", dynamic=1, outputs=[]))


if __name__ == "__main__":
    main()

"""Exports DistilBERT as a classifier, and splits a file of labelled texts for training on it."""

import argparse
import ast
import json
import random
import sysconfig
from pathlib import Path

import roundpen
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

DATA = Path(__file__).parent / "data"
MODEL = "distilbert/distilbert-base-uncased"
PACKAGES = ["asyncio", "email", "logging", "xml"]


def docstrings() -> list[dict[str, str]]:
    """The first paragraphs of the standard library's docstrings, each labelled with its package."""
    packages: dict[str, str] = {}
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                    if len(words) >= 5:
                        packages.setdefault(" ".join(words), package)
    return [{"text": text, "label": package} for text, package in packages.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help='JSON Lines with "text" and "label"')
    file = parser.parse_args().file
    if file is None:
        rows = docstrings()
    else:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
        rows = [json.loads(line) for line in lines if line.strip()]
    random.Random(0).shuffle(rows)
    cut = len(rows) * 4 // 5
    DATA.mkdir(exist_ok=True)
    for name, part in [("train", rows[:cut]), ("val", rows[cut:])]:
        (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(DATA)

    # Labels that are numbers are the classes as they stand, and may start above 0.
    labels = {row["label"] for row in rows}
    classes = max([len(labels), *(int(label) + 1 for label in labels if str(label).isdigit())])
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=classes)
    tokens = torch.ones(2, 8, dtype=torch.long)
    example = {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "labels": torch.zeros(2, dtype=torch.long),
    }
    print("wrote", roundpen.export(model, example, DATA / "model.pt2", dynamic=1))


if __name__ == "__main__":
    main()

"""Writes the UCI handwritten digits, as scikit-learn ships them, to data/ beside this file."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def main() -> None:
    digits = load_digits()
    x, y = digits.images.astype(np.float32), digits.target.astype(np.int64)
    rows = np.arange(len(y))
    train, rest = train_test_split(rows, test_size=0.4, stratify=y, random_state=0)
    val, test = train_test_split(rest, test_size=0.5, stratify=y[rest], random_state=0)
    folder = Path(__file__).with_name("data")
    folder.mkdir(exist_ok=True)
    for name, chosen in [("train", train), ("val", val), ("test", test)]:
        save_file({"x": x[chosen], "y": y[chosen]}, folder / f"{name}.safetensors")


if __name__ == "__main__":
    main()

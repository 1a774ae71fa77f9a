"""Exports a small ResNet, and writes some of Fashion-MNIST out as folders of PNG files."""

import argparse
import gzip
import shutil
from pathlib import Path

import numpy as np
import roundpen
import torch
from PIL import Image
from transformers import ResNetConfig, ResNetForImageClassification

DATA = Path(__file__).parent / "data"
CLASSES = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
]


class Classifier(torch.nn.Module):
    """Gives a `transformers` model the names that an image folder has."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        config = ResNetConfig(
            embedding_size=32,
            hidden_sizes=[32, 64],
            depths=[1, 1],
            layer_type="basic",
            num_labels=classes,
        )
        self.resnet = ResNetForImageClassification(config)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.resnet(pixel_values=x).logits
        return {"loss": torch.nn.functional.cross_entropy(logits, y), "logits": logits}


def write_folder(source: Path, prefix: str, folder: Path, count: int) -> None:
    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((source / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    shutil.rmtree(folder, ignore_errors=True)
    for number, (pixels, label) in enumerate(zip(images[:count], labels[:count], strict=True)):
        path = folder / CLASSES[label] / f"{number:05}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where Fashion-MNIST's four IDX files are")
    parser.add_argument("--images", type=int, default=12_000, help="how many to train on")
    args = parser.parse_args()
    write_folder(args.folder, "train", DATA / "train", args.images)
    write_folder(args.folder, "t10k", DATA / "val", args.images // 6)

    torch.manual_seed(0)
    example = {"x": torch.zeros(2, 3, 28, 28), "y": torch.zeros(2, dtype=torch.long)}
    print("wrote", roundpen.export(Classifier(len(CLASSES)), example, DATA / "model.pt2"))


if __name__ == "__main__":
    main()

"""Exports a small convolutional network, and links the Fashion-MNIST files beside it."""

import argparse
from pathlib import Path

import roundpen
import torch
from torch import nn
from torch.nn import functional as F

DATA = Path(__file__).parent / "data"


def stage(inputs: int, outputs: int) -> nn.Module:
    # Pooling first leaves batch norm a quarter of the work.
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(stage(1, 16), stage(16, 32))
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
        )

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        # Pixels arrive as they are stored, from 0 to 255. Channels last is the CPU's fast layout.
        images = (x / 255).to(memory_format=torch.channels_last)
        logits = self.head(self.features(images))
        accuracy = (logits.argmax(1) == y).float().mean()
        return {"loss": F.cross_entropy(logits, y), "acc": accuracy, "logits": logits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of the four IDX files")
    folder = parser.parse_args().folder.resolve()
    if not (folder / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"{folder} has no train-images-idx3-ubyte.gz")

    torch.manual_seed(0)
    example = {"x": torch.zeros(1, 1, 28, 28), "y": torch.zeros(1, dtype=torch.long)}
    print("wrote", roundpen.export(Network(), example, DATA / "model.pt2"))
    (DATA / "idx").unlink(missing_ok=True)
    (DATA / "idx").symlink_to(folder)


if __name__ == "__main__":
    main()

"""Exports the model. Change it, run `python model.py`, and train again."""

from pathlib import Path

import roundpen
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
        )

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        """Takes the batch's tensors by name. Scalars besides the loss become metrics."""
        logits = self.layers(x)
        accuracy = (logits.argmax(1) == y).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, y), "acc": accuracy, "logits": logits}


if __name__ == "__main__":
    torch.manual_seed(0)
    example = {"x": torch.zeros(1, 2), "y": torch.zeros(1, dtype=torch.long)}
    roundpen.export(Classifier(), example, Path(__file__).with_name("model.pt2"))

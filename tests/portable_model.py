"""Exports a model with many kinds of layer, with dropout and without, and prints torch's version.

Its weights come from NumPy, so that they are the same under every version of torch.
"""

import numpy as np
import roundpen
import torch
from torch import nn
from torch.nn import functional as F


class Medley(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(2, 8, 1, bias=False), nn.BatchNorm1d(8))
        self.recurrent = nn.GRU(8, 8, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Dropout(dropout), nn.Linear(8, 3))
        random = np.random.default_rng(0)
        for weight in self.parameters():
            weight.data = torch.tensor(random.normal(0, 0.3, weight.shape), dtype=torch.float32)

    def forward(self, x, y):
        hidden = self.recurrent(self.convolution(x.view(-1, 2, 4)).transpose(1, 2))[0]
        hidden = F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True)
        return {"loss": F.cross_entropy(self.head(hidden.mean(1)), y)}


if __name__ == "__main__":
    example = {"x": torch.zeros(4, 8), "y": torch.zeros(4, dtype=torch.long)}
    roundpen.export(Medley(0.0), example, "plain.pt2")
    roundpen.export(Medley(0.3), example, "dropout.pt2")
    print(torch.__version__)

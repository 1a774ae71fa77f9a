"""A LightningModule on handwritten digits. Only the last statement differs from Lightning's."""

import sys
from typing import Any

import lightning as L
import roundpen
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        x, y = batch
        loss = F.cross_entropy(self.net(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        x, y = batch
        self.log("val_acc", (self.net(x).argmax(1) == y).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)]


torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
everything = TensorDataset(torch.tensor(pixels).float() / 16, torch.tensor(digits))
train, val = random_split(everything, [0.8, 0.2])
loaders = DataLoader(train, batch_size=32, shuffle=True), DataLoader(val, batch_size=128)

# In place of L.Trainer(max_epochs=10, devices=2).fit(Classifier(), *loaders)
roundpen.Trainer(
    {"out": sys.argv[1], "trainer": {"max_epochs": 10, "ranks": 2}, "tracker": {"use": "csv"}}
).fit(Classifier(), *loaders)

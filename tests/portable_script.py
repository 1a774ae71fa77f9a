"""Trains a model in Python, straight and through a resume, and in eager PyTorch beside them.

It needs only torch, so that it runs beside the wheel and in the GPU bundle.
Arguments: `[trainer]` as JSON, and `native` or `python` for the kind of optimizer.
"""

import json
import os
import sys

import roundpen
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
TRAINER, IN_PYTHON = json.loads(sys.argv[1]), sys.argv[2] == "python"
IS_SHARDED = TRAINER.get("strategy") == "fsdp"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, y):
        if dist.is_initialized():
            dist.all_reduce(x.sum())
        hidden = checkpoint(self.middle, self.first(x).tanh(), use_reentrant=not IS_SHARDED)
        return {
            "loss": (self.last(hidden)[:, 0] - y).square().mean(),
            "weight": torch.tensor(len(x)),
        }


def fit(out, steps, **tables):
    model = Net()
    own = {"optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9)} if IN_PYTHON else {}
    settings = {
        "out": out,
        "data": {"batch_size": 4, "shuffle": False, "num_workers": 1},
        "trainer": {**TRAINER, "max_steps": steps},
        "optimizer": None if IN_PYTHON else {"kind": "sgd", "lr": 0.1, "momentum": 0.9},
        "fsdp": {"units": "first"} if IS_SHARDED else None,
        "ema": {},
        **tables,
    }
    trainer = roundpen.Trainer(settings)
    trainer.fit(model, samples, samples, resume=True, **own)
    return trainer.rank


torch.manual_seed(1)
x, y = torch.randn(13, 4), torch.randn(13)
samples = [{"x": one, "y": target} for one, target in zip(x, y, strict=True)]

device = TRAINER["device"]
eager = Net().to(device)
optimizer = torch.optim.SGD(eager.parameters(), 0.1, 0.9)
for rows in [*torch.arange(13).split(4)] * 2:
    optimizer.zero_grad()
    eager(x[rows].to(device), y[rows].to(device))["loss"].backward()
    optimizer.step()

fit("straight", 8, tracker={"use": "csv"})
fit("resumed", 3)
if fit("resumed", 8) == 0:
    torch.save(eager.cpu().state_dict(), "eager.pt")

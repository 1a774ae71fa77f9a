"""What the scripts here share. Each trains without Roundpen, then with it until a crash, then resumes."""

import json
import os
import sys
from pathlib import Path

import torch

STEPS, SAVES_EVERY, CRASHES_AT = 8, 4, 7
OPTIONS = {"trackers": json.loads(sys.argv[1]), "tracker_wait": 1}


class Crash(Exception):
    pass


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


def samples():
    """Two epochs of four steps, with two ranks that take two samples a step."""
    return list(torch.randn(16, 3, generator=torch.Generator().manual_seed(1)))


def loss_of(model, x):
    return (model(x) - x.sum(-1, keepdim=True)).square().mean()


def picture(rank):
    return torch.full((3, 2, 2), 100 + rank, dtype=torch.uint8)


def compare(train):
    """`train` gives the weights and the run's id."""
    plain, _ = train("plain", tracks=False)
    try:
        train("tracked", crashes=True)
        sys.exit("it did not crash")
    except Crash:
        pass
    tracked, run_id = train("tracked", resumes=True)
    torch.testing.assert_close(tracked, plain, atol=0, rtol=0)
    Path(f"id-{os.environ['LOCAL_RANK']}").write_text(run_id)

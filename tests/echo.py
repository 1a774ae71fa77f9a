"""Shows what a data source gives a model: `roundpen predict` on a model that returns its inputs."""

import tempfile
from functools import cache
from pathlib import Path

import torch
from harness import Run, roundpen
from roundpen import export
from safetensors.numpy import load_file
from safetensors.torch import save_file

FOLDER = tempfile.TemporaryDirectory()


class Echo(torch.nn.Module):
    """Its loss depends on every input and its position, so equal weights mean equal batches."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, **batch):
        traces = (t.flatten().float().cumsum(0).sin().mean() for t in batch.values())
        loss = (self.scale - sum(traces)) ** 2
        return {"loss": loss, **{name: tensor.clone() for name, tensor in batch.items()}}


def integers(*shape):
    return torch.zeros(shape, dtype=torch.long)


def sequences(*names):
    return {name: integers(2, 5) for name in names}


# The example batch of each form of data, and the dimensions that vary.
FORMS = {
    "table": ({"x": torch.zeros(2, 3), "y": integers(2)}, {"x": 1}),
    "images": ({"x": torch.zeros(2, 3, 5, 7), "y": integers(2)}, {"x": [2, 3]}),
    "tokens": (sequences("x", "y"), 1),
    "text": ({**sequences("input_ids", "attention_mask"), "labels": integers(2)}, 1),
    "pairs": (sequences("input_ids", "token_type_ids"), 1),
    "packed": (sequences("input_ids", "attention_mask", "labels"), 1),
    "records": (
        {
            **sequences("ids", "labels"),
            "boxes": torch.zeros(2, 3, 4),
            "flag": torch.zeros(2, dtype=torch.bool),
            "score": torch.zeros(2),
        },
        {"ids": 1, "labels": 1, "boxes": 1},
    ),
}


@cache
def model(form):
    batch, dynamic = FORMS[form]
    return export(Echo(), batch, Path(FOLDER.name) / f"{form}.pt2", dynamic=dynamic)


def echo_run(folder, form, train, val=None, **data):
    """A run of the echoing model, with a cache of its own to be passed as `env=run.env`."""
    run = Run(folder, model={"file": model(form)}, data={"train": train, "val": val, **data})
    run.env = {"ROUNDPEN_CACHE": str(run.folder / "cache")}
    return run


def predict(run, *args, name="seen.safetensors", **options):
    weights = run.folder / "echo.safetensors"
    save_file(Echo().state_dict(), weights)
    arguments = ["--checkpoint", weights, "--output", run.folder / name, *args]
    return roundpen("predict", run.file, *arguments, env=run.env, **options)


def seen(folder, form, train, val=None, *args, **data):
    """Every row of `val`, or else of `train`, as the model gets it."""
    run = echo_run(folder, form, train, val or train, **data)
    predict(run, *args)
    return load_file(run.folder / "seen.safetensors")

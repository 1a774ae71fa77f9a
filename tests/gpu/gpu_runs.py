"""Runs on the GPU, or on the CPU where that stands in for it."""

import os
import sys
from dataclasses import dataclass

import pytest
import torch
from harness import Run
from safetensors.torch import load_file

from bench.gpu.tensor_files import save_tensors

PRECISIONS = ["32", "bf16-mixed", "16-mixed"]
# A run takes seconds. One that hangs must leave time for the other tests.
DEADLINE = 90


@dataclass(frozen=True)
class Machine:
    device: str
    gpus: int

    @property
    def is_stand_in(self):
        return self.device == "cpu"

    def ranks(self, placement):
        """The `[trainer]` settings for a placement of ranks. On the CPU, Gloo stands in for NCCL."""
        if placement == "several-gpus" and self.gpus == 1:
            pytest.skip("this machine has one GPU, and the test needs several")
        nccl = "gloo" if self.is_stand_in else "nccl"
        return {
            "one-rank": {"ranks": 1},
            "nccl-group-of-one": {"ranks": 1, "backend": nccl},
            "shared-gpu": {"ranks": 2, "backend": "gloo"},
            "several-gpus": {"ranks": 3 if self.is_stand_in else min(self.gpus, 3)},
        }[placement]

    def environment(self, trainer):
        """The variables for a run with these `[trainer]` settings."""
        if self.is_stand_in:
            return {"ROUNDPEN_CUDA": "1" if torch.version.cuda else "0"}
        if trainer.get("backend") == "gloo":
            # Otherwise each rank would take a GPU of its own, where there are several.
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            return {"CUDA_VISIBLE_DEVICES": first}
        return {}

    def require_precision(self, precision):
        is_old = not self.is_stand_in and torch.cuda.get_device_capability() < (8, 0)
        if precision == "bf16-mixed" and is_old:
            pytest.skip("bf16-mixed needs a GPU of compute capability 8.0")

    def skip_the_rest_without_a_gpu(self, subject):
        if self.is_stand_in:
            pytest.skip(f"the training ran, but only a GPU can show {subject}")


class GpuRun(Run):
    """A run on one rank of the machine's device, unless its settings say otherwise.

    It needs no NumPy, so its weights are PyTorch tensors.
    """

    def __init__(self, folder, machine, trainer=None, **tables):
        self.machine = machine
        trainer = {"device": machine.device, "ranks": 1, **(trainer or {})}
        machine.require_precision(trainer.get("precision"))
        super().__init__(folder, trainer=trainer, **tables)

    def default_datasets(self):
        x = torch.randn(48, 8, generator=torch.Generator().manual_seed(0))
        return {"train": self.dataset("default", x=x, y=x[:, :3].argmax(1))}

    def dataset(self, name, **tensors):
        """Writes the tensors, and gives the run file's table for them."""
        return {"file": save_tensors(tensors, self.folder / f"{name}.safetensors")}

    def environment(self, more):
        return {**self.machine.environment(self.settings["trainer"]), **(more or {})}

    def train(self, *args, env=None, **options):
        result = super().train(*args, env=self.environment(env), deadline=DEADLINE, **options)
        # If the test fails later, its report shows this.
        print(result.stderr, file=sys.stderr)
        return result

    def train_on_the_cpu(self):
        """Trains on the CPU, for a reference."""
        self.change(trainer={"device": "cpu"})
        self.train(env={"ROUNDPEN_CUDA": "0"})
        return self

    def start(self, *args, env=None, **options):
        return super().start(*args, env=self.environment(env), **options)

    def weights(self, name="model.safetensors"):
        return load_file(self.out / name)

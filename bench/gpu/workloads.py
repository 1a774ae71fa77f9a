"""What every trainer in the GPU benchmark gets: a model, its data and the settings."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from ..loop import works
from .models import Gpt2, ResNet

LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    precision: str
    batch_size: int
    # The three after it are multiples of `log_every`. Logged steps wait for the GPU, so the clock
    # is read at them; and the end of an epoch then adds no wait.
    log_every: int
    warm_up: int
    steps: int
    batches_of_data: int
    channels_last: bool = False
    device: str = "cuda"

    def on(self, device: str) -> "Workload":
        """On the CPU it shrinks, so that a rehearsal takes seconds."""
        if device == "cuda":
            return self
        sizes = replace(self, batch_size=4, log_every=2, warm_up=2, steps=6, batches_of_data=4)
        return replace(sizes, device=device, title=f"A tiny stand-in for {self.title}")

    def describe(self) -> str:
        return (
            f"{self.title}, precision {self.precision}, {self.batch_size} samples a batch, "
            f"{self.steps - self.warm_up} timed steps, logged every {self.log_every}"
        )

    def model(self) -> nn.Module:
        """Has the same weights in every process."""
        torch.manual_seed(0)
        is_full_size = self.device == "cuda"
        if self.name == "gpt2":
            # The vocabulary of 50,257 is padded to a multiple of 64, which tensor cores need.
            return Gpt2(50_304, 1024, 768, 12, 12) if is_full_size else Gpt2(1000, 16, 16, 2, 1)
        if self.name == "resnet50":
            return ResNet(64, [3, 4, 6, 3]) if is_full_size else ResNet(4, [1, 1])
        return works.Mlp()

    def data(self) -> works.Batch:
        """Random, but with few of the classes, so that the loss falls if the model is trained."""
        torch.manual_seed(1)
        samples, is_full_size = self.batch_size * self.batches_of_data, self.device == "cuda"
        if self.name == "gpt2":
            tokens = torch.randint(1000, (samples, 1025 if is_full_size else 17))
            return {"x": tokens[:, :-1], "y": tokens[:, 1:]}
        if self.name == "resnet50":
            side = 224 if is_full_size else 32
            images = torch.randint(256, (samples, 3, side, side), dtype=torch.uint8)
            return {"x": images, "y": torch.randint(10, (samples,))}
        return works.make_data("mlp", samples)


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload(
            name="gpt2",
            title="GPT-2 (124M) on 1,024 tokens",
            precision="bf16-mixed",
            batch_size=8,
            log_every=20,
            warm_up=20,
            steps=100,
            batches_of_data=100,
        ),
        Workload(
            name="resnet50",
            title="ResNet-50 on 224 x 224 pixels",
            precision="bf16-mixed",
            batch_size=128,
            log_every=20,
            warm_up=20,
            steps=80,
            batches_of_data=40,
            channels_last=True,
        ),
        Workload(
            name="mlp",
            title="MLP 784-128-10",
            precision="32",
            batch_size=64,
            log_every=50,
            warm_up=200,
            steps=2200,
            batches_of_data=500,
        ),
    ]
}

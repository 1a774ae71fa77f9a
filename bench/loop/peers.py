"""One rank of a Python trainer, with its fast settings. Rank 0 prints its time a step and loss."""

import itertools
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import works
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Dataset, TensorDataset

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


@dataclass
class Samples(Dataset[works.Batch]):
    """A dataset as people write them, whose samples are made in Python and then collated."""

    tensors: works.Batch

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, index: int) -> works.Batch:
        return {name: tensor[index] for name, tensor in self.tensors.items()}


@dataclass
class Job:
    trainer: str
    model: str
    folder: str
    out: str
    steps: int
    warm_up: int
    rows: int
    lr: float
    by_sample: bool
    started: float = 0.0
    ended: float = 0.0

    def tensors(self) -> works.Batch:
        return load_file(Path(self.folder, "data.safetensors"))

    def batches(self) -> Iterator[works.Batch]:
        """This rank's rows, cut from tensors in memory or else read one by one."""
        data = self.tensors()
        if self.by_sample:
            loader = DataLoader(Samples(data), self.rows)
            passes = itertools.chain.from_iterable(itertools.repeat(loader))
            yield from itertools.islice(passes, self.steps)
            return
        total = len(next(iter(data.values())))
        for step in range(self.steps):
            start = (step * RANKS + RANK) * self.rows % total
            yield {name: tensor[start : start + self.rows] for name, tensor in data.items()}

    def optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=self.lr, fused=True)

    def after(self, step: int) -> None:
        """The per-batch hook, which is also the clock."""
        if step == self.warm_up:
            self.started = time.perf_counter()
        if step == self.steps:
            self.ended = time.perf_counter()


def schedule(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    # It works at every step, and leaves the rate as the loops without a scheduler have it.
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1.0)


def plain(job: Job, model: torch.nn.Module) -> torch.Tensor:
    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = job.optimizer(model)
    for step, batch in enumerate(job.batches(), 1):
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        job.after(step)
    return loss


def accelerate(job: Job, model: torch.nn.Module) -> torch.Tensor:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=job.out)
    accelerator.init_trackers("bench")
    optimizer = job.optimizer(model)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, schedule(optimizer))
    for step, batch in enumerate(job.batches(), 1):
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        accelerator.log({"train/loss": loss.item(), "lr": scheduler.get_last_lr()[0]}, step=step)
        job.after(step)
    for tracker in accelerator.trackers:
        tracker.finish()
    return loss


def hide_transformers() -> None:
    """Lightning imports `transformers` if it is installed, which this work should not pay for."""
    from lightning_utilities.core.imports import RequirementCache

    is_there = RequirementCache.__bool__
    RequirementCache.__bool__ = lambda own: (
        "transformers" not in str(own.requirement) and is_there(own)
    )


def lightning(job: Job, model: torch.nn.Module) -> torch.Tensor:
    hide_transformers()
    import lightning as L
    from lightning.pytorch.loggers import TensorBoardLogger

    logging.getLogger("lightning").setLevel(logging.ERROR)

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: works.Batch) -> torch.Tensor:
            self.loss = self.model(**batch)["loss"]
            self.log("train/loss", self.loss)
            return self.loss

        def configure_optimizers(self) -> Any:
            optimizer = job.optimizer(self.model)
            return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    class Hook(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
            job.after(trainer.global_step)

    module = Module()
    L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        max_steps=job.steps,
        logger=TensorBoardLogger(job.out),
        log_every_n_steps=1,
        callbacks=[Hook()],
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=False,
        use_distributed_sampler=False,
    ).fit(module, job.batches())
    return module.loss


def in_roundpen(job: Job, model: torch.nn.Module, run_file: str) -> None:
    """The run file has the plugins and settings of the exported model's trial."""
    import roundpen

    data = job.tensors()
    dataset = Samples(data) if job.by_sample else TensorDataset(data["x"], data["y"])
    roundpen.Trainer(run_file).fit(model, dataset)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    job = Job(**json.loads(sys.argv[1]))
    if job.trainer == "python":
        in_roundpen(job, works.load(job.model, Path(job.folder)), sys.argv[2])
        return
    train = {"plain": plain, "accelerate": accelerate, "lightning": lightning}[job.trainer]
    loss = train(job, works.load(job.model, Path(job.folder))).detach().clone()
    if RANKS > 1:
        torch.distributed.all_reduce(loss)
        torch.distributed.destroy_process_group()
    if RANK == 0:
        seconds = (job.ended - job.started) / (job.steps - job.warm_up)
        print(json.dumps({"seconds": seconds, "loss": loss.item() / RANKS}))


if __name__ == "__main__":
    main()

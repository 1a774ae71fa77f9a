"""One rank of a trainer in Python, with its fast settings."""

import itertools
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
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
class Task:
    work: SimpleNamespace
    """The fields of `trials.Work`, with `trainer`, `out` and `run_file`."""
    step_ends: list[float] = field(default_factory=list)

    def tensors(self) -> works.Batch:
        return load_file(Path(self.work.folder, "data.safetensors"))

    def batches(self) -> Iterator[works.Batch]:
        """This rank's samples, cut from tensors in memory or else read one by one."""
        data, size = self.tensors(), self.work.batch_size
        if self.work.by_sample:
            loader = DataLoader(Samples(data), size)
            passes = itertools.chain.from_iterable(itertools.repeat(loader))
            yield from itertools.islice(passes, self.work.steps)
            return
        total = len(next(iter(data.values())))
        for step in range(self.work.steps):
            start = (step * RANKS + RANK) * size % total
            yield {name: tensor[start : start + size] for name, tensor in data.items()}

    def optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, lr=self.work.lr, fused=True)

    def end_step(self) -> None:
        """The per-batch hook, which is also the clock."""
        self.step_ends.append(time.time())
        if len(self.step_ends) == self.work.warm_up:
            Path(self.work.out, "warm").touch()


def schedule(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    # It works at every step, and leaves the rate as the loops without a scheduler have it.
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1.0)


def plain(task: Task, model: torch.nn.Module) -> torch.Tensor:
    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = task.optimizer(model)
    for batch in task.batches():
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        task.end_step()
    return loss


def compiled(task: Task, model: torch.nn.Module) -> torch.Tensor:
    return plain(task, torch.compile(model))


def accelerate(task: Task, model: torch.nn.Module) -> torch.Tensor:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=task.work.out)
    accelerator.init_trackers("bench")
    optimizer = task.optimizer(model)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, schedule(optimizer))
    for step, batch in enumerate(task.batches(), 1):
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        accelerator.log({"train/loss": loss.item(), "lr": scheduler.get_last_lr()[0]}, step=step)
        task.end_step()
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


def lightning(task: Task, model: torch.nn.Module) -> torch.Tensor:
    hide_transformers()
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import TensorBoardLogger
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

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
            optimizer = task.optimizer(self.model)
            return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    class Hook(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
            task.end_step()

    module, every = Module(), task.work.checkpoint_step
    L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        max_steps=task.work.steps,
        logger=TensorBoardLogger(task.work.out),
        log_every_n_steps=1,
        callbacks=[Hook(), ModelCheckpoint(every_n_train_steps=every)] if every else [Hook()],
        plugins=[AsyncCheckpointIO()] if task.work.trainer == "lightning-async" else [],
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(every),
        use_distributed_sampler=False,
    ).fit(module, task.batches())
    return module.loss


def transformers_trainer(task: Task, model: torch.nn.Module) -> torch.Tensor:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Hook(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            task.end_step()

    arguments = TrainingArguments(
        task.work.out,
        use_cpu=True,
        per_device_train_batch_size=task.work.batch_size,
        train_sampling_strategy="sequential",
        max_steps=task.work.steps,
        max_grad_norm=0,
        logging_steps=1,
        report_to="tensorboard",
        save_strategy="no",
        disable_tqdm=True,
    )
    optimizer = task.optimizer(model)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=Samples(task.tensors()),
        optimizers=(optimizer, schedule(optimizer)),
        callbacks=[Hook()],
    )
    trainer.train()
    return torch.tensor([own["loss"] for own in trainer.state.log_history if "loss" in own][-1])


def in_roundpen(task: Task, model: torch.nn.Module) -> None:
    """The run file has the same plugins and settings as the exported model's."""
    import roundpen

    data = task.tensors()
    is_table = "x" in data and not task.work.by_sample
    dataset = TensorDataset(data["x"], data["y"]) if is_table else Samples(data)
    roundpen.Trainer(task.work.run_file).fit(model, dataset)


PEERS = {
    "plain": plain,
    "compiled": compiled,
    "accelerate": accelerate,
    "lightning": lightning,
    "lightning-async": lightning,
    "transformers": transformers_trainer,
}


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    task = Task(SimpleNamespace(**json.loads(sys.argv[1])))
    model = works.build(task.work.model)
    if task.work.trainer not in PEERS:
        in_roundpen(task, model)
        return
    loss = PEERS[task.work.trainer](task, model).detach().clone()
    if RANKS > 1:
        torch.distributed.all_reduce(loss)
        torch.distributed.destroy_process_group()
    if RANK == 0:
        steps = json.dumps([task.step_ends, loss.item() / RANKS])
        Path(task.work.out, "steps.json").write_text(steps)


if __name__ == "__main__":
    main()

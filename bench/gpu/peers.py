"""The Python trainers, each with the settings that make it fast on a GPU."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from .results import Round
from .workloads import LEARNING_RATE, Workload

Batch = dict[str, torch.Tensor]


class Stopwatch:
    """Times the steps after the warm-up, and takes the mean loss of the last logging interval."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.times: list[float] = []
        self.last_losses: list[torch.Tensor] = []

    def after_step(self, step: int, loss: torch.Tensor) -> None:
        if step > self.workload.steps - self.workload.log_every:
            self.last_losses.append(loss.detach())
        if step in (self.workload.warm_up, self.workload.steps):
            if self.workload.device == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def result(self) -> Round:
        start, end = self.times
        speed = (self.workload.steps - self.workload.warm_up) / (end - start)
        return Round(speed, torch.stack(self.last_losses).mean().item())


class Peer:
    """Keeps its model between rounds, so that compiling and cuDNN's search happen once."""

    def __init__(self, trainer: str, workload: Workload, folder: Path) -> None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = True
        self.trainer, self.workload, self.folder = trainer, workload, folder
        self.is_on_gpu = workload.device == "cuda"
        self.data = load_file(folder / "data.safetensors")
        if self.is_on_gpu:
            self.data = {name: tensor.pin_memory() for name, tensor in self.data.items()}
        self.model = workload.model()
        self.starting_weights = {k: v.clone() for k, v in self.model.state_dict().items()}
        if workload.channels_last:
            self.model.to(memory_format=torch.channels_last)
        if trainer == "torch.compile":
            # Inductor takes minutes on a CPU, and needs a compiler there.
            self.model.compile(backend="inductor" if self.is_on_gpu else "aot_eager")

    def run_round(self) -> Round:
        self.model.to(self.workload.device).load_state_dict(self.starting_weights)
        stopwatch = Stopwatch(self.workload)
        train = self.lightning if self.trainer == "Lightning" else self.plain_loop
        train(stopwatch)
        self.model.zero_grad()
        return stopwatch.result()

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), lr=LEARNING_RATE, fused=True)

    def upload(self, step: int) -> Batch:
        size, batch = self.workload.batch_size, {}
        start = step % self.workload.batches_of_data * size
        for name, tensor in self.data.items():
            batch[name] = tensor[start : start + size].to(self.workload.device, non_blocking=True)
        if self.workload.channels_last:
            batch["x"] = batch["x"].contiguous(memory_format=torch.channels_last)
        return batch

    def batches(self) -> Iterator[Batch]:
        """Large batches go up on a second stream, while the GPU works on the step before.

        For small ones, switching streams would cost the host more than the copy costs the GPU.
        """
        is_large = self.data["x"][: self.workload.batch_size].nbytes > 1 << 20
        if not (self.is_on_gpu and is_large):
            yield from map(self.upload, range(self.workload.steps))
            return
        uploads, training = torch.cuda.Stream(), torch.cuda.current_stream()
        for step in range(self.workload.steps):
            # The host runs ahead of the GPU, so this copy overlaps steps that are still queued.
            with torch.cuda.stream(uploads):
                batch = self.upload(step)
            training.wait_stream(uploads)
            for tensor in batch.values():
                tensor.record_stream(training)
            yield batch

    def plain_loop(self, stopwatch: Stopwatch) -> None:
        workload, optimizer = self.workload, self.optimizer()
        is_mixed = workload.precision == "bf16-mixed"
        with open(self.folder / "losses.txt", "w") as log:
            for step, batch in enumerate(self.batches(), 1):
                with torch.autocast(workload.device, torch.bfloat16, enabled=is_mixed):
                    loss = self.model(**batch)["loss"]
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if step % workload.log_every == 0:
                    print(step, loss.item(), file=log)
                stopwatch.after_step(step, loss)

    def lightning(self, stopwatch: Stopwatch) -> None:
        import lightning as L
        from lightning.pytorch.loggers import CSVLogger

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        peer = self

        class Module(L.LightningModule):
            def __init__(self, model: nn.Module) -> None:
                super().__init__()
                self.model = model

            def training_step(self, batch: Batch) -> torch.Tensor:
                loss = self.model(**batch)["loss"]
                self.log("train/loss", loss)
                return loss

            def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
                stopwatch.after_step(self.global_step, outputs["loss"])

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return peer.optimizer()

        L.Trainer(
            accelerator=self.workload.device,
            devices=1,
            precision=self.workload.precision,
            max_steps=self.workload.steps,
            logger=CSVLogger(self.folder),
            log_every_n_steps=self.workload.log_every,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=False,
        ).fit(Module(self.model), self.batches())

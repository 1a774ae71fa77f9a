"""Starts one trainer on one piece of work, and reads what it measured."""

import itertools
import json
import os
import signal
import socket
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from processes import Command, Job

BINARY = Path(os.environ["ROUNDPEN_BIN"])
HERE = Path(__file__).resolve().parent
OURS = ("exported", "python", "python-compiled")
# What the roundpen command sets for itself, as far as variables can say it.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": 32 << 20,
    "MALLOC_TRIM_THRESHOLD_": 128 << 20,
    "THP_MEM_ALLOC_ENABLE": 1,
}


@dataclass(frozen=True)
class Work:
    model: str
    folder: Path
    steps: int
    warm_up: int
    batch_size: int
    """On each rank."""
    ranks: int = 1
    lr: float = 1e-4
    binary: Path = BINARY
    slow_tracker: bool = False
    by_sample: bool = False
    """Whether batches are collated from samples, and not cut from tensors."""
    checkpoint_step: int | None = None


@dataclass
class Result:
    loss: float
    step: float
    """The mean seconds of a step after the warm-up."""
    stall: float
    """How many seconds longer than the median the longest of those steps took."""
    whole: float
    """Seconds from start to exit."""
    rss: float
    private: float


class Trial:
    def __init__(self, trainer: str, work: Work, tools: Path, scratch: Path) -> None:
        """`tools` holds the fixture plugins and the bare loop's library."""
        self.trainer, self.work, self.out = trainer, work, scratch / "out"
        self.job = Job(self._commands(tools, scratch / "run.toml"), scratch / "log")

    def _commands(self, tools: Path, file: Path) -> list[Command]:
        trainer, work = self.trainer, self.work
        variables: dict[str, object] = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
        task = {"trainer": trainer, "out": self.out, "run_file": file, **asdict(work)}
        command: list[object] = [sys.executable, HERE / "peers.py", json.dumps(task, default=str)]
        if trainer in OURS:
            file.write_text(run_file(trainer, work, tools))
        if trainer == "exported":
            return [([work.binary, "train", file], variables)]
        variables |= ALLOCATOR
        if trainer in OURS:
            return [(command, variables)]
        self.out.mkdir()
        if trainer == "bare":
            command = [BINARY.parent / "examples" / "bare", work.folder, tools / "fused_adamw.so"]
            command += [self.out, work.steps, work.warm_up, work.batch_size, work.lr]
        if work.ranks == 1:
            return [(command, variables)]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        variables |= {"WORLD_SIZE": work.ranks, "LOCAL_WORLD_SIZE": work.ranks}
        return [(command, variables | {"RANK": n, "LOCAL_RANK": n}) for n in range(work.ranks)]

    def is_warm(self) -> bool:
        if self.trainer not in OURS:
            return (self.out / "warm").exists()
        journal = self.out / "journal.jsonl"
        return journal.exists() and journal.read_bytes().count(b'"train/loss"') >= self.work.warm_up

    def result(self) -> Result:
        if self.trainer in OURS:
            records = map(json.loads, (self.out / "journal.jsonl").read_text().splitlines())
            steps = [record for record in records if "train/loss" in record.get("values", {})]
            ends, loss = [step["time"] for step in steps], steps[-1]["values"]["train/loss"]
        else:
            ends, loss = json.loads((self.out / "steps.json").read_text())
        job = self.job
        clock = [job.clock(end) for end in ends[self.work.warm_up - 1 :]]
        times = [after - before for before, after in itertools.pairwise(clock)]
        step, stall = statistics.mean(times), max(times) - statistics.median(times)
        return Result(loss, step, stall, job.clock(float("inf")), job.peak_rss, job.peak_private)


def side_by_side(entries: dict[str, tuple[str, Work]], tools: Path) -> dict[str, Result]:
    """Warms each trainer up alone, and then has them take turns until all have finished."""
    trials: dict[str, Trial] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for name, (trainer, work) in entries.items():
                folder = Path(tempfile.mkdtemp(dir=scratch))
                trial = trials[name] = Trial(trainer, work, tools, folder)
                trial.job.run_until(trial.is_warm if len(entries) > 1 else lambda: False)
            while running := [trial.job for trial in trials.values() if trial.job.alive]:
                for job in running:
                    job.take_turn()
        finally:
            for trial in trials.values():
                trial.job.send(signal.SIGKILL)
        return {name: trial.result() for name, trial in trials.items()}


def run_file(trainer: str, work: Work, tools: Path) -> str:
    # Waiting for a turn must not count against a plugin's deadline.
    limits = 'limits.call = "30m"'
    slow = f"{{ use = '{tools}/unruly-tracker.wasm', config.act.sleep = 0.2, {limits} }}"
    exported = f"""
        model.file = '{work.folder}/model.pt2'
        data.train.file = '{work.folder}/data.safetensors'
    """
    in_python = f"""
        model.compile = {json.dumps(trainer == "python-compiled")}
        model.save_trained_only = {json.dumps(work.model == "lora")}
    """
    return f"""
        out = "out"
        {exported if trainer == "exported" else in_python}
        data.batch_size = {work.batch_size * work.ranks}
        data.shuffle = false
        trainer.max_steps = {work.steps}
        trainer.ranks = {work.ranks}
        trainer.threads = 1
        trainer.device = "cpu"
        trainer.log_every_n_steps = 1
        checkpoint.every_n_steps = {work.checkpoint_step or 1_000_000}
        optimizer = {{ kind = "adamw", lr = {work.lr} }}
        scheduler = {{ use = "torch-lr", config = {{ kind = "ExponentialLR", gamma = 1.0 }}, {limits} }}
        hook = {{ use = '{tools}/scripted.wasm', config.cues = [{{ on = "batch-end", step = 0, do = "fail" }}], {limits} }}
        tracker = [{{ use = "tensorboard", {limits} }}, {slow if work.slow_tracker else ""}]
    """

"""Runs one trainer on one piece of work, and measures it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

BINARY = Path(os.environ["ROUNDPEN_BIN"])
HERE = Path(__file__).resolve().parent
DEADLINE = 900


@dataclass(frozen=True)
class Work:
    model: str
    folder: Path
    steps: int
    warm_up: int
    rows: int
    """Of a batch, on each rank."""
    ranks: int = 1
    lr: float = 1e-4
    binary: Path = BINARY
    slow_tracker: bool = False
    by_sample: bool = False
    """Whether batches are collated from samples, and not cut from tensors."""
    watches_memory: bool = False
    """Reading PSS takes time from the process, so speed is measured in other trials."""


@dataclass
class Result:
    seconds: float = 0.0
    """For one step."""
    loss: float = 0.0
    whole: float = 0.0
    """Seconds from start to exit."""
    pss: float = 0.0
    """The peak, in MiB, summed over the processes."""
    private: float = 0.0
    """The peak of anonymous memory, in MiB."""
    output: list[str] = field(default_factory=list)


def trial(trainer: str, work: Work, tools: Path) -> Result:
    """`tools` holds the fixture plugins and the bare loop's library."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        keys = ["model", "folder", "steps", "warm_up", "rows", "lr", "by_sample"]
        job = {"trainer": trainer, "out": out} | {key: getattr(work, key) for key in keys}
        command: list[object] = [sys.executable, HERE / "peers.py", json.dumps(job, default=str)]
        if trainer in ("roundpen", "python"):
            file = Path(scratch, "run.toml")
            file.write_text(run_file(work, tools))
            command = [*command, file] if trainer == "python" else [work.binary, "train", file]
            result = measure([command], work)
            records = map(json.loads, (out / "journal.jsonl").read_text().splitlines())
            steps = [record for record in records if "train/loss" in record.get("values", {})]
            elapsed = steps[-1]["time"] - steps[work.warm_up - 1]["time"]
            result.seconds = elapsed / (work.steps - work.warm_up)
            result.loss = steps[-1]["values"]["train/loss"]
            return result
        if trainer == "bare":
            command = [BINARY.parent / "examples" / "bare", work.folder, tools / "fused_adamw.so"]
            command += [work.steps, work.warm_up, work.rows, work.lr]
        result = measure([command] * work.ranks, work)
        printed = json.loads(result.output[0].splitlines()[-1])
        result.seconds, result.loss = printed["seconds"], printed["loss"]
        return result


def run_file(work: Work, tools: Path) -> str:
    slow = f"{{ use = '{tools}/unruly-tracker.wasm', config.act.sleep = 0.2 }}"
    return f"""
        out = "out"
        model.file = '{work.folder}/model.pt2'
        data.train.file = '{work.folder}/data.safetensors'
        data.batch_size = {work.rows * work.ranks}
        data.shuffle = false
        trainer.max_steps = {work.steps}
        trainer.ranks = {work.ranks}
        trainer.threads = 1
        trainer.device = "cpu"
        trainer.log_every_n_steps = 1
        checkpoint.every_n_steps = 1_000_000
        optimizer = {{ kind = "adamw", lr = {work.lr} }}
        scheduler = {{ use = "torch-lr", config = {{ kind = "ExponentialLR", gamma = 1.0 }} }}
        hook.use = '{tools}/scripted.wasm'
        hook.config.cues = [{{ on = "batch-end", step = 0, do = "fail" }}]
        tracker = [{{ use = "tensorboard" }}, {slow if work.slow_tracker else ""}]
    """


def measure(commands: list[list[object]], work: Work) -> Result:
    """Runs the commands together; several are the ranks of one job."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    result, started, processes = Result(), time.perf_counter(), []
    with tempfile.TemporaryFile("w+") as errors:
        for rank, command in enumerate(commands):
            env: dict[str, object] = {
                **os.environ,
                "OMP_NUM_THREADS": 1,
                "GLOO_SOCKET_IFNAME": "lo",
            }
            if len(commands) > 1:
                env |= meeting | {"RANK": rank, "LOCAL_RANK": rank}
                env |= {"WORLD_SIZE": len(commands), "LOCAL_WORLD_SIZE": len(commands)}
            strings = {name: str(value) for name, value in env.items()}
            arguments = list(map(str, command))
            processes.append(
                psutil.Popen(
                    arguments, env=strings, stdout=subprocess.PIPE, stderr=errors, text=True
                )
            )
        try:
            while work.watches_memory and processes[0].poll() is None:
                assert time.perf_counter() - started < DEADLINE, "the trial hangs"
                sample(processes, result)
                time.sleep(0.005)
            result.output = [process.communicate(timeout=DEADLINE)[0] for process in processes]
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        result.whole = time.perf_counter() - started
        if any(process.returncode for process in processes):
            errors.seek(0)
            sys.exit(f"{commands[0]} failed:\n{errors.read()}")
    return result


def sample(processes: list[psutil.Popen], result: Result) -> None:
    sizes = {"Pss:": 0.0, "Anonymous:": 0.0}
    with suppress(psutil.Error, OSError):
        for process in [p for top in processes for p in [top, *top.children(recursive=True)]]:
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
                name, size, *_ = line.split()
                if name in sizes:
                    sizes[name] += int(size) / 1024
    result.pss, result.private = (
        max(result.pss, sizes["Pss:"]),
        max(result.private, sizes["Anonymous:"]),
    )

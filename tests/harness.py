"""Runs the real binary on small run files, and reads what it leaves behind.

The GPU tests use this module on machines without NumPy, so only the functions that need NumPy
import it.
"""

import json
import os
import random
import re
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ["ROUNDPEN_BIN"]


@contextmanager
def started(*args, env=None, cwd=None, program=(BINARY,)):
    """The running binary; it and all that it started are killed at the end of the block."""
    process = subprocess.Popen(
        [*map(str, program), *map(str, args)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env={**os.environ, "RUST_BACKTRACE": "0", **(env or {})},
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()
        process.stderr.close()


def finish(process, status=0, deadline=180):
    """Waits for the process, and checks its exit status unless that is None."""
    try:
        stdout, stderr = process.communicate(timeout=deadline)
    except subprocess.TimeoutExpired as late:
        said = (late.stderr or b"").decode(errors="replace")
        raise AssertionError(f"still running after {deadline} s\n{said}") from None
    # A plugin's own panic reaches stderr inside a log line, and never at the start of one.
    assert not re.search(r"^thread '.*panicked at", stderr, re.MULTILINE), stderr
    assert status is None or process.returncode == status, f"exit {process.returncode}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def roundpen(*args, status=0, deadline=180, **options):
    with started(*args, **options) as process:
        return finish(process, status, deadline)


def wait_for(condition, deadline=120, pause=0.01):
    end = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < end, "the condition did not come true in time"
        time.sleep(pause)
    return result


def toml(value):
    """A TOML value on one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


def blobs(path, rows, seed=0, features=8, classes=3):
    """Writes a small classification set that an MLP can learn."""
    import numpy as np
    from safetensors.numpy import save_file

    centres = np.random.default_rng(0).normal(size=(classes, features)) * 2
    generator = np.random.default_rng(seed + 1)
    y = np.arange(rows) % classes
    x = centres[y] + generator.normal(size=(rows, features))
    save_file({"x": x.astype(np.float32), "y": y.astype(np.int64)}, path)
    return path


class Run:
    """A run file in its own folder: by default an MLP on 48 rows, 4 batches an epoch, for 2 epochs.

    A keyword that is a dict is merged into the default table of its name (None drops a key), except
    that `model` replaces the default. Any other keyword is set as it is.
    """

    def __init__(self, folder, **tables):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.file = self.folder / "run.toml"
        self.out = self.folder / "out"
        self.settings = {
            "name": "test",
            "out": "out",
            "model": {"mlp": {"hidden": [16]}},
            "data": {"batch_size": 12, **self.default_datasets()},
            "trainer": {"max_epochs": 2, "log_every_n_steps": 1, "threads": 1, "device": "cpu"},
            "optimizer": {"kind": "adamw", "lr": 0.01},
        }
        self.change(**tables)

    def default_datasets(self):
        return {
            "train": {"file": blobs(self.folder / "blobs-train.safetensors", 48)},
            "val": {"file": blobs(self.folder / "blobs-val.safetensors", 20, seed=1)},
        }

    def change(self, **tables):
        for name, table in tables.items():
            old = self.settings.get(name)
            if isinstance(table, dict) and isinstance(old, dict) and name != "model":
                table = {k: v for k, v in {**old, **table}.items() if v is not None}
            self.settings[name] = table
        self.file.write_text("".join(f"{k} = {toml(v)}\n" for k, v in self.settings.items()))
        return self

    def train(self, *args, **options):
        return roundpen("train", self.file, *args, **options)

    def start(self, *args, **options):
        return started("train", self.file, *args, **options)

    def journal(self, name="journal.jsonl"):
        """The whole records so far."""
        path = self.out / name
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def scalars(self, name):
        """Each (step, value) of one metric."""
        records = (r for r in self.journal() if r["kind"] == "scalars" and name in r["values"])
        return [(r["step"], float(r["values"][name])) for r in records]

    def values(self, name):
        return [value for _, value in self.scalars(name)]

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def weights(self, name="model.safetensors"):
        from safetensors.numpy import load_file

        return load_file(self.out / name)

    def checkpoints(self):
        return sorted(path.name for path in (self.out / "checkpoints").glob("step-*"))


def contents(folder):
    """The bytes of every file below a folder, by path."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(left, right):
    """Bit for bit."""
    assert left.keys() == right.keys()
    for name in left:
        assert left[name].tobytes() == right[name].tobytes(), name


def rank_processes(launcher):
    """The ranks that a launcher has started, directly or not, by number."""
    found = {}
    for child in psutil.Process(launcher.pid).children(recursive=True):
        with suppress(psutil.Error, KeyError):
            found[int(child.environ()["RANK"])] = child
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    """It is below Linux's ephemeral ports, so no other socket is given it before it is used."""
    for port in random.SystemRandom().sample(range(20_000, 29_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("found no free port")

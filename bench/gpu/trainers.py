"""Runs one round of a trainer, in a process apart from the other trainers."""

import gc
import importlib.util
import json
import multiprocessing
import os
import shutil
import subprocess
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from .peers import Peer
from .results import Round
from .workloads import LEARNING_RATE, Workload

# Seconds for one round. The first round of `torch.compile` is by far the longest.
DEADLINE = 300


class TrainerFailed(Exception):
    pass


class NotInstalled(Exception):
    pass


class Roundpen:
    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload, self.file, self.out = workload, folder / "run.toml", folder / "out"
        self.file.write_text(f"""
            out = "out"
            model.file = "model.pt2"
            data.train.file = "data.safetensors"
            data.batch_size = {workload.batch_size}
            data.shuffle = false
            optimizer = {{ kind = "adamw", lr = {LEARNING_RATE} }}
            checkpoint.every_n_steps = 1_000_000
            tracker.use = "csv"

            [trainer]
            device = "{workload.device}"
            ranks = 1
            precision = "{workload.precision}"
            max_steps = {workload.steps}
            log_every_n_steps = {workload.log_every}
            tf32 = true
            cudnn_benchmark = true
            channels_last = {json.dumps(workload.channels_last)}
        """)

    def run_round(self) -> Round:
        shutil.rmtree(self.out, ignore_errors=True)
        command = [os.environ["ROUNDPEN_BIN"], "train", str(self.file)]
        try:
            subprocess.run(command, capture_output=True, timeout=DEADLINE, check=True)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            said = (error.stderr or b"").decode(errors="replace")
            raise TrainerFailed(f"{error}\n{said}") from error
        records = map(json.loads, (self.out / "journal.jsonl").read_text().splitlines())
        logged = {r["step"]: r for r in records if "train/loss" in r.get("values", {})}
        first, last = logged[self.workload.warm_up], logged[self.workload.steps]
        speed = (last["step"] - first["step"]) / (last["time"] - first["time"])
        return Round(speed, float(last["values"]["train/loss"]))

    def close(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)


class PeerProcess:
    """A Python trainer that waits between its rounds, since starting anew takes up to minutes."""

    def __init__(self, name: str, workload: Workload, folder: Path) -> None:
        if name == "Lightning" and not importlib.util.find_spec("lightning"):
            raise NotInstalled("run: pip install lightning")
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, name, workload, folder))
        self.process.start()
        theirs.close()

    def run_round(self) -> Round:
        try:
            self.connection.send("run a round")
            if not self.connection.poll(DEADLINE):
                raise TrainerFailed(f"a round took more than {DEADLINE} s")
            answer = self.connection.recv()
        except (EOFError, ConnectionError) as error:
            self.process.join(10)
            raise TrainerFailed(f"its process ended with status {self.process.exitcode}") from error
        if isinstance(answer, TrainerFailed):
            raise answer
        return answer

    def close(self) -> None:
        self.connection.close()
        self.process.join(10)
        self.process.kill()


def serve(connection: Connection, name: str, workload: Workload, folder: Path) -> None:
    """The main function of a `PeerProcess`."""
    warnings.simplefilter("ignore")
    peer = None
    while True:
        try:
            connection.recv()
        except EOFError:
            return
        try:
            peer = peer or Peer(name, workload, folder)
            result = peer.run_round()
            # The next trainer needs the GPU's memory.
            gc.collect()
            torch.cuda.empty_cache()
            connection.send(result)
        except Exception:  # noqa: BLE001 - whatever a peer raises belongs in the results
            connection.send(TrainerFailed(traceback.format_exc()))

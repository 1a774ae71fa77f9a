"""Runs jobs in short turns, so that a machine's swings in speed fall on all of them alike."""

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

TURN = 0.2
DEADLINE = 1800

Command = tuple[Sequence[object], dict[str, object]]
"""A process's arguments, and its variables beyond ours."""


class Job:
    """The processes of one trial, with a clock that runs only while they do."""

    def __init__(self, commands: list[Command], log: Path) -> None:
        self.log = log
        self.turns = [[time.time(), float("inf")]]
        self.peak_rss = self.peak_private = 0.0
        """In MiB, of the largest process."""
        output = [(os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)]
        pids = [
            os.posix_spawn(
                str(arguments[0]),
                [str(argument) for argument in arguments],
                {**os.environ, **{name: str(value) for name, value in variables.items()}},
                file_actions=[*output, (os.POSIX_SPAWN_DUP2, 1, 2)],
            )
            for arguments, variables in commands
        ]
        self.alive = [psutil.Process(pid) for pid in pids]
        self.children: list[psutil.Process] = []

    def run_until(self, is_reached: Callable[[], bool]) -> None:
        """Lets it run until it gets there or ends, and suspends it."""
        if self.turns[-1][1] != float("inf"):
            self.turns.append([time.time(), float("inf")])
            self.send(signal.SIGCONT)
        while self.alive and not is_reached():
            if time.time() - self.turns[0][0] > DEADLINE:
                sys.exit(f"a trial hangs:\n{self.log.read_text()}")
            time.sleep(0.01)
            self._collect()
        if len(self.turns) == 1:
            # Listing children takes milliseconds, and none start after the first turn.
            self.children = [own for top in self.alive for own in top.children(recursive=True)]
        self.send(signal.SIGSTOP)
        self.turns[-1][1] = time.time()
        for process in self.alive + self.children:
            with suppress(psutil.Error):
                memory = process.memory_info()
                self.peak_private = max(self.peak_private, (memory.rss - memory.shared) / 2**20)

    def take_turn(self) -> None:
        end = time.time() + TURN
        self.run_until(lambda: time.time() >= end)

    def clock(self, moment: float) -> float:
        """How many seconds it had run by that time of day."""
        return sum(max(0.0, min(end, moment) - start) for start, end in self.turns)

    def send(self, number: int) -> None:
        for process in self.alive + self.children:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _collect(self) -> None:
        for process in list(self.alive):
            ended, status, usage = os.wait4(process.pid, os.WNOHANG)
            if ended:
                self.alive.remove(process)
                self.peak_rss = max(self.peak_rss, usage.ru_maxrss / 1024)
            if ended and status:
                sys.exit(f"a trial failed:\n{self.log.read_text()}")

"""This process's ranks. It is its node's first rank, and starts the others as copies of the script."""

import atexit
import functools
import os
import socket
import subprocess
import sys
import threading
import time
from typing import Any

import torch.distributed as dist

from roundpen._current import set_place
from roundpen._errors import RunError, SettingsError
from roundpen._native import native
from roundpen._training import distributed
from roundpen._training.process import die_with_parent

_STORE = "ROUNDPEN_STORE_FD"
_GRACE_SECONDS = 10.0
"""The seconds that other ranks get to end by themselves after a failure or a signal."""
_INITIAL_CWD = os.getcwd()


class Ranks:
    """A process has one. Its ranks connect at the first run, and stay connected for later ones."""

    def __init__(self) -> None:
        self.children: dict[int, subprocess.Popen[bytes]] = {}
        self.connection: Any = None
        self.has_run_alone = False
        self.was_aborted = False

    def resolve(self, settings: Any, asked: int | None) -> tuple[int, int]:
        """This process's rank and the number of ranks. Starts the others if no launcher has."""
        rank_and_count = native().launched_as()
        can_start = _why_not_a_script() is None and not self.has_run_alone
        if rank_and_count is None:
            count = asked or (settings.gpus() if can_start else 1)
            return (0, 1) if count <= 1 else self._start_on_loopback(count)
        # A script that has made its own process group has already chosen its number of ranks.
        may_start = asked or (can_start and not dist.is_initialized())
        if may_start and self.connection is None and (ranks := settings.ranks_to_start()):
            self._check_can_start(asked)
            return self._start([dict(variables) for variables in ranks])
        set_place(*rank_and_count)
        if asked == 1 and (self.connection is not None or rank_and_count[1] == 1):
            return 0, 1
        if asked not in (None, rank_and_count[1]):
            fix = "start a new process for it" if self.children else "have it start that many"
            raise SettingsError(
                f"trainer.ranks = {asked} was asked for, but this process is one of {rank_and_count[1]} "
                f"ranks that a launcher started; remove it, or {fix}"
            )
        return rank_and_count

    def join(self, settings: Any, ranks: int) -> Any:
        """Collective: the host's handle of this rank."""
        if ranks == 1:
            self.has_run_alone = True
            return native().Rank(settings, True)
        if self.connection is None:
            self.connection = self._rendezvous(settings)
            os.environ.pop(_STORE, None)
        return self.connection

    def _check_can_start(self, count: int | None) -> None:
        why = _why_not_a_script()
        if self.has_run_alone:
            why = "this process has already run on one rank, which each copy would repeat"
        if why is not None:
            raise SettingsError(
                f"trainer.ranks = {count} starts the other ranks by running the script again, but "
                f"{why}. Use one rank here, or run a script that begins with this run, with python "
                "or torchrun"
            )

    def _start_on_loopback(self, count: int) -> tuple[int, int]:
        self._check_can_start(count)
        listener = socket.create_server(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        rank_and_count = self._start(
            [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count)]
        )
        os.environ[_STORE] = str(listener.detach())
        return rank_and_count

    def _start(self, ranks: list[dict[str, str]]) -> tuple[int, int]:
        """Takes the first of these ranks' variables, and starts a copy for each of the others."""
        atexit.register(self._wait_for_children, os.getpid())
        script = getattr(sys.modules["__main__"], "__file__", None)
        arguments = sys.orig_argv[1:]
        # The script may have changed the folder that its own path was relative to.
        arguments = [
            script if script and argument == sys.argv[0] else argument for argument in arguments
        ]
        first, *others = ranks
        end_with_this_rank = functools.partial(_end_with, os.getpid())
        for variables in others:
            self.children[int(variables["RANK"])] = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.DEVNULL,
                cwd=_INITIAL_CWD,
                env={**os.environ, **variables},
                preexec_fn=end_with_this_rank,  # noqa: PLW1509 (it makes system calls alone)
            )
        os.environ.update(first)
        return int(first["RANK"]), int(first["WORLD_SIZE"])

    def _rendezvous(self, settings: Any) -> Any:
        """Waits on a thread, so that Ctrl-C and the death of a rank end the wait."""
        outcome: list[Any] = []

        def connect() -> None:
            try:
                outcome.append(native().Rank(settings, False))
            except RuntimeError as error:
                outcome.append(RunError(str(error)))

        thread = threading.Thread(target=connect, daemon=True)
        thread.start()
        while not outcome:
            thread.join(0.05)
            for rank, child in self.children.items():
                if child.poll() is not None:
                    raise RunError(
                        f"rank {rank} ended with status {child.returncode} before its first run; "
                        "every rank runs the whole script, and must make the same calls"
                    )
        if isinstance(outcome[0], RunError):
            raise outcome[0]
        return outcome[0]

    def _wait_for_children(self, owner: int) -> None:
        """Waits for the other ranks, and makes a failure of theirs this process's exit status."""
        if os.getpid() != owner:
            return
        has_failed = self.was_aborted or hasattr(sys, "last_value")
        deadline = time.monotonic() + (_GRACE_SECONDS if self.connection is not None else 0)
        waits_without_limit = self.connection is not None and not has_failed
        # A rank that waits for this one in a collective then fails at once.
        self.connection = None
        distributed.disconnect()
        for child in self.children.values():
            try:
                child.wait(None if waits_without_limit else max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
        failed = [(n, child.returncode) for n, child in self.children.items() if child.returncode]
        if failed and waits_without_limit:
            print("error: rank {} ended with status {}".format(*failed[0]), file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


def _end_with(parent: int) -> None:
    """Ends this new process when `parent` dies, or at once if it has died since the fork."""
    die_with_parent()
    if os.getppid() != parent:
        os._exit(1)


def _why_not_a_script() -> str | None:
    has_file = os.path.isfile(getattr(sys.modules["__main__"], "__file__", None) or "")
    if (
        "ipykernel" in sys.modules
        or hasattr(sys, "ps1")
        or not (has_file or sys.argv[:1] == ["-c"])
    ):
        return "this is a notebook or an interactive session"
    if "pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ and "pytest" in sys.argv[0]:
        return "this is a test under pytest"
    if threading.current_thread() is not threading.main_thread():
        return "this is not its main thread"
    return None


RANKS = Ranks()

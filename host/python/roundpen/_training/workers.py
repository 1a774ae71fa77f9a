"""The worker processes of PyTorch's DataLoader, set up to end when their rank does."""

import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import data

from roundpen._current import Current, current, set_current
from roundpen._trackers import Trackers
from roundpen._training.loading import Loading
from roundpen._training.process import STOP_SIGNALS, die_with_parent


class Workers:
    """Processes that read `reader`, whose attribute `dataset` is the user's."""

    def __init__(
        self, reader: Any, loading: Loading, requests: Iterable[Any] | None = None
    ) -> None:
        settings = dict(loading.worker_settings)
        run = dataclasses.replace(current(), trackers=Trackers())
        settings["worker_init_fn"] = functools.partial(
            _init_worker, run, settings.get("worker_init_fn")
        )
        self._loader = data.DataLoader(
            reader,
            batch_size=None,
            sampler=requests,
            num_workers=max(loading.workers, 1),
            collate_fn=_unchanged,
            generator=torch.Generator(),
            **settings,
        )
        self._results: Any = None

    def start(self) -> Any:
        """Begins a pass, and gives the iterator of its results."""
        if not self._loader.persistent_workers:
            self.stop()
        # A signal to the whole job must leave the workers alive until their rank has saved.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._results = iter(self._loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return self._results

    def stop(self) -> None:
        results, self._results = self._results, None
        if results is None:
            return
        results._shutdown_workers()
        # Workers block SIGTERM, so the DataLoader cannot end one that is stuck.
        for process in results._workers:
            process.kill()
            process.join()


def _unchanged(result: Any) -> Any:
    return result


def _end_with_rank() -> None:
    """A worker that outlived its rank would hold the run folder's lock and the rank's sockets."""
    rank = multiprocessing.parent_process()
    assert rank is not None

    def exit_after_rank() -> None:
        rank.join()
        os._exit(1)

    die_with_parent()
    if os.getppid() != rank.pid:
        # The rank has died already, or this worker is the child of a fork server.
        threading.Thread(target=exit_after_rank, daemon=True).start()


def _init_worker(run: Current, worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    _end_with_rank()
    set_current(run)
    info = data.get_worker_info()
    assert info is not None
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)

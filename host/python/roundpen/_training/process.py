"""What a run borrows of the program's process, and gives back as it was."""

import contextlib
import ctypes
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import signal_handling

from roundpen._training.context import Context

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    """Has the kernel kill this process when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def borrowed(context: Context) -> Iterator[None]:
    """Applies the run's settings to torch. Those that it does not name stay the program's."""
    seat, trainer, backends = context.seat, context.settings["trainer"], torch.backends
    with contextlib.ExitStack() as stack:

        def change(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        is_cuda = context.device.type == "cuda"
        if is_cuda:
            stack.enter_context(torch.cuda.device(context.device))
        stack.enter_context(torch.random.fork_rng([context.device] if is_cuda else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.enable_grad())
        if not is_cuda and not context.is_sharded:
            _keep_freed_activations()
        shared = min(seat.threads, torch.get_num_threads()) if seat.local_ranks > 1 else None
        if threads := trainer["threads"] or shared:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if trainer["deterministic"] and not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
            change(backends.cudnn, "deterministic", True)
        if trainer.get("cudnn_benchmark"):
            change(backends.cudnn, "benchmark", True)
        if is_cuda and trainer["tf32"] is not None:
            change(backends.cuda.matmul, "allow_tf32", trainer["tf32"])
            change(backends.cudnn, "allow_tf32", trainer["tf32"])
        if is_cuda and trainer.get("warn_on_sync"):
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
        if _is_main_thread() and (handler := signal.getsignal(signal.SIGCHLD)) is not None:
            # A DataLoader with workers sets a handler once, and for good.
            stack.callback(signal.signal, signal.SIGCHLD, handler)
            change(signal_handling, "_SIGCHLD_handler_set", signal_handling._SIGCHLD_handler_set)
        yield


def _keep_freed_activations() -> None:
    """Has glibc keep a step's memory for the next, which saves a small CNN a quarter of its time.

    Freeing a block of up to 32 MiB raises glibc's thresholds for mapping and trimming to suit it,
    unless the user has set them. `mallopt` would do the same, but could not be undone.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def catching_signals(interrupt: Callable[[], None]) -> Iterator[list[int]]:
    """Calls `interrupt` at a signal, and gives the list of those that came."""
    received: list[int] = []
    if not _is_main_thread():
        yield received
        return

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        interrupt()

    def listen(pipe: int) -> None:
        while numbers := os.read(pipe, 64):
            if set(caught) & set(numbers):
                interrupt()
            if b"\0" in numbers:
                return

    # None is a handler that Python could not put back. Under nohup, a hangup is to change nothing.
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    caught = {
        number: handler
        for number, handler in handlers.items()
        if handler is not None and (number, handler) != (signal.SIGHUP, signal.SIG_IGN)
    }
    with contextlib.ExitStack() as stack:
        # A handler runs only when the loop calls Python, which for an exported model it may never do.
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        os.set_blocking(writing, False)
        listener = threading.Thread(target=listen, args=(reading,), daemon=True)
        listener.start()
        stack.callback(listener.join)
        stack.callback(os.write, writing, b"\0")
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        for number, handler in caught.items():
            stack.callback(signal.signal, number, handler)
            signal.signal(number, handle)
        yield received


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

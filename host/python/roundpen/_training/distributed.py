"""The default group of `torch.distributed`, for collectives in the model's own code."""

import atexit
import contextlib
import datetime
import os
import socket
import sys
import threading
from collections.abc import Iterator

import torch.distributed as dist

from roundpen._training.context import Context

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def connected(context: Context, timeout: float) -> Iterator[None]:
    """Collective. A group of several ranks stays for the rest of the program, and one that the
    program has made itself is left alone."""
    is_ours = not dist.is_initialized()
    if is_ours:
        _initialize(context, datetime.timedelta(seconds=timeout))
    has_ended = threading.Event()
    if context.seat.uses_nccl and context.seat.ranks > 1:
        threading.Thread(target=_abort_on_failure, args=(context, has_ended), daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        if context.seat.ranks == 1 and is_ours:
            disconnect()
        elif context.peers.has_failure():
            # Closing its sockets ends the wait of a rank that is inside one of these collectives.
            disconnect()
        elif is_ours:
            atexit.register(disconnect)


def connect_until_exit(context: Context, timeout: float) -> None:
    """Collective. A sharded model holds on to its group between runs."""
    if not dist.is_initialized():
        _initialize(context, datetime.timedelta(seconds=timeout))
        atexit.register(disconnect)


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _initialize(context: Context, timeout: datetime.timedelta) -> None:
    seat = context.seat
    is_local = seat.ranks == seat.local_ranks
    store: dist.Store
    if seat.ranks == 1:
        store = dist.HashStore()
    elif seat.rank == 0:
        family = socket.AF_INET6 if not is_local and ":" in seat.host else socket.AF_INET
        listener = socket.create_server((_LOOPBACK if is_local else "", 0), family=family)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            _LOOPBACK if is_local else seat.host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        context.all_gather(port)
    else:
        port = context.all_gather(None)[0]
        store = dist.TCPStore(_LOOPBACK if is_local else seat.host, port, timeout=timeout)

    # Left to itself, Gloo listens on the address of the machine's name.
    stays_local = is_local and "GLOO_SOCKET_IFNAME" not in os.environ
    excepthook = sys.excepthook
    if stays_local:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        backend = "cpu:gloo,cuda:nccl" if seat.uses_nccl else "gloo"
        dist.init_process_group(
            backend, store=store, rank=seat.rank, world_size=seat.ranks, timeout=timeout
        )
    finally:
        sys.excepthook = excepthook
        if stays_local:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _abort_on_failure(context: Context, has_ended: threading.Event) -> None:
    """Under NCCL nothing else ends the wait for a rank that has failed."""
    while not has_ended.wait(0.5):
        if context.peers.has_failure():
            dist.distributed_c10d._abort_process_group()
            return

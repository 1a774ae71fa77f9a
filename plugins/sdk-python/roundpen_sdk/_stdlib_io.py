"""Makes the standard library's I/O work through the host, or say what to use instead.

In a component the patches are permanent. The fake host applies them during each call.
"""

import builtins
import io
import socket
import subprocess
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

from . import _http_client

_NO_SOCKETS = (
    "a plugin has no sockets, and so no asyncio; send requests with roundpen_sdk.http, urllib or "
    "requests"
)
_NO_THREADS = "a plugin has one thread; do the work in the method itself, or gather it for `flush`"
_NO_PROCESSES = "a plugin cannot start programs; use roundpen_sdk.files and roundpen_sdk.http"

_real_open = io.open
_open_files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
_unawaited: list[str] = []


def _refusing(error: type[Exception], message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise error(message)

    return refuse


def _open(*given: Any, **options: Any) -> IO[Any]:
    file = _real_open(*given, **options)
    if file.writable():
        _open_files.add(file)
    return file


def _note_unawaited(coroutine: Any) -> None:
    code = coroutine.cr_code
    _unawaited.append(
        f"{code.co_qualname} ({code.co_filename.rpartition('/')[2]}:{code.co_firstlineno})"
    )


def replacements() -> Iterator[tuple[object, str, object]]:
    """Each attribute to replace, with its new value."""
    yield builtins, "open", _open
    yield io, "open", _open
    yield socket.socket, "__init__", _refusing(OSError, _NO_SOCKETS)
    for look_up in ("getaddrinfo", "gethostbyname", "gethostbyaddr"):
        yield socket, look_up, _refusing(OSError, _NO_SOCKETS)
    yield threading.Thread, "start", _refusing(RuntimeError, _NO_THREADS)
    yield subprocess.Popen, "__init__", _refusing(OSError, _NO_PROCESSES)
    yield warnings, "_warn_unawaited_coroutine", _note_unawaited
    yield from _http_client.replacements()


def end_call() -> None:
    """Empties the buffers of open files, since an instance may end after any call."""
    if _open_files:
        for file in list(_open_files):
            try:
                file.flush()
            except ValueError:
                _open_files.discard(file)
    if _unawaited:
        name = _unawaited[0]
        _unawaited.clear()
        raise TypeError(f"{name} is async, and nothing awaits it; make it a plain function")

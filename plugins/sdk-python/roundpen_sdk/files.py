"""The plugin's own folder, `OUT/plugins/NAME/`, from `start` on. `open` reaches the same files.

Paths are relative, with `/` between their parts and no `..`. Folders are made as needed.
"""

import builtins

from . import _host
from ._encoding import CHUNK, bytes_of
from ._host import call

__all__ = [
    "append",
    "list",
    "read",
    "read_at",
    "read_text",
    "remove",
    "rename",
    "replace",
    "size",
    "truncate",
]


def read(path: str) -> bytes:
    """A whole file."""
    return b"".join(read_at(path, offset, CHUNK) for offset in range(0, size(path) or 1, CHUNK))


def read_at(path: str, offset: int, length: int) -> bytes:
    """Up to `length` bytes from `offset`; fewer at the file's end."""
    return call(_host.files.read, path, offset, length)


def read_text(path: str) -> str:
    """A whole file, as UTF-8."""
    return read(path).decode()


def append(path: str, content: str | bytes) -> None:
    """Adds to the end of a file, which is made if it is missing."""
    call(_host.files.append, path, bytes_of(content))


def replace(path: str, content: str | bytes) -> None:
    """Makes `content` the whole file. A crash leaves the old file or the new one."""
    call(_host.files.replace, path, bytes_of(content))


def truncate(path: str, length: int) -> None:
    """Cuts a file to at most `length` bytes. A missing file stays missing."""
    call(_host.files.truncate, path, length)


def rename(source: str, target: str) -> None:
    """Moves a file in one step, over any file at `target`."""
    call(_host.files.rename, source, target)


def remove(path: str) -> None:
    """Removes a file, or a folder with all that it holds. A missing one is no error."""
    call(_host.files.remove, path)


def list(path: str = "") -> builtins.list[str]:
    """The sorted names in a folder, with `/` after those of folders."""
    return call(_host.files.list_folder, path)


def size(path: str) -> int | None:
    """A file's size in bytes, or None if it is missing."""
    return call(_host.files.size, path)

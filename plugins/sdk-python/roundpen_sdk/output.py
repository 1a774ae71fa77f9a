"""Files and requests that hold each record once, through crashes, retries and resumes.

A tracker writes files with `append`, and calls `rewind` at a rewind. It sends a `Batch` to an
address that holds `run_key`. A hook writes lines with `append_at`.
"""

import struct
from bisect import bisect_left

from . import files
from ._encoding import bytes_of
from ._plugin import Run
from ._records import At

__all__ = ["Batch", "append", "append_at", "append_under_header", "rewind", "run_key"]

_INDEXES = ".index"
"""Holds an index for each file that `append` has written, under that file's own path."""

_ENTRY = struct.Struct("<QQ")
"""An index entry: a record's `seq`, and the file's length after it."""


def append(path: str, at: At, content: str | bytes) -> None:
    """Adds what one record contributes to a file, in one call for each record and file.

    If the record comes again, this replaces what it and later records wrote. It needs no state.
    """
    append_under_header(path, "", at, content)


def append_under_header(path: str, header: str | bytes, at: At, content: str | bytes) -> None:
    """Like `append`, for a file that begins with `header`."""
    index, size = f"{_INDEXES}/{path}", files.size(path) or 0
    if size == 0 or files.size(index) is None:
        # What a file holds before it has an index belongs to no record, and always stays.
        files.replace(index, _ENTRY.pack(0, size))
    length = _cut(path, max(at.seq - 1, 0))
    added = (b"" if length else bytes_of(header)) + bytes_of(content)
    files.append(path, added)
    files.append(index, _ENTRY.pack(at.seq, length + len(added)))


def rewind(kept_seq: int) -> None:
    """Takes back what the records after `kept_seq` wrote, in every file that `append` has written."""
    folders = [""]
    for folder in folders:
        for name in files.list(f"{_INDEXES}/{folder}".rstrip("/")):
            if name.endswith("/"):
                folders.append(folder + name)
            elif _cut(folder + name, kept_seq) == 0:
                files.remove(folder + name)


def _cut(path: str, seq: int) -> int:
    """Cuts a file and its index back to the records up to `seq`, and returns the file's length."""
    index, size = f"{_INDEXES}/{path}", files.size(path) or 0

    def entry(position: int) -> tuple[int, ...]:
        return _ENTRY.unpack(files.read_at(index, position * _ENTRY.size, _ENTRY.size))

    def is_dropped(position: int) -> bool:
        entry_seq, length = entry(position)
        return entry_seq > seq or length > size

    kept = (files.size(index) or 0) // _ENTRY.size
    if kept and is_dropped(kept - 1):
        kept = bisect_left(range(kept), True, key=is_dropped)
    length = entry(kept - 1)[1] if kept else 0
    files.truncate(index, kept * _ENTRY.size)
    files.truncate(path, length)
    return length


def append_at(path: str, length: int, content: str | bytes) -> int:
    """For hooks: cuts a file to `length`, adds `content`, and returns the new length.

    Keep that in `self.state`, and a resume drops the lines written after its checkpoint.
    """
    files.truncate(path, length)
    files.append(path, content)
    return files.size(path) or 0


def run_key(run: Run) -> str:
    """What a service should call this run: the same after a resume, and different on each rank."""
    return f"{run.id}-rank-{run.rank}" if run.rank else run.id


class Batch:
    """Records on their way to a service. Each carries its `seq`, by which it can drop a copy."""

    def __init__(self) -> None:
        self._items: list[tuple[At, dict[str, object]]] = []

    def add(self, at: At, **content: object) -> None:
        """Adds `content` with the record's `seq` and `step`, in one call for each record.

        If the record comes again, this replaces it and later ones.
        """
        while self._items and self._items[-1][0].seq >= at.seq:
            self._items.pop()
        self._items.append((at, content))

    def take(self) -> list[dict[str, object]]:
        """Empties the batch and returns its records. If sending them fails, they come again."""
        items, self._items = self._items, []
        return [{**content, "seq": at.seq, "step": at.step} for at, content in items]

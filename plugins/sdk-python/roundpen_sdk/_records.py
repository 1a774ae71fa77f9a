"""The records that a tracker takes."""

from dataclasses import dataclass

from . import _host, files
from ._encoding import CHUNK


@dataclass(frozen=True)
class At:
    """Where in the run a record stands. `seq` is never reused; `time` is seconds since 1970."""

    seq: int
    step: int
    epoch: int
    time: float


@dataclass(frozen=True)
class Attachment:
    """The file of an image or artifact. It can be read for as long as the journal has its record."""

    _seq: int
    size: int

    def read(self) -> bytes:
        """The whole file. For an artifact, which may be large, prefer `copy_to`."""
        return b"".join(self.read_at(offset, CHUNK) for offset in range(0, self.size, CHUNK))

    def read_at(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes from `offset`; fewer at the file's end."""
        return _host.call(_host.journal.read_attachment, self._seq, offset, length)

    def copy_to(self, path: str) -> None:
        """Copies it into the plugin's folder. The copy appears whole or not at all."""
        partial = ".attachment.partial"
        files.replace(partial, b"")
        for offset in range(0, self.size, CHUNK):
            files.append(partial, self.read_at(offset, CHUNK))
        files.rename(partial, path)


@dataclass(frozen=True)
class Text:
    """A text, and the name that it was logged under."""

    name: str
    text: str


@dataclass(frozen=True)
class Image:
    """A picture, with 1 channel for grey, 3 for RGB or 4 for RGBA."""

    name: str
    width: int
    height: int
    channels: int
    png: Attachment


@dataclass(frozen=True)
class Histogram:
    """Counts of values between edges, which are finite, rising and one more than the counts."""

    name: str
    edges: list[float]
    counts: list[int]
    sum: float
    sum_of_squares: float


@dataclass(frozen=True)
class Table:
    """Rows of cells under named columns."""

    name: str
    columns: list[str]
    rows: list[list[str | float | bool | None]]


@dataclass(frozen=True)
class Artifact:
    """A file that belongs to the run. Its name is a relative path, such as `plots/roc.svg`."""

    name: str
    file: Attachment

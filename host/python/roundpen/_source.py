"""Finds the line of the model's own code that a message is about."""

import functools
import inspect
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

_OWN_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parent)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class Line(NamedTuple):
    """A line of a source file."""

    file: str
    number: int

    def text(self, before: int = 0) -> str:
        """The line's code, after that many of the lines above it."""
        numbers = range(self.number - before, self.number + 1)
        return "".join(linecache.getline(self.file, number) for number in numbers).strip()

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}: {self.text()}".removesuffix(": ")


@functools.cache
def is_model_file(file: str) -> bool:
    """Whether a file may hold a model's code, being no part of Python, PyTorch or this package."""
    folders = Path(file).parents
    is_standard = _STANDARD_LIBRARY in folders and not _is_installed(file)
    is_generated = file.startswith(("<frozen", "<eval_with_key"))
    return not (is_standard or is_generated or any(folder in folders for folder in _OWN_FOLDERS))


def is_user_file(file: str) -> bool:
    """Whether, besides, it is no part of an installed package."""
    return is_model_file(file) and not _is_installed(file)


def _is_installed(file: str) -> bool:
    return not _PACKAGE_FOLDERS.isdisjoint(Path(file).parts)


def running(frame: FrameType | None = None) -> Line | None:
    """The innermost line of the model that is running now, or in `frame`."""
    return _innermost(traceback.walk_stack(frame or sys._getframe(1)))


def raising(error: BaseException) -> Line | None:
    """The last line of the model that ran, if the error arose inside it."""
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    for frame, number in frames:
        # Beyond this frame is the script that called `export`.
        if frame.f_globals.get("__name__") == "roundpen._call":
            break
        if is_model_file(frame.f_code.co_filename):
            return Line(frame.f_code.co_filename, number)
    return None


def definition(function: Any) -> Line | None:
    """Where a function is defined."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None)
    return code and Line(code.co_filename, code.co_firstlineno)

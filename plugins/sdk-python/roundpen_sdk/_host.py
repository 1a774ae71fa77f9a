"""The generated bindings, which exist inside a component alone, and only for its world."""

import importlib
from collections.abc import Callable
from typing import Any

from ._errors import HostError


class _Missing:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, _: str) -> Any:
        raise HostError(f"{self._name} is not offered to this kind of plugin, or outside Roundpen")


def _interface(name: str) -> Any:
    try:
        return importlib.import_module(f"wit_world.imports.{name}")
    except ImportError:
        return _Missing(name)


files = _interface("files")
http = _interface("http")
journal = _interface("journal")
log = _interface("log")
system = _interface("system")
trackers = _interface("trackers")

try:
    Err: Any = importlib.import_module("componentize_py_types").Err
except ImportError:
    Err = ()


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls the host, and raises its refusal as a `HostError`."""
    try:
        return function(*arguments)
    except Err as refusal:
        raise HostError(refusal.value) from None

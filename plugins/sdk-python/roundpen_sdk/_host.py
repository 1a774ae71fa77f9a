"""The host's calls: the generated bindings in a component, and the fake host's elsewhere."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ._errors import HostError

IS_COMPONENT = sys.platform == "wasi"

fake: Any = None
"""The fake host that last called a plugin."""


class Missing:
    """An interface that the component's world lacks."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, _: str) -> Any:
        raise HostError(f"{self._name} is not offered to this kind of plugin")


class _Faked:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, function: str) -> Any:
        if fake is None:
            raise HostError("there is no host here; in a test, start one with roundpen_sdk.fake")
        return getattr(fake.interfaces.get(self._name) or Missing(self._name), function)


class _FakeErr(Exception):
    def __init__(self, value: object) -> None:
        self.value = value


def _interface(name: str) -> Any:
    if not IS_COMPONENT:
        return _Faked(name)
    try:
        return importlib.import_module(f"wit_world.imports.{name}")
    except ImportError:
        return Missing(name)


def record(interface: str, name: str) -> Any:
    """The constructor of a record in an exported interface. The fake host takes tuples."""
    if not IS_COMPONENT:
        return lambda *fields: fields
    return getattr(importlib.import_module(f"wit_world.exports.{interface}"), name)


files = _interface("files")
http = _interface("http")
journal = _interface("journal")
log = _interface("log")
system = _interface("system")
trackers = _interface("trackers")

Err: Any = importlib.import_module("componentize_py_types").Err if IS_COMPONENT else _FakeErr


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls the host, and raises its refusal as a `HostError`."""
    try:
        return function(*arguments)
    except Err as refusal:
        raise HostError(refusal.value) from None

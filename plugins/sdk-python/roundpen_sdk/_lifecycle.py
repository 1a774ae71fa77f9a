"""The export that all three worlds have, and what their other exports share."""

import json
import os
import pickle
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

from . import _host, _settings
from ._errors import Retry
from ._plugin import Plugin, Run, exported


class Current:
    """Holds the one instance of the plugin, from `configure` on."""

    plugin: Any = None


def require_one(kind: type[Plugin]) -> None:
    """Ends the build unless plugin.py exports one plugin of this kind."""
    if len(exported) != 1 or not issubclass(exported[0], kind):
        raise TypeError(f"plugin.py must mark one subclass of {kind.__name__} with @export")


def explain(error: Exception) -> str:
    """An exception in one line, with the last place in the author's code that it passed."""
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    places = [place for place in places if "roundpen_sdk" not in place[0]]
    if not places or isinstance(error, Retry):
        return str(error)
    file, line = max(reversed(places), key=lambda place: place[0].endswith("plugin.py"))
    return f"{type(error).__name__}: {error} ({os.path.basename(file)}:{line})"


def answering(failure: Callable[[Exception], object]) -> Callable[[Any], Any]:
    """Makes a method answer any exception with the contract's error."""

    def decorate(method: Any) -> Any:
        @wraps(method)
        def guarded(*arguments: object) -> object:
            try:
                return method(*arguments)
            except Exception as error:  # noqa: BLE001 (the host gets each one)
                raise _host.Err(failure(error)) from None

        return guarded

    return decorate


def run_of(info: Any) -> Run:
    """The contract's `run-info` as the SDK's type."""
    return Run(**vars(info))


class Lifecycle:
    def describe(self) -> str:
        return json.dumps(_settings.describe(exported[0]), default=str)

    @answering(explain)
    def configure(self, config: str) -> None:
        Current.plugin = _settings.create(exported[0], json.loads(config))

    @answering(explain)
    def save(self) -> bytes:
        state = Current.plugin.state
        return b"" if state is None else pickle.dumps(state)

    @answering(explain)
    def restore(self, state: bytes) -> None:
        if state:
            Current.plugin.state = pickle.loads(state)

"""The export that all three worlds have, and what their other exports share."""

import json
import pickle
from collections.abc import Callable
from functools import wraps
from typing import Any

from . import _component, _host, _settings, _stdlib_io
from ._explain import explain
from ._http_client import as_retry
from ._plugin import Plugin, Run, exported

__all__ = ["Current", "Lifecycle", "explain", "fatal", "require_one", "run_of", "wrap_export"]


class Current:
    """Holds the one instance of the plugin, from `configure` on."""

    plugin: Any = None


def require_one(kind: type[Plugin]) -> None:
    """In a component's build, plugin.py must export one plugin of this kind."""
    if _host.IS_COMPONENT:
        _component.finish_build(kind)


def wrap_export(failure: Callable[[Any], object]) -> Callable[[Any], Any]:
    """Decorates an export, so that `failure` turns any exception into the WIT's error."""

    def decorate(method: Any) -> Any:
        @wraps(method)
        def guarded(*arguments: object) -> object:
            try:
                if _host.IS_COMPONENT:
                    _component.prepare_runtime()
                try:
                    return method(*arguments)
                finally:
                    _stdlib_io.end_call()
            except (Exception, SystemExit) as error:  # noqa: BLE001 (the host gets each one)
                cause = as_retry(error)
                raise _host.Err(failure(cause)) from cause

        return guarded

    return decorate


def fatal(error: BaseException) -> None:
    """The `failure` for an export that cannot return an error: reports why it is about to trap."""
    _host.log.report_panic(explain(error), "")


def run_of(info: Any) -> Run:
    """The contract's `run-info` as the SDK's type."""
    return Run(**vars(info))


class Lifecycle:
    def __init__(self, plugin: type[Plugin] | None = None) -> None:
        self._class = plugin or exported[0]

    @wrap_export(fatal)
    def describe(self) -> str:
        return json.dumps(_settings.describe(self._class), default=str)

    @wrap_export(explain)
    def configure(self, config: str) -> None:
        Current.plugin = _settings.create(self._class, json.loads(config))

    @wrap_export(explain)
    def save(self) -> bytes:
        state = Current.plugin.state
        return b"" if state is None else pickle.dumps(state)

    @wrap_export(explain)
    def restore(self, state: bytes) -> None:
        if state:
            Current.plugin.state = pickle.loads(state)

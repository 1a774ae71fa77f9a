"""The run's log. What a plugin prints goes there too."""

from dataclasses import dataclass
from typing import Literal

from . import _host

__all__ = ["debug", "error", "info", "trace", "warn"]


@dataclass(frozen=True)
class _Logger:
    level: str

    def __call__(
        self,
        message: object,
        *,
        ranks: Literal["main", "all", "ordered"] = "main",
        once: bool = False,
        on_change: str | None = None,
    ) -> None:
        """Logs a line.

        `ranks` says whose lines show. With `once` a line is not repeated; with `on_change`, a key,
        it shows only if it differs from the last one under that key.
        """
        level, audience = _host.log.Level[self.level], _host.log.Audience[ranks.upper()]
        if on_change is not None:
            _host.log.emit_on_change(level, audience, on_change, str(message))
        else:
            (_host.log.emit_once if once else _host.log.emit)(level, audience, str(message))


error = _Logger("ERROR")
warn = _Logger("WARN")
info = _Logger("INFO")
debug = _Logger("DEBUG")
trace = _Logger("TRACE")

"""Trains PyTorch models in Roundpen's native loop, and exports them for its command."""

import importlib
from typing import TYPE_CHECKING, Any

from roundpen._errors import ExportError, ExportWarning, RunError, SettingsError

if TYPE_CHECKING:
    from roundpen._current import Current, current
    from roundpen._export import export
    from roundpen._trackers import Trackers
    from roundpen._training.trainer import Trainer

__all__ = [
    "Current",
    "ExportError",
    "ExportWarning",
    "RunError",
    "SettingsError",
    "Trackers",
    "Trainer",
    "current",
    "export",
]

# Importing torch takes seconds, so each name's module is imported when the name is first used.
_MODULES = {
    "Current": "_current",
    "current": "_current",
    "export": "_export",
    "Trackers": "_trackers",
    "Trainer": "_training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'roundpen' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"roundpen.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

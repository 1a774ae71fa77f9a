"""Trains PyTorch models in Roundpen's native loop, exports them for its command, and tracks any loop."""

import importlib
from typing import TYPE_CHECKING, Any

from roundpen._errors import ExportError, ExportWarning, RunError, SettingsError

if TYPE_CHECKING:
    from roundpen._current import Current, current
    from roundpen._export import export
    from roundpen._track import Run, track
    from roundpen._trackers import Trackers
    from roundpen._training.trainer import Trainer

__all__ = [
    "Current",
    "ExportError",
    "ExportWarning",
    "Run",
    "RunError",
    "SettingsError",
    "Trackers",
    "Trainer",
    "current",
    "export",
    "track",
]

# Importing torch takes seconds, so each name's module is imported when the name is first used.
_MODULES = {
    "Current": "_current",
    "current": "_current",
    "export": "_export",
    "Run": "_track",
    "track": "_track",
    "Trackers": "_trackers",
    "Trainer": "_training.trainer",
}
_ADAPTERS = ("accelerate", "lightning", "transformers")


def __getattr__(name: str) -> Any:
    if name in _ADAPTERS:
        return importlib.import_module(f"roundpen.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'roundpen' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"roundpen.{_MODULES[name]}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        advice = f"roundpen.{name} needs PyTorch in this environment; run: pip install torch"
        raise ModuleNotFoundError(advice, name="torch") from None
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

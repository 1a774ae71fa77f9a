"""Calls the functions that `model.python` and `data.*.python` name."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from roundpen._errors import SettingsError
from roundpen._training import seeds


def make(table: dict[str, Any], key: str, seed: int) -> Any:
    """The generators are seeded, so that every rank and every resume gets the same result."""
    location, _, name = table["python"].rpartition(":")
    seeds.seed_all(seeds.derive("import", seed))
    module = (
        _import_file(Path(location))
        if location.endswith(".py")
        else importlib.import_module(location)
    )
    function = getattr(module, name, None)
    if not callable(function):
        defined = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise SettingsError(
            f'{key}.python: {location} has no "{name}"; it defines {", ".join(defined)}'
        )
    # The same for every dataset, so that those which split one collection split it alike.
    seeds.seed_all(seed if key == "model" else seeds.derive("data", seed))
    made = function(**(table.get("args") or {}))
    if made is None:
        raise SettingsError(f"{key}.python: {name} returned None; return what it makes")
    return made


def _import_file(file: Path) -> ModuleType:
    """Imports it under its own name, with its neighbours importable, as for a script."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(file):
            return module
    name = file.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module

"""Finds and loads the extension module, which is the host as a library."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from roundpen._errors import SettingsError

_FILE = "libroundpen_python.so"
_IN_WHEEL = Path(__file__).with_name("bin") / _FILE


@functools.cache
def native() -> Any:
    """The module of host/python/native: the wheel's, or the one beside a checkout's binary."""
    # It must load first, so that the bridge finds this environment's libtorch.
    import torch  # noqa: F401

    binary = Path(os.environ.get("ROUNDPEN_BIN", "roundpen"))
    if _IN_WHEEL.exists():
        file, compiler = _IN_WHEEL, _load_bridge()
    elif binary.with_name(_FILE).exists():
        file, compiler = binary.with_name(_FILE), [str(binary)]
    else:
        raise SettingsError(
            "training in Python needs the extension module, which this installation lacks; "
            "install the wheel, or in a checkout run the script with ./x python"
        )
    loader = importlib.machinery.ExtensionFileLoader("roundpen_python", str(file))
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    )
    loader.exec_module(module)
    module.compile_plugins_with(compiler[0], compiler[1:])
    return module


def _load_bridge() -> list[str]:
    """Loads the bridge for this torch, and gives the command that starts the wheel's binary."""
    import roundpen_bridge
    import roundpen_command

    try:
        folder = roundpen_command.bridge_folder(roundpen_bridge.Torch.installed())
    except roundpen_bridge.BridgeError as error:
        raise SettingsError(str(error)) from None
    ctypes.CDLL(str(folder / roundpen_bridge.LIBRARY))
    return [sys.executable, roundpen_command.__file__]


def log(message: str) -> None:
    """Writes a line to the run's log."""
    native().log(message, False)


def warn(message: str) -> None:
    """Writes a warning to the run's log."""
    native().log(message, True)

"""Finds and loads the extension modules, which are the host as a library."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

from roundpen import _extension
from roundpen._errors import SettingsError

_IN_WHEEL = Path(__file__).with_name("bin")


@functools.cache
def native() -> Any:
    """The module of host/python/native, which trains."""
    # It must load first, so that the bridge finds this environment's libtorch.
    import torch  # noqa: F401

    file = _find(_extension.TRAINING, "training in Python")
    if file.parent == _IN_WHEEL:
        _load_bridge()
    return _extension.load(file)


@functools.cache
def tracking() -> Any:
    """The module of host/python/track, which neither needs nor loads torch."""
    return _extension.load(_find(_extension.TRACKING, "tracking in Python"))


def _find(name: str, purpose: str) -> Path:
    """The wheel's file, or the one beside a checkout's binary."""
    binary = os.environ.get("ROUNDPEN_BIN")
    for folder in [_IN_WHEEL, *([Path(binary).absolute().parent] if binary else [])]:
        if (folder / name).exists():
            return folder / name
    raise SettingsError(
        f"{purpose} needs an extension module that this installation lacks; install the wheel, or "
        "in a checkout run the script with ./x python"
    )


def _load_bridge() -> None:
    import roundpen_bridge
    import roundpen_command

    try:
        folder = roundpen_command.bridge_folder(roundpen_bridge.Torch.installed())
    except roundpen_bridge.BridgeError as error:
        raise SettingsError(str(error)) from None
    ctypes.CDLL(str(folder / roundpen_bridge.LIBRARY))


def log(message: str) -> None:
    """Writes a line to the run's log."""
    native().log(message, False)


def warn(message: str) -> None:
    """Writes a warning to the run's log."""
    native().log(message, True)

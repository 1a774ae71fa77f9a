"""Runs commands as they would run on a machine without the checkout and the toolchain."""

import os
from collections.abc import Iterable
from pathlib import Path

# What ./x sets, and a user's shell does not.
_TOOLCHAIN_VARIABLES = (
    "PYTHONPATH",
    "LIBTORCH",
    "CC",
    "CXX",
    "AR",
    "ROUNDPEN_BRIDGE",
    "ROUNDPEN_HOME",
)
_HIDE = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
SYSTEM_PATH = "/usr/bin:/bin"


def hiding(folders: Iterable[Path]) -> list[str]:
    """What to put before a command so that `folders` look empty to it."""
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    return [*private_mounts, "sh", "-c", _HIDE, "sh", *map(str, folders), "--"]


def user_environment() -> dict[str, str]:
    """This process's variables, without those of the toolchain."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _TOOLCHAIN_VARIABLES and not name.startswith("CARGO_TARGET_")
    }

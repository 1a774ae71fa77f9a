"""Builds the fixture plugins in tests/plugins."""

import os
from functools import cache
from pathlib import Path

from harness import BINARY, ROOT, roundpen

# The folder in which the bundled plugins were built, so that no dependency compiles twice.
TARGET = Path(BINARY).parent.parent / "plugins"
KIT = Path(BINARY).with_name("roundpen-plugin")


def kit(*args, env=None, **options):
    """Runs `roundpen-plugin`, the plugin commands without libtorch."""
    env = {"CARGO_TARGET_DIR": os.fspath(TARGET), **(env or {})}
    return roundpen(*args, program=(KIT,), env=env, **{"deadline": 540, **options})


@cache
def component(name):
    """The component of the crate tests/plugins/NAME, as NAME.wasm.

    Cargo's lock orders parallel workers, and the file is replaced in one step by the same bytes.
    """
    output = TARGET / "fixtures" / f"{name}.wasm"
    kit("build", ROOT / "tests" / "plugins" / name, "--output", output)
    return output

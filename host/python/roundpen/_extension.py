"""Loads an extension module from its file.

As a script, `_extension.py FILE ARGUMENTS…` is the `roundpen` command of the module in FILE. It then
imports nothing but the standard library, so it starts about as fast as a binary.
"""

import importlib.machinery
import importlib.util
import os
import signal
import sys
from typing import Any

TRAINING = "libroundpen_python.so"
"""The whole host, which needs libtorch."""
TRACKING = "libroundpen_track.so"
"""The journal, the sandbox and the commands that need no libtorch."""
BAD_INPUT = 2
"""The command's exit status for bad input."""
_COMPILE = "--serve-as-compiler"


def command(file: str | os.PathLike[str]) -> list[str]:
    """What to put before the arguments of a `roundpen` command, to run it from `file`."""
    return [sys.executable, "-S", os.path.abspath(__file__), os.fspath(file)]


def load(file: str | os.PathLike[str]) -> Any:
    """The module in `file`, ready to run plugins."""
    module, (folder, name) = _import(file), os.path.split(file)
    program, *arguments = command(os.path.join(folder, TRACKING))
    module.compile_plugins_with(program, [*arguments, _COMPILE, name])
    if name == TRACKING:
        module.trap_without_signals()
    return module


def _import(file: str | os.PathLike[str]) -> Any:
    name = os.path.basename(file).removeprefix("lib").removesuffix(".so")
    loader = importlib.machinery.ExtensionFileLoader(name, os.fspath(file))
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    )
    loader.exec_module(module)
    return module


def leave_signals_to_the_host() -> None:
    """Removes Python's SIGINT handler, which the command's handler would otherwise call too."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _main(file: str, *words: str) -> int:
    if words[:1] == (_COMPILE,):
        # Plugins must be compiled with the trap settings of the module that will run them.
        return (load if words[1] == TRACKING else _import)(file).serve_as_compiler()
    leave_signals_to_the_host()
    return load(file).command(["roundpen", *words])


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))

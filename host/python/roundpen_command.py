"""The `roundpen` command of the wheel: chooses the bridge for this torch, and runs the host on it."""

import os
import sys
from pathlib import Path

from roundpen import _extension
from roundpen_bridge import LIBRARY, OLDEST_TORCH, BridgeError, Torch, compile_bridge, fingerprint

_NATIVE = Path(__file__).with_name("roundpen") / "bin"
_SOURCES = _NATIVE / "bridge-sources"


def _compiled_folder(torch: Torch) -> Path:
    """Where `roundpen build-bridge` puts the bridge for `torch`."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(os.environ.get("ROUNDPEN_CACHE") or Path(caches, "roundpen", "cache"))
    return cache.absolute() / "bridges" / f"{torch.version}-{fingerprint(torch, _SOURCES)}"


def _check_version(torch: Torch) -> None:
    if torch.series < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BridgeError(
            f"roundpen needs torch {oldest} or later, and this environment has {torch.version}; "
            "run: pip install --upgrade torch"
        )


def bridge_folder(torch: Torch) -> Path:
    """The folder of the bridge for `torch`."""
    _check_version(torch)
    if os.path.exists(_compiled_folder(torch) / LIBRARY):
        return _compiled_folder(torch)
    shipped = _NATIVE / f"torch-{torch.series_name}"
    if torch.is_release and shipped.exists():
        return shipped
    known = ", ".join(sorted(path.name.removeprefix("torch-") for path in _NATIVE.glob("torch-*")))
    raise BridgeError(
        f"roundpen comes ready for the releases of torch {known}, and this environment has "
        f"{torch.version}. Run `roundpen build-bridge` once; it needs a C++ compiler and about "
        "two minutes"
    )


def _build_bridge(torch: Torch) -> None:
    _check_version(torch)
    print(f"compiling the bridge for torch {torch.version}", file=sys.stderr)
    folder = _compiled_folder(torch)
    try:
        print(compile_bridge(torch, _SOURCES, folder))
    except OSError as error:
        raise BridgeError(
            f"cannot write {folder}: {error.strerror}; name a writable folder in ROUNDPEN_CACHE"
        ) from error


def _run(arguments: list[str]) -> int:
    if arguments[:1] == ["build-bridge"]:
        if arguments[1:] in (["-h"], ["--help"]):
            print("Compiles the bridge for the installed torch. CXX names the compiler.")
        elif arguments[1:]:
            raise BridgeError("`roundpen build-bridge` takes no arguments")
        else:
            _build_bridge(Torch.installed())
        return 0
    try:
        torch = Torch.installed()
        bridge = bridge_folder(torch)
    except BridgeError as error:
        _extension.leave_signals_to_the_host()
        without_torch = _extension.load(_NATIVE / _extension.TRACKING)
        return without_torch.command(["roundpen", *arguments], str(error))
    # These folders come first, so that no other libtorch is found. The loader reads the variable
    # only at a process's start, hence the exec.
    folders = [str(bridge), str(torch.lib), os.environ.get("LD_LIBRARY_PATH")]
    env = {"LD_LIBRARY_PATH": ":".join(filter(None, folders)), "ROUNDPEN_PYTHON": sys.executable}
    command = _extension.command(_NATIVE / _extension.TRAINING)
    os.execve(command[0], [*command, *arguments], {**os.environ, **env})


def main() -> None:
    try:
        sys.exit(_run(sys.argv[1:]))
    except BridgeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_extension.BAD_INPUT)


if __name__ == "__main__":
    main()

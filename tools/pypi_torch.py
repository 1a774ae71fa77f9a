"""Installs PyPI's builds of torch. uv's cache holds each file once, however many use it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from isolation import user_environment
from roundpen_bridge import Torch

SUPPORTED = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
"""The versions that the wheel has a bridge for."""
HOME = Path(os.environ["ROUNDPEN_HOME"])


def uv(*arguments: str | Path) -> None:
    env = {"UV_CACHE_DIR": str(HOME / "uv"), **user_environment()}
    options = ["--quiet", "--no-config", "--no-python-downloads"]
    subprocess.run(["uv", *options, *arguments], env=env, check=True)


def install(series: str, folder: Path, *, dependencies: bool) -> Torch:
    """Gives torch `series` in `folder`. Compiling against it needs none of its dependencies."""
    stamp = folder / "installed"
    if not (stamp.exists() and stamp.read_text() == series):
        print(f"installing torch {series} in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        alone = [] if dependencies else ["--no-deps"]
        place: list[str | Path] = ["--python", sys.executable, "--target", folder]
        uv("pip", "install", *place, *alone, f"torch=={series}.*")
        stamp.write_text(series)
    return Torch.at(folder / "torch")


def make_environment(folder: Path, packages: Iterable[str | Path]) -> Path:
    """Makes a virtual environment from the Python outside the toolchain, and gives its `python`."""
    base = shutil.which("python3", path=os.environ["ROUNDPEN_USER_PATH"])
    if not base:
        sys.exit("there is no python3 outside the toolchain; install one")
    uv("venv", "--python", base, folder)
    python = folder / "bin" / "python"
    uv("pip", "install", "--python", python, *packages)
    return python


if __name__ == "__main__":
    print(make_environment(Path(sys.argv[1]), sys.argv[2:]))

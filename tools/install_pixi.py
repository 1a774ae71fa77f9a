"""Install pixi from conda-forge into the given folder, with nothing but Python at hand."""

import asyncio
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

PIXI = "pixi 0.69.*"
RATTLER = "py-rattler==0.30.0"


def pip_command() -> list[str]:
    """Return a way to run pip: the installed one, or the wheel that Python carries."""
    command = [sys.executable, "-m", "pip"]
    if subprocess.run([*command, "--version"], capture_output=True, check=False).returncode == 0:
        return command
    folders = [Path(entry, "ensurepip", "_bundled") for entry in sys.path]
    for folder in [*folders, Path("/usr/share/python-wheels")]:
        for wheel in folder.glob("pip-*.whl"):
            return [sys.executable, str(wheel / "pip")]
    sys.exit("x: this Python has no pip. Install pip, or put pixi 0.69 on PATH, and try again.")


def install(prefix: Path, scratch: str) -> None:
    """Fetch rattler, pixi's own engine, and let it install pixi."""
    options = ["--quiet", "--disable-pip-version-check", "--target", scratch]
    subprocess.run([*pip_command(), "install", *options, RATTLER], check=True)
    sys.path.insert(0, scratch)
    rattler = importlib.import_module("rattler")
    machine = rattler.VirtualPackage.detect()
    records = asyncio.run(rattler.solve(["conda-forge"], [PIXI], virtual_packages=machine))
    asyncio.run(rattler.install(records, target_prefix=prefix, show_progress=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        install(Path(sys.argv[1]), folder)

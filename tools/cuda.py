"""Makes the CUDA build, which needs neither a GPU nor nvcc, and checks it as far as a CPU can.

The binary and its bridge are the ordinary ones. Each looks beside itself first, so the CUDA build
is a copy of both, next to a link to the libraries of PyPI's torch.
"""

import argparse
import filecmp
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pypi_torch
from bridge import EXTENSIONS, ROOT, link_libtorch
from roundpen_bridge import LIBRARY, Torch


def build(binary: Path, home: Path) -> Path:
    """Gives the CUDA build of `binary`."""
    torch = pypi_torch.install(Torch.installed().series_name, home / "packages", dependencies=True)
    folder = home / "bin"
    folder.mkdir(exist_ok=True)
    link_libtorch(torch, folder)
    bridge = Path(os.environ["ROUNDPEN_BRIDGE"], LIBRARY)
    for file in [binary, *map(binary.with_name, EXTENSIONS), bridge]:
        copy = folder / file.name
        if not copy.exists() or not filecmp.cmp(file, copy):
            # A running binary cannot be written to, but it can be replaced.
            Path(shutil.copy2(file, folder / "partial")).replace(copy)
    return folder / binary.name


def check(binary: Path) -> None:
    """Shows that `binary` loads the CUDA libraries, and trains on two ranks with them loaded."""
    report = subprocess.run(
        [binary, "doctor"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    print(report)
    if not re.search(r"loaded .*/libtorch_cuda.so\nNCCL +found", report):
        sys.exit(f"{binary} did not load libtorch_cuda.so and find NCCL in it")

    example = ROOT / "examples" / "digits"
    subprocess.run([sys.executable, example / "prepare.py"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        out, loads = Path(folder, "out"), Path(folder, "loads")
        train: list[str | Path] = [binary, "train", example / "run.toml", "--out", out]
        traced = {"ROUNDPEN_CUDA": "1", "LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(loads)}
        subprocess.run([*train, "--set", "trainer.device=cpu"], check=True, env=os.environ | traced)
        logs = [log.read_text() for log in Path(folder).glob("loads.*")]
        loaders = sum(bool(re.search("calling init: .*/libtorch_cuda.so", log)) for log in logs)
        accuracy = json.loads((out / "summary.json").read_text())["metrics"]["val/acc"]
    print(f"{loaders} processes loaded libtorch_cuda.so; held-out accuracy {accuracy:.3f}")
    if loaders < 2 or accuracy < 0.95:
        sys.exit("expected both ranks to load it, and an accuracy of 0.95")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["build", "check"])
    parser.add_argument("binary", type=Path, help="the ordinary build")
    parser.add_argument("home", type=Path, help="a folder of its own; the result is in its bin")
    arguments = parser.parse_args()
    binary = build(arguments.binary, arguments.home.resolve())
    if arguments.task == "check":
        check(binary)


if __name__ == "__main__":
    main()

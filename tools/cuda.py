"""Makes the CUDA build, which needs neither a GPU nor nvcc, and checks it as far as a CPU can.

The binary is the ordinary one. It looks for libtorch in a folder `libtorch` beside itself first, so
the CUDA build is a copy of it next to a link to the libraries of PyPI's torch, and next to
libroundpen_cuda.so, which adds NCCL.
"""

import argparse
import filecmp
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BRIDGE = ROOT / "host" / "torch" / "bridge"
TORCH = "torch==2.13.0"


def install_torch(home: Path) -> Path:
    """Installs the wheel with NVIDIA's libraries and headers, and gives their folder."""
    packages, stamp = home / "packages", home / "installed"
    if stamp.exists() and stamp.read_text() == TORCH:
        return packages
    print(f"installing {TORCH} with CUDA, about 4 GB, in {home}", file=sys.stderr)
    for old in [packages, home / "bin"]:
        shutil.rmtree(old, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "venv", home / "pip"], check=True)
    pip: list[str | Path] = [home / "pip" / "bin" / "pip", "install", "--quiet", "--no-compile"]
    pip += ["--no-cache-dir", "--disable-pip-version-check", "--target", packages]
    # Without Triton and the Python dependencies, which nothing here loads.
    subprocess.run([*pip, "--no-deps", TORCH], check=True)
    (torch,) = importlib.metadata.distributions(name="torch", path=[str(packages)])
    nvidia = [need for need in torch.requires or [] if re.match("nvidia-|cuda-toolkit", need)]
    nvidia = [need.replace("cuda-toolkit[", "cuda-toolkit[cccl,crt,") for need in nvidia]
    subprocess.run([*pip, *nvidia], check=True)
    stamp.write_text(TORCH)
    return packages


def compile_library(packages: Path, library: Path) -> None:
    sources = [BRIDGE / "nccl.cpp", BRIDGE / "group.h", BRIDGE / "guarded.h"]
    if library.exists() and library.stat().st_mtime > max(s.stat().st_mtime for s in sources):
        return
    print(f"compiling {library}", file=sys.stderr)
    torch = packages / "torch"
    includes = [torch / "include", torch / "include/torch/csrc/api/include"]
    includes += [*packages.glob("nvidia/*/include"), *packages.glob("nvidia/*/include/cccl")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-w", "-shared", "-fPIC"]
    command += ["-DUSE_C10D_NCCL", "-DUSE_DISTRIBUTED", "-DNDEBUG"]
    command += [*(f"-I{folder}" for folder in includes), str(sources[0]), "-o", str(library)]
    # No run path: whoever loads this has loaded these libraries already, from its own libtorch.
    command += [f"-L{torch / 'lib'}", "-ltorch_cuda", "-lc10_cuda", "-ltorch_cpu", "-lc10"]
    subprocess.run([*command, "-Wl,--no-undefined", "-Wl,--allow-shlib-undefined"], check=True)


def build(binary: Path, home: Path) -> Path:
    """Gives the CUDA build of `binary`."""
    packages, folder = install_torch(home), home / "bin"
    folder.mkdir(exist_ok=True)
    compile_library(packages, folder / "libroundpen_cuda.so")
    if not (folder / "libtorch").is_symlink():
        (folder / "libtorch").symlink_to(Path("..", packages.name, "torch", "lib"))
    copy = folder / binary.name
    if not copy.exists() or not filecmp.cmp(binary, copy):
        # A running binary cannot be written to, but it can be replaced.
        Path(shutil.copy2(binary, folder / "draft")).replace(copy)
    return copy


def check(binary: Path) -> None:
    """Shows that `binary` loads the CUDA libraries, and trains on two ranks with them loaded."""
    report = subprocess.run(
        [binary, "doctor"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    print(report)
    for library in ["libtorch_cuda.so", "libroundpen_cuda.so"]:
        if not re.search(rf"loaded .*/{library}", report):
            sys.exit(f"{binary} did not load {library}")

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

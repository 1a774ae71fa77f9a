"""Builds the one file that tests Roundpen on any machine with a GPU, and prints its path."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from isolation import SYSTEM_PATH, hiding

ROOT = Path(__file__).resolve().parent.parent
NAME = "roundpen-gpu"
LARGEST_SIZE = 50 << 20
# Seconds for each part. The runner's default suits a GPU machine, and not a few busy cores.
REHEARSAL_DEADLINE = 1800
PACKAGES = ["pytest", "pytest-timeout", "psutil", "safetensors"]
# Files that have the same path in the bundle as in the checkout.
SOURCES = ["tests/harness.py", "tests/gpu/*.py", "bench/gpu/*.py", "bench/loop/works.py"]
SOURCES += ["tests/portable_script.py", "pyproject.toml", "LICENSE*"]


def add_sources(folder: Path) -> None:
    files = {path.relative_to(ROOT): path for pattern in SOURCES for path in ROOT.glob(pattern)}
    for path in ROOT.glob("tools/gpu_report/*.py"):
        files[Path(path.name) if path.name == "run.py" else Path("gpu_report", path.name)] = path
    files[Path("README.md")] = ROOT / "docs" / "gpu-report.md"
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def add_dependencies(packages: Path) -> None:
    """Installs the toolchain's versions. Each package's metadata folder has its licence."""
    pixi = tomllib.loads((ROOT / "pixi.toml").read_text())
    pins = pixi["dependencies"] | pixi["feature"]["test"]["pypi-dependencies"]
    install = ["uv", "pip", "install", "--quiet", "--python", sys.executable, "--link-mode=copy"]
    # The oldest Python needs the most packages.
    install += ["--python-version=3.10", "--python-platform=x86_64-manylinux_2_28"]
    install += ["--only-binary=:all:", "--target", str(packages)]
    needs = [f"{name}=={pins[name].removeprefix('==')}" for name in PACKAGES]
    subprocess.run([*install, *needs], check=True)
    # These scripts name this machine's Python.
    shutil.rmtree(packages / "bin")
    # PyTorch brings typing_extensions, in a version that suits it.
    (packages / "typing_extensions.py").unlink()
    shutil.rmtree(next(packages.glob("typing_extensions-*")))
    if bound := list(packages.rglob("*.cpython-*.so")):
        sys.exit(f"{bound[0].name} works with one version of Python only; choose another package")


def add_wheel(wheel: Path, packages: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for entry in archive.infolist():
            file = Path(archive.extract(entry, packages))
            # zipfile does not restore permissions.
            if entry.external_attr >> 16 & 0o100:
                file.chmod(0o755)


def describe_build(wheel: Path) -> dict[str, str]:
    describe = ["git", "describe", "--always", "--abbrev=12", "--exclude=*", "--dirty"]
    return {
        "Commit": subprocess.check_output(describe, cwd=ROOT, text=True).strip(),
        "Wheel": wheel.name,
        "Wheel's SHA-256": hashlib.sha256(wheel.read_bytes()).hexdigest(),
    }


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def build(wheel: Path) -> Path:
    bundle = ROOT / "dist" / f"{NAME}.tar.gz"
    bundle.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, NAME)
        add_sources(folder)
        add_dependencies(folder / "packages")
        add_wheel(wheel, folder / "packages")
        (folder / "build.json").write_text(json.dumps(describe_build(wheel)))
        with tarfile.open(bundle, "w:gz", compresslevel=6) as archive:
            archive.add(folder, NAME, filter=without_owner)
    if (size := bundle.stat().st_size) >= LARGEST_SIZE:
        bundle.unlink()
        sys.exit(
            f"the bundle takes {size / 2**20:.1f} MiB, and must stay under {LARGEST_SIZE >> 20}"
        )
    return bundle


def rehearse(bundle: Path, python: Path, hidden: list[Path]) -> None:
    """Runs the bundle as a user would, but on the CPU and where the `hidden` folders look empty."""
    with tempfile.TemporaryDirectory() as scratch:
        # The path has no compiler, nor anything else but Python.
        isolated = [*hiding(hidden), "env", f"PATH={python.parent}", str(python)]
        env = {"PATH": SYSTEM_PATH, "HOME": scratch}
        unpack = [*isolated, "-m", "tarfile", "--extract", shutil.copy(bundle, scratch)]
        subprocess.run(unpack, cwd=scratch, env=env, check=True, timeout=120)
        run = [
            *isolated,
            f"{NAME}/run.py",
            "--device=cpu",
            "--out=out",
            f"--deadline={REHEARSAL_DEADLINE}",
        ]
        status = subprocess.run(
            run, cwd=scratch, env=env, stdout=sys.stderr, check=False
        ).returncode
        if not Path(scratch, "out/report.json").exists():
            sys.exit(f"the rehearsal ended with status {status}, and wrote no report")
        kept = shutil.copytree(
            Path(scratch, "out"), bundle.parent / "rehearsal", dirs_exist_ok=True
        )
    faults = faults_of(json.loads((kept / "report.json").read_text()))
    page = (kept / "report.md").read_text()
    faults += [f"the report shows the path {p}" for p in [scratch, python.parent] if str(p) in page]
    if status or faults:
        sys.exit("\n".join([f"the rehearsal failed; see {kept / 'report.md'}", *faults]))


def faults_of(report: dict[str, Any]) -> list[str]:
    """What is missing or failed in a report. Unlike in the runner, a failed peer counts too."""
    faults = []
    if "CUDA" not in report["machine"] or "all-reduce" not in report["doctor"]:
        faults.append("the machine is not described")
    for name, part in report["parts"].items():
        results = part.get("results") or {}
        if "trainers" in results:
            outcomes = {key: one["status"] for key, one in results["trainers"].items()}
        else:
            outcomes = {key: one["outcome"] for key, one in results.items()}
        if part["status"] != "passed" or not {"passed", "measured"} & set(outcomes.values()):
            faults.append(f"{name}: {part['status']}, with {len(outcomes)} results")
        expected = ("passed", "skipped", "measured", "not installed")
        faults += [f"{name}: {key}: {one}" for key, one in outcomes.items() if one not in expected]
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument(
        "--rehearse", type=Path, metavar="PYTHON", help="then run it on the CPU with this Python"
    )
    parser.add_argument(
        "--hide",
        type=Path,
        nargs="+",
        default=[],
        metavar="FOLDER",
        help="what the rehearsal must do without, besides the checkout",
    )
    arguments = parser.parse_args()
    bundle = build(arguments.wheel)
    if arguments.rehearse:
        # Resolving the link would leave the virtual environment.
        python = Path(os.path.abspath(arguments.rehearse))
        hidden = list(dict.fromkeys(folder.resolve() for folder in [*arguments.hide, ROOT]))
        for folder in hidden:
            if python.is_relative_to(folder) or python.resolve().is_relative_to(folder):
                parser.error(f"{python} needs {folder}, which is hidden; choose another Python")
        rehearse(bundle, python, hidden)
    print(bundle)


if __name__ == "__main__":
    main()

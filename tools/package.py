"""Builds the wheel from the optimized binary, and checks both ways to install Roundpen."""

import argparse
import base64
import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / "host" / "python"
TAG = "py3-none-manylinux_2_28_x86_64"


def stripped(program: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        strip = os.environ["CC"].removesuffix("gcc") + "strip"
        subprocess.run([strip, "--strip-unneeded", program, "-o", Path(folder, "out")], check=True)
        return Path(folder, "out").read_bytes()


def build(binary: Path, folder: Path) -> Path:
    """`binary` is that of the CUDA build, whose folder has the library that adds NCCL."""
    project = tomllib.loads((PYTHON / "pyproject.toml").read_text())["project"]
    toolchain, info = Path(os.environ["LIBTORCH"]), f"roundpen-{project['version']}.dist-info"
    sources = [*PYTHON.glob("*.py"), *PYTHON.glob("roundpen/*.py"), PYTHON / "roundpen/py.typed"]
    files = {str(path.relative_to(PYTHON)): path.read_bytes() for path in sorted(sources)}
    files["roundpen/bin/roundpen"] = stripped(binary)
    files["roundpen/bin/libroundpen_cuda.so"] = stripped(binary.with_name("libroundpen_cuda.so"))
    # The toolchain's C++ is newer than that of many systems.
    files["roundpen/bin/runtime/libstdc++.so.6"] = stripped(toolchain / "lib" / "libstdc++.so.6")
    for licence in [*ROOT.glob("LICENSE*"), *(toolchain / "share/licenses/libstdc++").iterdir()]:
        files[f"{info}/licenses/{licence.name}"] = licence.read_bytes()

    metadata = ["Metadata-Version: 2.4", "Name: roundpen", f"Version: {project['version']}"]
    metadata += [f"Summary: {project['description']}", f"License-Expression: {project['license']}"]
    metadata += [f"Requires-Python: {project['requires-python']}"]
    metadata += [f"Requires-Dist: {need}" for need in project["dependencies"]]
    metadata += ["Description-Content-Type: text/markdown", "", (ROOT / "README.md").read_text()]
    files[f"{info}/METADATA"] = "\n".join(metadata).encode()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {TAG}\n".encode()
    files[f"{info}/entry_points.txt"] = b"[console_scripts]\nroundpen = roundpen_command:main\n"
    record = [
        f"{name},sha256={digest(content)},{len(content)}\n" for name, content in files.items()
    ]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    folder.mkdir(exist_ok=True)
    wheel = folder / f"roundpen-{project['version']}-{TAG}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | (0o755 if "/bin/" in name else 0o644)) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel


def digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def try_out(command: list[str], folder: Path, env: dict[str, str]) -> str:
    """Does what a new user would, and gives the run file that `init` wrote."""
    folder.mkdir()
    for arguments in [
        ["init"],
        ["train", "run.toml", "--ranks", "2", "--out", "out"],
        ["plugin", "check", "csv"],
    ]:
        subprocess.run([*command, *arguments], cwd=folder, env=env, check=True, timeout=900)
    accuracy = json.loads((folder / "out" / "summary.json").read_text())["metrics"]["val/acc"]
    if accuracy < 0.9:
        sys.exit(f"the first run reached an accuracy of only {accuracy}")
    return (folder / "run.toml").read_text()


def check_wheel(wheel: Path, scratch: Path, hidden: list[Path]) -> None:
    """Installs it in a new environment, and uses it where the `hidden` folders look empty."""
    python = shutil.which("python3", path=os.environ["ROUNDPEN_USER_PATH"])
    assert python, "there is no python3 outside the toolchain"
    env = {
        name: value for name, value in os.environ.items() if name not in ["PYTHONPATH", "LIBTORCH"]
    }
    subprocess.run([python, "-m", "venv", scratch / "venv"], env=env, check=True)
    subprocess.run(
        [scratch / "venv/bin/pip", "install", "--quiet", "--no-compile", wheel], env=env, check=True
    )
    hide = (
        'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
    )
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        hide,
        "sh",
        *map(str, hidden),
        "--",
    ]
    env = {"PATH": "/usr/bin:/bin", "HOME": str(scratch)}
    run_file = try_out([*command, str(scratch / "venv/bin/roundpen")], scratch / "from-wheel", env)
    if "file" not in tomllib.loads(run_file)["model"]:
        sys.exit("`roundpen init` did not export its model")


def check_cargo_install(scratch: Path) -> None:
    """Installs the last commit from a git URL, sharing the dependencies that are built already."""
    target = Path(os.environ["CARGO_TARGET_DIR"])
    install = [
        "cargo",
        "install",
        "--locked",
        "--git",
        ROOT.as_uri(),
        "roundpen",
        "--root",
        str(scratch),
    ]
    subprocess.run([*install, "--target-dir", str(target)], check=True)
    # That build has replaced the checkout's binary, which ./x must now make again.
    (target / "checkout").unlink(missing_ok=True)
    try_out(
        [str(scratch / "bin" / "roundpen")],
        scratch / "from-git",
        {"PATH": "/usr/bin:/bin", "HOME": str(scratch)},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["package", "check-install"])
    parser.add_argument("binary", type=Path)
    parser.add_argument("home", type=Path, help="the folder of the toolchain and the build")
    parser.add_argument("--only", choices=["wheel", "git"], help="check one way alone")
    arguments = parser.parse_args()
    wheel = build(arguments.binary, ROOT / "dist")
    print(wheel)
    if arguments.task == "check-install":
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.only != "git":
                check_wheel(wheel, Path(scratch), [ROOT, arguments.home])
            if arguments.only != "wheel":
                check_cargo_install(Path(scratch))
        print("the installed roundpen made a project, trained it on 2 ranks and checked a plugin")


if __name__ == "__main__":
    main()

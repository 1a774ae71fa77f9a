"""Installs Roundpen in both ways that docs/install.md gives, and uses each as a newcomer would."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from bridge import ROOT
from isolation import SYSTEM_PATH, hiding, user_environment
from pypi_torch import HOME, make_environment

TORCH_OF_TCH = "torch==2.13.0"


def install_from_git(venv: Path, folder: Path) -> None:
    """Builds the last commit, and all of tch, with the system's compiler and the torch in `venv`."""
    rust = folder / "rust"
    rust.mkdir(parents=True)
    for tool in ["cargo", "rustc"]:
        (rust / tool).symlink_to(Path(os.environ["LIBTORCH"], "bin", tool))
    env = user_environment() | {"PATH": f"{venv / 'bin'}:{rust}:{SYSTEM_PATH}"}
    install = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "roundpen"]
    install += ["--root", str(folder), "--target-dir", str(folder / "target")]
    refusal = subprocess.run(install, env=env, capture_output=True, text=True, check=False)
    if refusal.returncode == 0 or "LIBTORCH_USE_PYTORCH" not in refusal.stderr:
        sys.exit(f"without libtorch, cargo install did not say how to get it:\n{refusal.stderr}")
    subprocess.run(install, env=env | {"LIBTORCH_USE_PYTORCH": "1"}, check=True)
    shutil.rmtree(folder / "target")


def try_out(program: Path, folder: Path, hidden: list[Path]) -> str:
    """Uses `program` where the `hidden` folders look empty, and gives the run file of its `init`."""
    folder.mkdir()
    # Loading a plugin from a file starts the compiler process, which the installation must find.
    shutil.copy(ROOT / "tests/fixtures/0.1.0/scheduler.wasm", folder)
    env = {"PATH": SYSTEM_PATH, "HOME": str(folder.parent)}
    for arguments in [
        ["init"],
        ["train", "run.toml", "--ranks", "2", "--out", "out"],
        ["plugin", "check", "csv"],
        ["plugin", "inspect", "scheduler.wasm"],
    ]:
        command = [*hiding(hidden), str(program), *arguments]
        subprocess.run(command, cwd=folder, env=env, check=True, timeout=900)
    accuracy = json.loads((folder / "out" / "summary.json").read_text())["metrics"]["val/acc"]
    if accuracy < 0.9:
        sys.exit(f"the first run reached an accuracy of only {accuracy}")
    print(f"{folder.name}: made a project, trained it on 2 ranks and checked a plugin", flush=True)
    return (folder / "run.toml").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--only", choices=["wheel", "git"], help="check one way alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, hidden = Path(name), [ROOT, HOME]
        if arguments.only != "git":
            make_environment(scratch / "venv", [f"{arguments.wheel}[torch]"])
            run_file = try_out(scratch / "venv/bin/roundpen", scratch / "from-wheel", hidden)
            if "file" not in tomllib.loads(run_file)["model"]:
                sys.exit("`roundpen init` did not export its model")
        if arguments.only != "wheel":
            make_environment(scratch / "torch", [TORCH_OF_TCH, "setuptools"])
            install_from_git(scratch / "torch", scratch / "cargo")
            try_out(scratch / "cargo/bin/roundpen", scratch / "from-git", hidden)


if __name__ == "__main__":
    main()

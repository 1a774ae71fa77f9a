"""Unpacks Debian packages that tests need and this system lacks. Needs no root."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
HOME = Path(os.environ.get("ROUNDPEN_HOME") or CACHE / "roundpen")


def unpacked(package, *more):
    """A folder with the files of these packages, and of those that they need."""
    root, done = HOME / package / "root", HOME / package / "unpacked"
    root.mkdir(parents=True, exist_ok=True)
    with open(HOME / package / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            unpack([package, *more], root)
            done.touch()
    return root


def unpack(packages, root):
    assert shutil.which("apt-get"), f"no {packages[0]} on PATH, and no apt-get to fetch it with"
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists/partial", "archives/partial"):
            Path(scratch, folder).mkdir(parents=True)
        options = [f"Dir::State::lists={scratch}/lists", f"Dir::Cache={scratch}"]
        apt = ["apt-get", "-qq", "-oDebug::NoLocking=1", *(f"-o{option}" for option in options)]
        download = ["install", "--download-only", "--no-install-recommends", "--reinstall"]
        subprocess.run([*apt, "update"], check=True, timeout=200)
        subprocess.run([*apt, *download, *packages], check=True, timeout=400)
        for package in Path(scratch, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)

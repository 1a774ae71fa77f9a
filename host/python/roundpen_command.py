"""The `roundpen` command of the wheel: finds torch's libraries, and becomes the native binary.

It stands outside the `roundpen` package, since importing that takes seconds.
"""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

TORCH = "2.13"


def main() -> None:
    binary = Path(__file__).with_name("roundpen") / "bin" / "roundpen"
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        version = "none"
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None or not version.startswith(f"{TORCH}."):
        problem = (
            f"roundpen is built for libtorch {TORCH}, but this environment's torch is {version}"
        )
        print(f'error: {problem}; run: pip install "torch=={TORCH}.*"', file=sys.stderr)
        sys.exit(2)
    # First, so that no other libtorch on the path is taken.
    folders = [str(Path(torch.origin).with_name("lib")), os.environ.get("LD_LIBRARY_PATH", "")]
    env = {"LD_LIBRARY_PATH": ":".join(filter(None, folders)), "ROUNDPEN_PYTHON": sys.executable}
    os.execve(binary, ["roundpen", *sys.argv[1:]], {**os.environ, **env})

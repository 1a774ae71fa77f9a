"""Builds the wheel from the optimized binary, and prints its path."""

import argparse
import base64
import hashlib
import os
import stat
import subprocess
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    print(build(parser.parse_args().binary, ROOT / "dist"))


if __name__ == "__main__":
    main()

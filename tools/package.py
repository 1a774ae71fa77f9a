"""Builds the wheel from the extension modules beside the optimized binary, and prints its path."""

import argparse
import base64
import hashlib
import os
import re
import stat
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable
from pathlib import Path

import bridge
import pypi_torch
from bridge import EXTENSIONS, ROOT

PYTHON = ROOT / "host" / "python"
TAG = "cp310-abi3-manylinux_2_28_x86_64"
# What the C++ runtime of that platform has.
NEWEST_RUNTIME = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}


def stripped(program: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        strip = os.environ["CC"].removesuffix("gcc") + "strip"
        subprocess.run([strip, "--strip-unneeded", program, "-o", Path(folder, "out")], check=True)
        return Path(folder, "out").read_bytes()


def undefined_symbols(file: Path) -> list[str]:
    nm = [os.environ["CC"].removesuffix("gcc") + "nm", "--dynamic", "--undefined-only", str(file)]
    return subprocess.run(nm, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def check_runtime(library: Path) -> None:
    """In Python the bridge gets the system's libstdc++, which may be much older than the toolchain's."""
    for symbol in undefined_symbols(library):
        found = re.search(r"@(GLIBCXX|CXXABI)_([\d.]+)", symbol)
        if found and tuple(map(int, found[2].split("."))) > NEWEST_RUNTIME[found[1]]:
            sys.exit(f"{library} needs {symbol}; provide it in {bridge.BRIDGE / 'old_runtime.h'}")


def check_functions(binary: Path) -> None:
    """Refuses calls of test-only functions. They link, since the checkout's bridge has them."""
    called = undefined_symbols(binary)
    for_tests = bridge.listed(bridge.WITH_TEST_FUNCTIONS) - bridge.listed(bridge.FUNCTIONS)
    if missing := ", ".join(sorted(for_tests.intersection(called))):
        sys.exit(f"{binary} calls {missing}; move that to {bridge.FUNCTIONS[0]}")


def bridges(versions: Iterable[str]) -> dict[str, bytes]:
    """The wheel's bridge for each torch version, and the sources to compile one for any other."""
    files = {}
    for series in versions:
        home = pypi_torch.HOME / "torch" / series
        library = bridge.build(
            pypi_torch.install(series, home / "packages", dependencies=False), home
        )
        check_runtime(library)
        files[f"roundpen/bin/torch-{series}/{library.name}"] = stripped(library)
    with tempfile.TemporaryDirectory() as scratch:
        sources = bridge.gather_sources(Path(scratch, "bridge-sources"))
        for file in sorted(path for path in sources.rglob("*") if path.is_file()):
            files[f"roundpen/bin/{file.relative_to(scratch)}"] = file.read_bytes()
    return files


def build(binary: Path, versions: Iterable[str], folder: Path) -> Path:
    project = tomllib.loads((PYTHON / "pyproject.toml").read_text())["project"]
    info = f"roundpen-{project['version']}.dist-info"
    sources = [*PYTHON.glob("*.py"), *PYTHON.glob("roundpen/**/*.py"), PYTHON / "roundpen/py.typed"]
    files = {str(path.relative_to(PYTHON)): path.read_bytes() for path in sorted(sources)}
    # The command runs from these modules too, since the binary would be a second copy of the host.
    for extension in map(binary.with_name, EXTENSIONS):
        check_functions(extension)
        files[f"roundpen/bin/{extension.name}"] = stripped(extension)
    files |= bridges(versions)
    for licence in ROOT.glob("LICENSE*"):
        files[f"{info}/licenses/{licence.name}"] = licence.read_bytes()

    metadata = ["Metadata-Version: 2.4", "Name: roundpen", f"Version: {project['version']}"]
    metadata += [f"Summary: {project['description']}", f"License-Expression: {project['license']}"]
    metadata += [f"Requires-Python: {project['requires-python']}"]
    metadata += [f"Requires-Dist: {need}" for need in project["dependencies"]]
    for extra, needs in project["optional-dependencies"].items():
        metadata += [f"Provides-Extra: {extra}"]
        metadata += [f'Requires-Dist: {need}; extra == "{extra}"' for need in needs]
    metadata += ["Description-Content-Type: text/markdown", "", (ROOT / "README.md").read_text()]
    files[f"{info}/METADATA"] = "\n".join(metadata).encode()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {TAG}\n".encode()
    files[f"{info}/entry_points.txt"] = b"[console_scripts]\nroundpen = roundpen_command:main\n"
    record = [
        f"{name},sha256={digest(content)},{len(content)}\n" for name, content in files.items()
    ]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    folder.mkdir(parents=True, exist_ok=True)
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
    parser.add_argument(
        "--torch", nargs="+", default=pypi_torch.SUPPORTED, help="the versions to have a bridge for"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the wheel's folder")
    arguments = parser.parse_args()
    print(build(arguments.binary, arguments.torch, arguments.out))


if __name__ == "__main__":
    main()

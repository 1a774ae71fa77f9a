"""Gathers the bridge's sources, and compiles them for the toolchain's torch."""

import argparse
import fcntl
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from roundpen._extension import TRACKING, TRAINING
from roundpen_bridge import LIBRARY, BridgeError, Torch, compile_bridge, fingerprint

ROOT = Path(__file__).resolve().parent.parent
BRIDGE = ROOT / "host" / "torch" / "bridge"
EXTENSIONS = (TRAINING, TRACKING)
"""The host as Python modules, which Cargo puts beside the binary."""
FUNCTIONS = (BRIDGE / "tch-functions.txt",)
WITH_TEST_FUNCTIONS = (*FUNCTIONS, BRIDGE / "tch-test-functions.txt")
# In torch-sys a definition starts in the first column, and ends there or on its first line.
DEFINITION = re.compile(
    r"^(?:template <.*>\n)?\w[^(\n]*?(\w+)\([^{;]*\{(?:[^\n]*\}$|\n(?s:.*?)^\}$)", re.MULTILINE
)


def torch_sys_folder() -> Path:
    metadata = ["cargo", "metadata", "--locked", "--format-version=1"]
    metadata += ["--filter-platform=x86_64-unknown-linux-gnu"]
    found = subprocess.run(metadata, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    (crate,) = (crate for crate in json.loads(found)["packages"] if crate["name"] == "torch-sys")
    return Path(crate["manifest_path"]).parent


def listed(lists: Iterable[Path]) -> set[str]:
    return {name for file in lists for name in re.sub("#.*", "", file.read_text()).split()}


def tch_source(lists: Iterable[Path]) -> str:
    """The listed functions of torch-sys. All of its thousands compile for one torch version only."""
    wanted = listed(lists)
    folder, definitions = torch_sys_folder() / "libtch", []
    exported = "".join(header.read_text() for header in folder.glob("torch_api*.h"))
    for file in ["torch_api.cpp", "torch_api_generated.cpp"]:
        for found in DEFINITION.finditer((folder / file).read_text()):
            if found[1] in wanted:
                wanted.remove(found[1])
                is_exported = re.search(rf"\b{found[1]}\(", exported)
                definitions.append(f'extern "C" {found[0]}' if is_exported else found[0])
    if wanted:
        sys.exit(f"torch-sys lacks {', '.join(sorted(wanted))}; mend the lists in {BRIDGE}")
    includes = "".join(f'#include "{name}"\n' for name in ["local.cpp", "graph.cpp", "tch.h"])
    notice = "// From the crate torch-sys, by Laurent Mazare, under MIT or Apache-2.0."
    return "\n\n".join([includes + notice, *definitions]) + "\n"


def gather_sources(folder: Path, lists: Iterable[Path] = FUNCTIONS) -> Path:
    """Fills `folder` with all that compiling a bridge needs."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(BRIDGE, folder, ignore=shutil.ignore_patterns("*.txt"))
    shutil.copy(ROOT / "host/torch/graph/src/bridge.cpp", folder / "graph.cpp")
    (folder / "tch.cpp").write_text(tch_source(lists))
    return folder


def build(torch: Torch, folder: Path, lists: Iterable[Path] = FUNCTIONS) -> Path:
    """Gives the bridge for `torch` in `folder`, and compiles it unless it is up to date."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sources, stamp = gather_sources(folder / "sources", lists), folder / "fingerprint"
        current = fingerprint(torch, sources)
        if not (stamp.exists() and stamp.read_text() == current):
            print(f"compiling the bridge for torch {torch.version}", file=sys.stderr)
            try:
                compile_bridge(torch, sources, folder)
            except BridgeError as error:
                sys.exit(f"error: {error}")
            stamp.write_text(current)
    return folder / LIBRARY


def link_libtorch(torch: Torch, folder: Path) -> None:
    """Has the bridge in `folder` find `torch` without LD_LIBRARY_PATH."""
    link = folder / "libtorch"
    if link.resolve() != torch.lib.resolve():
        link.unlink(missing_ok=True)
        link.symlink_to(torch.lib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the library goes")
    folder, torch = parser.parse_args().folder, Torch.installed()
    build(torch, folder, WITH_TEST_FUNCTIONS)
    link_libtorch(torch, folder)


if __name__ == "__main__":
    main()

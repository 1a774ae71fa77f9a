"""The bridge: the one C++ library between the Rust host and libtorch.

The host is the same for every torch version, but the bridge must be compiled for each.
"""

import hashlib
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

LIBRARY = "libroundpen_torch.so"
OLDEST_TORCH = (2, 11)
_UNITS = ("tch.cpp", "distributed.cpp")
_SYSTEM = ("-ldl", "-pthread")
# host/torch/build.rs has the same for a bridge that is linked into the binary.
_OPTIONS = ("-std=c++20", "-O1", "-w", "-DUSE_C10D_GLOO", "-DUSE_DISTRIBUTED", "-DNDEBUG")


class BridgeError(Exception):
    """There is no bridge for this torch, or none can be compiled; the message says what to do."""


@dataclass(frozen=True)
class Torch:
    """An installed torch, read without importing it."""

    version: str
    commit: str
    lib: Path

    @classmethod
    def installed(cls) -> "Torch":
        """The torch that `import torch` would load."""
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise BridgeError("roundpen needs PyTorch in this environment; run: pip install torch")
        return cls.at(Path(spec.origin).parent)

    @classmethod
    def at(cls, package: Path) -> "Torch":
        """The torch whose Python package is the folder `package`."""
        library, about = package / "lib" / "libtorch_cpu.so", package / "version.py"
        if not (library.exists() and about.exists()):
            raise BridgeError(f"{package} is no whole installation of PyTorch; install it again")
        # conda keeps the libraries and headers outside the package, which links to the libraries.
        if not (package / "include" / "ATen").exists():
            library = library.resolve()
        facts = runpy.run_path(str(about))
        return cls(facts["__version__"], facts.get("git_version", ""), library.parent)

    @property
    def series(self) -> tuple[int, ...]:
        """The major and the minor version."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def series_name(self) -> str:
        return ".".join(map(str, self.series))

    @property
    def is_release(self) -> bool:
        """Nightly and vendors' builds lie between releases, and their classes may differ."""
        return re.fullmatch(r"\d+\.\d+\.\d+(\.post\d+)?(\+.*)?", self.version) is not None


def fingerprint(torch: Torch, sources: Path) -> str:
    """A hash of all that the compiled bridge depends on."""
    digest = hashlib.sha256(f"{torch.version} {torch.commit} {_OPTIONS}".encode())
    for file in sorted(path for path in sources.rglob("*") if path.is_file()):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def compile_bridge(torch: Torch, sources: Path, folder: Path) -> Path:
    """Compiles `sources` against `torch`, moves the library into `folder`, and gives its path."""
    compiler, include = _find_compiler(), torch.lib.parent / "include"
    if not (include / "ATen").is_dir():
        raise BridgeError(f"torch {torch.version} has no C++ headers in {include}; reinstall it")
    includes = [f"-I{path}" for path in [sources, include, include / "torch/csrc/api/include"]]
    includes += ["-include", "old_runtime.h"]

    def run(*arguments: str | Path) -> None:
        done = subprocess.run([*compiler, *arguments], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            errors = [line for line in done.stderr.splitlines() if re.search("error|undef", line)]
            raise BridgeError(
                f"{compiler[0]} cannot compile the bridge for torch {torch.version}. It needs "
                "C++20, as GCC 12 has; with such a compiler, this torch needs a newer roundpen.\n"
                + "\n".join(errors[:10] or done.stderr.splitlines()[-10:])
            )

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        objects, library = [Path(scratch, f"{unit}.o") for unit in _UNITS], Path(scratch, LIBRARY)
        with ThreadPoolExecutor() as pool:
            jobs = [
                pool.submit(run, *_OPTIONS, *includes, "-fPIC", "-c", sources / unit, "-o", made)
                for unit, made in zip(_UNITS, objects, strict=True)
            ]
        for job in jobs:
            job.result()
        # Binding lazily lets a libtorch of another version load far enough to get its message.
        linking = (
            f"-Wl,-soname,{LIBRARY},-z,defs,-z,lazy,--enable-new-dtags,-rpath,$ORIGIN/libtorch"
        )
        run(
            "-shared",
            *objects,
            linking,
            f"-L{torch.lib}",
            "-ltorch_cpu",
            "-lc10",
            *_SYSTEM,
            "-o",
            library,
        )
        return library.replace(folder / LIBRARY)


def _find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {named[0]}, which was not found" if named else "none is on the path"
    raise BridgeError(
        f"compiling the bridge needs a C++ compiler, and {missing}. Install GCC 12 or later "
        "(apt install g++, dnf install gcc-c++ or conda install gxx), or name a compiler in CXX"
    )

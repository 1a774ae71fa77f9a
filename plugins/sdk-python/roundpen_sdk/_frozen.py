"""Embeds Python source in the component, which cannot read .py files once it is built.

Imports inside functions need it, such as the one in `strptime`, and so do the lines of a traceback.
"""

import ast
import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import sys
import zlib
from pathlib import Path
from types import ModuleType

from ._explain import is_plugin_source

# Of no use without a screen, a terminal or a test runner.
_LEFT_OUT = {
    *("__pycache__", "_pyrepl", "ctypes", "curses", "ensurepip", "idlelib", "pydoc_data"),
    *("site-packages", "test", "tests", "tkinter", "turtledemo", "venv"),
}

_sources: dict[str, bytes] = {}
"""Compressed, by the file's path."""
_files: dict[str, str] = {}
"""By the module's name."""


def freeze() -> None:
    """Keeps the standard library, each package in use, and the author's modules in use."""
    _run_deferred_imports()
    _keep_folder(Path(ast.__file__).parent, "")
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) or ""
        if name in _files or not file.endswith(".py") or not Path(file).is_file():
            continue
        if "." not in name and file.endswith("__init__.py") and name != __package__:
            _keep_folder(Path(file).parent, f"{name}.")
        _keep(name, Path(file))


def install_importer() -> None:
    """Makes imports and tracebacks read the embedded source."""
    sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = _Importer()
    vars(linecache)["updatecache"] = lambda file, *_: _source(file).splitlines(keepends=True)


def _keep(name: str, file: Path) -> None:
    _files[name] = str(file)
    _sources[str(file)] = zlib.compress(file.read_bytes())


def _keep_folder(folder: Path, prefix: str) -> None:
    for entry in folder.iterdir():
        if entry.suffix == ".py":
            _keep((prefix + entry.stem).removesuffix(".__init__"), entry)
        elif entry.name not in _LEFT_OUT and (entry / "__init__.py").is_file():
            _keep_folder(entry, f"{prefix}{entry.name}.")


def _run_deferred_imports() -> None:
    """Imports the packages that the plugin's functions import, so that `freeze` finds them."""
    seen: set[str] = set()
    while unseen := [module for module in _plugin_modules() if module.__name__ not in seen]:
        for module in unseen:
            seen.add(module.__name__)
            for name in _imported_by(module):
                if name.partition(".")[0] not in sys.stdlib_module_names:
                    # If it is ever needed, it fails again there.
                    with contextlib.suppress(Exception):
                        importlib.import_module(name)


def _plugin_modules() -> list[ModuleType]:
    files = [(getattr(module, "__file__", None) or "", module) for module in sys.modules.values()]
    return [module for file, module in files if file.endswith(".py") and is_plugin_source(file)]


def _imported_by(module: ModuleType) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(Path(module.__file__ or "").read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names


def _source(file: str) -> str:
    return importlib.util.decode_source(zlib.decompress(_sources[file])) if file in _sources else ""


class _Importer(importlib.abc.SourceLoader):
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in _files else None

    def get_filename(self, name: str) -> str:
        return _files[name]

    def get_data(self, path: str) -> bytes:
        if path not in _sources:
            raise FileNotFoundError(f"{path} is not in the component; read it at import instead")
        return zlib.decompress(_sources[path])

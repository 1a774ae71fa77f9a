"""Sets up the interpreter in a component: before and after its build, and at its first call."""

import os
import sys
from functools import cache
from types import FrameType

from . import _frozen, _host, _http_client, _stdlib_io
from ._errors import HostError
from ._explain import is_plugin_source
from ._plugin import Plugin, exported


class _Environment(type(os.environ)):  # type: ignore[misc]
    """`os.environ`, which has the granted variables from the first call on."""

    is_building = True

    def __getitem__(self, name: str) -> str:
        if self.is_building and is_plugin_source(_caller().f_code.co_filename):
            raise RuntimeError(
                f"{name} is read on import, which happens once, as the plugin is built; read it in "
                "`configure` or later"
            )
        try:
            return super().__getitem__(name)
        except KeyError:
            # The host warns of a variable that is set and not granted. Libraries try many names.
            if not self.is_building and name in exported[0].needs.get("env", ()):  # type: ignore[operator]
                try:
                    _host.call(_host.system.variable, name)
                except HostError:
                    pass
            raise


def _caller() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals["__name__"] in ("os", "collections.abc"):
        frame = frame.f_back
    return frame


class _NoTls:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "_ssl":
            raise ModuleNotFoundError(
                "a plugin has no ssl module, since the host does TLS; give an https:// address to "
                "roundpen_sdk.http, urllib or requests",
                name=name,
            )


def _patch_stdlib() -> None:
    for owner, name, value in _stdlib_io.replacements():
        setattr(owner, name, value)


def begin_build() -> None:
    """Runs before plugin.py is imported, so that its libraries see the patched standard library."""
    sys.meta_path.append(_NoTls())
    os.environ.__class__ = _Environment
    _http_client.define_https()
    _patch_stdlib()


def finish_build(kind: type[Plugin]) -> None:
    """Ends the build unless plugin.py exports one plugin of this kind."""
    if len(exported) != 1 or not issubclass(exported[0], kind):
        raise TypeError(f"plugin.py must mark one subclass of {kind.__name__} with @export")
    _frozen.freeze()
    _patch_stdlib()
    _Environment.is_building = False


@cache
def prepare_runtime() -> None:
    """Runs once, at the start of the first call from the host."""
    _frozen.install_importer()

"""What all three kinds of plugin share."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, dataclass_transform


@dataclasses.dataclass(frozen=True)
class Run:
    """The identity of a run. All but `rank` is the same on every rank."""

    id: str
    name: str
    folder: str
    seed: int
    rank: int
    ranks: int
    plugin_name: str


def setting(doc: str, *, default: Any = dataclasses.MISSING) -> Any:
    """A setting with a line for `roundpen plugin inspect`. Without a default it is required."""
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata={"doc": doc})
    return dataclasses.field(default=default, metadata={"doc": doc})


@dataclass_transform(kw_only_default=True, field_specifiers=(setting,))
class Plugin:
    """A plugin. Each subclass is a dataclass, whose fields are the run file's `config`.

    The first line of its docstring is its summary. Any exception is an error of that call.
    """

    needs: ClassVar[Mapping[str, Sequence[str] | bool]] = {}
    """The grants to ask people for: `{"http": ["the origin of url"], "env": ["TOKEN"]}`."""

    example: ClassVar[Mapping[str, object] | None] = None
    """A config that works, for `roundpen plugin check`, which stands in for https://example.org."""

    example_answer: ClassVar[object] = None
    """What that mock server answers to every request; by default `{}`."""

    example_routes: ClassVar[Sequence[Mapping[str, object]] | None] = None
    """Its routes, for an API of several endpoints: `[{"path": "/runs", "answer": {"id": "1"}}]`."""

    example_env: ClassVar[Mapping[str, str] | None] = None
    """The values of variables during the check. Credentials get a made-up one without this."""

    service_traits: ClassVar[Mapping[str, bool]] = {}
    """What a tracker's service does: `{"rewind": False, "deduplicate": True, "non_finite": False}`
    tells the check that it cannot take steps back, drops a second copy, and cannot hold NaN."""

    state: Any = None
    """What survives a resume or a restart: anything that pickle takes. It is no setting."""

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            if callable(getattr(super(cls, cls), name, None)):
                raise TypeError(f"the setting {name} would hide the method {name}; rename it")
        for name, member in vars(cls).items():
            if inspect.iscoroutinefunction(member) and hasattr(super(cls, cls), name):
                raise TypeError(f"{name} must not be async: nothing would await it")
        dataclasses.dataclass(kw_only=True, eq=False)(cls)

    def configure(self) -> None:
        """Checks the settings, and sets the first `self.state`. Files and HTTP do not work yet."""


exported: list[type[Plugin]] = []


def export[P: Plugin](plugin: type[P]) -> type[P]:
    """Makes a class this component's plugin."""
    exported.append(plugin)
    return plugin

"""What a test sets up for a plugin, and what it sees afterwards."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .._plugin import Run


@dataclass
class Sent:
    """A request that the plugin sent. The names of its headers are in lower case."""

    method: str
    url: str
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""

    def json(self) -> Any:
        """The body as JSON."""
        return json.loads(self.body)


@dataclass
class Answer:
    """A server's answer. A body that is neither text nor bytes is sent as JSON."""

    status: int = 200
    body: object = b"{}"
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(init=False)
class Record:
    """A record with the journal's keys, as in `Record("text", 3, name="note", text="…")`.

    Scalars and settings are in `values`. The content of an image or artifact is in `file`.
    """

    kind: str
    step: int
    details: dict[str, Any]

    def __init__(self, kind: str, step: int, **details: Any) -> None:
        self.kind, self.step, self.details = kind, step, details


def origin_of(url: str) -> str:
    """The scheme, the host, and the port unless it is the scheme's own."""
    parts = urlsplit(url)
    own_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower().removesuffix(own_port)}"


class FakeHost:
    """The world of one plugin. On a `rank` other than 0, a hook's tracker handle does nothing."""

    def __init__(self, rank: int = 0) -> None:
        self.run = Run("0123456789abcdef" * 2, "test", "runs/test", 0, rank, rank + 1, "plugin")
        self.folder = Path(tempfile.mkdtemp(prefix="roundpen-fake-"))
        """The plugin's folder, which is removed with this host."""
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.clock = 1.8e9
        """What `system.now` gives. It moves only with `system.sleep`."""
        self.logged: list[tuple[str, str]] = []
        """The lines logged so far, each after its level, such as `warn`."""
        self.sent: list[Sent] = []
        """The requests sent so far."""
        self.tracked: list[Record] = []
        """What a hook has logged to its one tracker, `csv`. An image's file has the raw pixels."""
        self.variables: dict[str, str] = {}
        self.servers: dict[str, Callable[[Sent], Answer | None]] = {}
        self.granted: set[str] = set()
        self.interfaces: dict[str, Any] = {}

    def grant_env(self, name: str, value: str) -> None:
        """Grants an environment variable, and sets it."""
        self.variables[name] = value

    def grant_tensors(self) -> None:
        """Grants `tensors = true`."""
        self.granted.add("tensors")

    def grant_checkpoints(self) -> None:
        """Grants `checkpoints = true`."""
        self.granted.add("checkpoints")

    def serve(self, origin: str, server: Callable[[Sent], Answer | None] | None = None) -> None:
        """Grants an origin. `server` answers its requests, or gives None if it cannot be reached.

        Without one, every answer is `Answer()`.
        """
        self.servers[origin_of(origin)] = server or (lambda _: Answer())

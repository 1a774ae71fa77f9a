"""What the recorders of all services share."""

import json
from dataclasses import dataclass, field

from journals import comparable

from services.recorder import Recorder

KEY = "0123456789abcdefghij0123456789abcdefghij"


@dataclass
class RemoteRun:
    """A run as its service would show it. Texts and images are lists of (name, step, content)."""

    project: str = ""
    name: str = ""
    tags: set = field(default_factory=set)
    config: dict = field(default_factory=dict)
    scalars: dict = field(default_factory=dict)
    texts: list = field(default_factory=list)
    images: list = field(default_factory=list)
    files: dict = field(default_factory=dict)
    status: str = "running"

    def add_point(self, name, step, value):
        self.scalars.setdefault(name, []).append((step, comparable(value)))


class Service(Recorder):
    """A service's API, with its file store on a second origin.

    A subclass has the `tracker` that is to be tested, the variables that point both it and the
    vendor's client here, and `respond`, which keeps the runs.
    """

    tracker = ""

    def __init__(self):
        super().__init__(self.respond)
        self.store = Recorder(self.keep_file)
        self.stored = {}

    def __exit__(self, *_):
        super().__exit__()
        self.store.__exit__()

    def keep_file(self, request):
        self.stored[request.path] = request.body
        return {}

    def signed(self, path):
        return f"{self.store.url}{path}?signature=1"

    def route(self, request):
        """What a request calls, without the run's own ids."""
        return request.method, request.path

    def credentials(self, request):
        return request.headers["authorization"], request.headers["cookie"]

    def grant(self):
        return {"http": [self.url], "env": list(self.variables()), "uploads": True}

    def flags(self, **grant):
        """Those of `roundpen replay`; its environment must have `variables()`."""
        grant = self.grant() | grant
        flags = [f"--grant={kind}={target}" for kind in ("http", "env") for target in grant[kind]]
        return flags + ["--grant=uploads"] * grant["uploads"]

    def entry(self):
        """That of a run file."""
        return {"use": self.tracker, "grant": self.grant(), "config": {"every_seconds": 0}}


def lines_of(request):
    return [json.loads(line) for line in request.body.splitlines()]

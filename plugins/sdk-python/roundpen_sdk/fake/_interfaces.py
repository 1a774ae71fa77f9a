"""The host's calls, in the shape of the generated bindings: a class for each one in the WIT."""

import json
import os
import random
import shutil
from collections.abc import Callable
from enum import Enum
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .._encoding import bytes_of
from .._host import Err
from ._host import FakeHost, Record, Sent, origin_of


class _Interface:
    def __init__(self, host: FakeHost) -> None:
        self._host = host
        self.is_started = False

    def _require_start(self, what: str) -> None:
        if not self.is_started:
            raise Err(f"{what} cannot be used before start")


class Log(_Interface):
    Level = Enum("Level", "ERROR WARN INFO DEBUG TRACE")
    Audience = Enum("Audience", "MAIN ALL ORDERED")

    def __init__(self, host: FakeHost) -> None:
        super().__init__(host)
        self._latest: dict[object, str] = {}

    def emit(self, level: Enum, audience: Enum, message: str) -> None:
        print(f"{level.name.lower()}: {message}")
        self._host.logged.append((level.name.lower(), message))

    def emit_once(self, level: Enum, audience: Enum, message: str) -> None:
        self.emit_on_change(level, audience, ("once", message), message)

    def emit_on_change(self, level: Enum, audience: Enum, key: object, message: str) -> None:
        if self._latest.get(key) != message:
            self._latest[key] = message
            self.emit(level, audience, message)

    def report_panic(self, message: str, location: str) -> None:
        """The test gets the exception itself."""


class System(_Interface):
    def __init__(self, host: FakeHost) -> None:
        super().__init__(host)
        self._random = random.Random(0)

    def now(self) -> float:
        return self._host.clock if "files" in self._host.interfaces else 0.0

    def sleep(self, seconds: float) -> None:
        self._host.clock += max(seconds, 0.0)

    def random_bits(self) -> int:
        return self._random.getrandbits(64)

    def variable(self, name: str) -> str:
        self.check_grant("env", name)
        return self._host.variables[name]

    def check_grant(self, kind: str, target: str) -> None:
        host = self._host
        if kind == "http" and (origin := origin_of(target)) not in host.servers:
            raise Err(f'{origin} is not granted; call serve("{origin}") on the fake host')
        if kind == "env" and target not in host.variables:
            raise Err(f"the variable {target} is not granted; call grant_env on the fake host")
        if kind not in ("http", "env", *host.granted):
            raise Err(f"reading {kind} is not granted; call grant_{kind} on the fake host")


class Files(_Interface):
    def _at[T](self, path: str, action: Callable[[Path], T], writes: bool = False) -> T:
        self._require_start("files")
        if path.startswith("/") or ".." in path.split("/"):
            raise Err(f'the path "{path}" leaves the plugin\'s folder')
        file = self._host.folder / path
        try:
            if writes:
                file.parent.mkdir(parents=True, exist_ok=True)
            return action(file)
        except OSError as error:
            raise Err(f'cannot use "{path}": {error.strerror}') from None

    def read(self, path: str, offset: int, length: int) -> bytes:
        return self._at(path, Path.read_bytes)[offset : offset + length]

    def append(self, path: str, content: bytes) -> None:
        with self._at(path, lambda file: file.open("ab"), writes=True) as file:
            file.write(content)

    def replace(self, path: str, content: bytes) -> None:
        self._at(path, lambda file: file.write_bytes(content), writes=True)

    def truncate(self, path: str, length: int) -> None:
        if (self.size(path) or 0) > length:
            self._at(path, lambda file: os.truncate(file, length))

    def rename(self, source: str, target: str) -> None:
        self._at(target, self._at(source, Path).replace, writes=True)

    def remove(self, path: str) -> None:
        self._at(path, lambda it: shutil.rmtree(it) if it.is_dir() else it.unlink(missing_ok=True))

    def list_folder(self, path: str) -> list[str]:
        return sorted(it.name + "/" * it.is_dir() for it in self._at(path, Path).glob("*"))

    def size(self, path: str) -> int | None:
        return self._at(path, lambda file: file.stat().st_size if file.exists() else None)


class Journal(_Interface):
    def __init__(self, host: FakeHost) -> None:
        super().__init__(host)
        self.attachments: dict[int, bytes] = {}
        self.newest_seq: int | None = None
        """What `request_replay` answers; None while the tracker may not ask."""
        self.wants_replay = False
        self.heartbeat = 0.0

    def read_attachment(self, seq: int, offset: int, length: int) -> bytes:
        if seq not in self.attachments:
            raise Err(f"the journal has no image or artifact {seq}")
        return self.attachments[seq][offset : offset + length]

    def request_replay(self) -> int | None:
        self.wants_replay |= self.newest_seq is not None
        return self.newest_seq

    def set_heartbeat(self, seconds: float) -> None:
        self.heartbeat = seconds


_WHOLE = 1 << 62


class Request:
    def __init__(self, method: str, url: str) -> None:
        self.sent = Sent(method.upper(), url)
        self.read_body: Callable[[dict[str, Any]], bytes] = lambda _: b""

    def header(self, name: str, value: str) -> None:
        self.sent.headers[name.lower()] = value

    def body(self, content: bytes) -> None:
        self.read_body = lambda _: content

    def body_from_attachment(self, seq: int) -> None:
        self.read_body = lambda host: host["journal"].read_attachment(seq, 0, _WHOLE)

    def body_from_file(self, path: str) -> None:
        self.read_body = lambda host: host["files"].read(path, 0, _WHOLE)

    def append_bytes(self, content: bytes) -> None:
        self._append(Request.body, content)

    def append_attachment(self, seq: int) -> None:
        self._append(Request.body_from_attachment, seq)

    def append_file(self, path: str) -> None:
        self._append(Request.body_from_file, path)

    def _append[T](self, set_body: Callable[["Request", T], None], source: T) -> None:
        read_earlier = self.read_body
        set_body(self, source)
        read_part = self.read_body
        self.read_body = lambda host: read_earlier(host) + read_part(host)

    def timeout(self, seconds: float) -> None:
        """A fake server answers at once."""


class PendingResponse:
    """The fake has its answer at once."""

    def __init__(self, outcome: object) -> None:
        self._outcome = outcome

    def wait(self, _: float) -> object:
        return self._outcome


class Http(_Interface):
    Request = Request

    def send(self, request: Any) -> SimpleNamespace:
        host, sent, kind = self._host, request.sent, "denied"
        try:
            self._require_start("HTTP")
            host.interfaces["system"].check_grant("http", sent.url)
            kind = "invalid"
            sent.body = request.read_body(host.interfaces)
            host.sent.append(sent)
            kind = "unreachable"
            if not (answer := host.servers[origin_of(sent.url)](sent)):
                raise Err(f"cannot reach {origin_of(sent.url)}")
        except Err as refusal:
            raise Err(SimpleNamespace(kind=kind, message=refusal.value)) from None
        body = answer.body if isinstance(answer.body, str | bytes) else json.dumps(answer.body)
        headers = [(name.lower(), str(value)) for name, value in answer.headers.items()]
        return SimpleNamespace(status=answer.status, headers=headers, body=bytes_of(body))

    def send_in_background(self, request: Any) -> PendingResponse:
        try:
            return PendingResponse(SimpleNamespace(value=self.send(request)))
        except Err as failure:
            return PendingResponse(failure)


class Trackers(_Interface):
    """The interface `trackers`, and its own `tracker-handle`."""

    step = 0

    def _log(self, kind: str, is_valid: bool = True, **details: Any) -> None:
        record = Record(kind, self.step, **details)
        if not is_valid:
            raise Err(f"this record is malformed: {record}")
        if self.is_active():
            self._host.tracked.append(record)

    def all_trackers(self) -> "Trackers":
        self._require_start("the tracker handle")
        return self

    def named(self, name: str) -> "Trackers":
        if name not in self.names():
            raise Err(f'no tracker "{name}"; this run has csv')
        return self

    def names(self) -> list[str]:
        return ["csv"]

    def is_active(self) -> bool:
        return self._host.run.rank == 0

    def run_id(self) -> str:
        return self._host.run.id

    def run_folder(self) -> str:
        return self._host.run.folder

    def log_scalars(self, values: list[tuple[str, float]]) -> None:
        self._log("scalars", values=dict(values))

    def log_config(self, values: str) -> None:
        self._log("config", values=json.loads(values))

    def log_text(self, name: str, text: str) -> None:
        self._log("text", name=name, text=text)

    def log_image(self, name: str, width: int, height: int, channels: int, pixels: bytes) -> None:
        is_valid = channels in (1, 3, 4) and len(pixels) == width * height * channels
        shape = {"width": width, "height": height, "channels": channels}
        self._log("image", is_valid, name=name, file=pixels, **shape)

    def log_histogram(
        self, name: str, edges: list[float], counts: list[int], sum: float, sum_of_squares: float
    ) -> None:
        is_valid = len(edges) == len(counts) + 1 and all(a <= b for a, b in pairwise(edges))
        sums = {"sum": sum, "sum_of_squares": sum_of_squares}
        self._log("histogram", is_valid, name=name, edges=edges, counts=counts, **sums)

    def log_table(self, name: str, columns: list[str], rows: str) -> None:
        is_valid = all(len(row) == len(columns) for row in json.loads(rows))
        self._log("table", is_valid, name=name, columns=columns, rows=json.loads(rows))

    def log_artifact(self, name: str, content: bytes) -> None:
        self._log("artifact", name=name, file=content)

    def log_artifact_file(self, name: str, path: str) -> None:
        self.log_artifact(name, self._host.interfaces["files"].read(path, 0, _WHOLE))


WORLDS: dict[str, list[type[_Interface]]] = {
    "tracker": [Log, System, Files, Http, Journal],
    "hook": [Log, System, Files, Http, Trackers],
    "scheduler": [Log, System],
}

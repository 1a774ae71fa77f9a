"""HTTP and HTTPS, to the origins that the run file grants. Sockets and `urllib` do not work."""

import json as _json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from . import _host
from ._errors import HostError, Retry
from .records import Attachment


@dataclass(frozen=True)
class Response:
    """A server's answer. The names of its headers are in lower case."""

    url: str
    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def text(self) -> str:
        """The body as text."""
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """The body as JSON."""
        return _json.loads(self.body)

    def raise_for_status(self) -> Self:
        """Raises `Retry` for 408, 429, 500, 502, 503 and 504, and `HostError` for all but 2xx."""
        if 200 <= self.status < 300:
            return self
        message = f"{self.url.partition('?')[0]} answered {self.status} {self.text[:300]}".strip()
        if self.status not in (408, 429, 500, 502, 503, 504):
            raise HostError(message)
        pause = self.headers.get("retry-after", "").strip()
        raise Retry(message, float(pause) if pause.isdecimal() else None)


def request(
    method: str,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    json: object = None,
    data: str | bytes | Attachment | None = None,
    file: str | None = None,
    timeout: float | None = None,
) -> Response:
    """Waits for the answer, whatever its status. No answer in time raises `Retry`.

    The body is `json`, `data`, or the `file` at that path in the plugin's folder. In `json`, numbers
    that are not finite become the strings "NaN", "Infinity" and "-Infinity".
    """
    outgoing = _host.http.Request(method, url)
    headers = {name.lower(): value for name, value in (headers or {}).items()}
    if json is not None:
        headers.setdefault("content-type", "application/json")
        data = _json.dumps(_finite(json))
    for name, value in headers.items():
        outgoing.header(name, value)
    if isinstance(data, Attachment):
        outgoing.body_from_attachment(data.seq)
    elif data is not None:
        outgoing.body(data.encode() if isinstance(data, str) else data)
    elif file is not None:
        outgoing.body_from_file(file)
    if timeout is not None:
        outgoing.timeout(float(timeout))
    try:
        answer = _host.http.send(outgoing)
    except _host.Err as failure:
        may_pass = failure.value.kind in ("unreachable", "timeout")
        raise (Retry if may_pass else HostError)(failure.value.message) from None
    return Response(url, answer.status, dict(answer.headers), answer.body)


get = partial(request, "GET")
post = partial(request, "POST")
put = partial(request, "PUT")


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return _json.dumps(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list | tuple) else value

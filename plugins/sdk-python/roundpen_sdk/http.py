"""HTTP and HTTPS, to the origins that the run file grants. `urllib` and `requests` use it too."""

import json as _json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from . import _host
from ._encoding import bytes_of, json_of
from ._errors import HostError, Retry
from ._records import Attachment

__all__ = ["Response", "get", "post", "put", "request"]


@dataclass(frozen=True)
class Response:
    """A server's answer. The names of its headers are in lower case."""

    status: int
    headers: dict[str, str]
    body: bytes
    _label: str = field(repr=False)

    def text(self) -> str:
        """The body as text."""
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """The body as JSON."""
        return _json.loads(self.body)

    def require_success(self) -> Self:
        """Passes 2xx on. Raises `Retry` for 408, 429, 500, 502, 503 and 504, else `HostError`."""
        if 200 <= self.status < 300:
            return self
        message = f"{self._label} answered {self.status} {self.text()[:300]}".strip()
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
    body: str | bytes | Attachment | None = None,
    file: str | None = None,
    timeout: float | None = None,
) -> Response:
    """Waits for the answer, whatever its status. No answer in time raises `Retry`.

    The body is `json`, `body`, or the `file` at that path in the plugin's folder. In `json`, numbers
    that are not finite become the strings "NaN", "Infinity" and "-Infinity".
    """
    outgoing = _host.http.Request(method, url)
    headers = {name.lower(): value for name, value in (headers or {}).items()}
    if json is not None:
        headers.setdefault("content-type", "application/json")
        body = json_of(json)
    for name, value in headers.items():
        outgoing.header(name, value)
    if isinstance(body, Attachment):
        outgoing.body_from_attachment(body._seq)
    elif body is not None:
        outgoing.body(bytes_of(body))
    elif file is not None:
        outgoing.body_from_file(file)
    if timeout is not None:
        outgoing.timeout(float(timeout))
    try:
        answer = _host.http.send(outgoing)
    except _host.Err as failure:
        may_pass = failure.value.kind in ("unreachable", "timeout")
        raise (Retry if may_pass else HostError)(failure.value.message) from None
    # The query may hold a secret.
    label = f"{method} {url.partition('?')[0]}"
    return Response(answer.status, dict(answer.headers), answer.body, label)


get = partial(request, "GET")
post = partial(request, "POST")
put = partial(request, "PUT")

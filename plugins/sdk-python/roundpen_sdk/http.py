"""HTTP and HTTPS, to the origins that the run file grants. `urllib` and `requests` use it too."""

import json as _json
import math
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, Self

from . import _host
from ._encoding import bytes_of, json_of
from ._errors import HostError, Retry
from ._records import Attachment

__all__ = [
    "FormFile",
    "PendingResponse",
    "Response",
    "get",
    "post",
    "put",
    "request",
    "send_in_background",
]


@dataclass(frozen=True)
class FormFile:
    """A file in a form. Its content is `body`, or the `file` at that path in the plugin's folder."""

    filename: str
    body: str | bytes | Attachment = b""
    file: str | None = None
    content_type: str = "application/octet-stream"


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

    def retry_after(self) -> float | None:
        """The seconds that `Retry-After` asks for, as a number or as a date."""
        value = self.headers.get("retry-after", "")
        with suppress(ValueError):
            return float(value) if 0 <= float(value) < math.inf else None
        with suppress(ValueError, OverflowError):
            return max(parsedate_to_datetime(value).timestamp() - _host.system.now(), 0.0)
        return None

    def require_success(self, retry: Container[int] = (408, 429, 500, 502, 503, 504)) -> Self:
        """Passes 2xx on. Raises `Retry` for a status in `retry`, and else `HostError`."""
        if 200 <= self.status < 300:
            return self
        message = f"{self._label} answered {self.status} {self.text()[:300]}".strip()
        if self.status not in retry:
            raise HostError(message)
        raise Retry(message, self.retry_after())


@dataclass(frozen=True)
class PendingResponse:
    """A request that is under way. It is cancelled when this object is no longer kept."""

    _pending: Any
    _label: str

    def wait(self, seconds: float = math.inf) -> Response | None:
        """Waits at most `seconds` for the response, and returns `None` while the request goes on.

        The wait ends before the call's deadline, which moves while a tracker's upload advances.
        """
        outcome = self._pending.wait(float(seconds))
        if outcome is None:
            return None
        if isinstance(outcome, _host.Err):
            raise _error(outcome.value)
        return _response(outcome.value, self._label)


def request(
    method: str,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    json: object = None,
    body: str | bytes | Attachment | None = None,
    file: str | None = None,
    form: Mapping[str, str | FormFile] | None = None,
    timeout: float | None = None,
) -> Response:
    """Waits for the answer, whatever its status. No answer in time raises `Retry`.

    The body is `json`, `body`, the `file` at that path in the plugin's folder, or a multipart
    `form`. In `json`, numbers that are not finite become the strings "NaN", "Infinity" and
    "-Infinity". Without a `timeout`, a tracker's upload goes on for as long as it advances.
    """
    outgoing = _build_request(method, url, headers, json, body, file, form, timeout)
    try:
        return _response(_host.http.send(outgoing), _label(method, url))
    except _host.Err as failure:
        raise _error(failure.value) from None


def send_in_background(method: str, url: str, **options: Any) -> PendingResponse:
    """Takes what `request` takes, and returns at once. The request may outlast this call."""
    pending = _host.http.send_in_background(_build_request(method, url, **options))
    return PendingResponse(pending, _label(method, url))


def _build_request(
    method: str,
    url: str,
    headers: Mapping[str, str] | None = None,
    json: object = None,
    body: str | bytes | Attachment | None = None,
    file: str | None = None,
    form: Mapping[str, str | FormFile] | None = None,
    timeout: float | None = None,
) -> Any:
    outgoing = _host.http.Request(method, url)
    headers = {name.lower(): value for name, value in (headers or {}).items()}
    if json is not None:
        headers.setdefault("content-type", "application/json")
        body = json_of(json)
    if form is not None:
        headers["content-type"] = _append_form(outgoing, form)
    else:
        _append(outgoing, body, file)
    for name, value in headers.items():
        outgoing.header(name, value)
    if timeout is not None:
        outgoing.timeout(float(timeout))
    return outgoing


def _append(outgoing: Any, body: str | bytes | Attachment | None, file: str | None = None) -> None:
    if isinstance(body, Attachment):
        outgoing.append_attachment(body._seq)
    elif body:
        outgoing.append_bytes(bytes_of(body))
    elif file is not None:
        outgoing.append_file(file)


def _append_form(outgoing: Any, form: Mapping[str, str | FormFile]) -> str:
    """Makes a form the body, and returns its content type."""
    boundary = f"{_host.system.random_bits():016x}{_host.system.random_bits():016x}"
    for name, value in form.items():
        head = f"--{boundary}\r\nContent-Disposition: form-data; name={_quoted(name)}"
        if isinstance(value, FormFile):
            head += f"; filename={_quoted(value.filename)}\r\nContent-Type: {value.content_type}"
            _append(outgoing, f"{head}\r\n\r\n")
            _append(outgoing, value.body, value.file)
            _append(outgoing, "\r\n")
        else:
            _append(outgoing, f"{head}\r\n\r\n{value}\r\n")
    _append(outgoing, f"--{boundary}--\r\n")
    return f"multipart/form-data; boundary={boundary}"


def _quoted(name: str) -> str:
    """A name in a form, escaped as browsers do."""
    return '"' + name.replace('"', "%22").replace("\r", "%0D").replace("\n", "%0A") + '"'


def _label(method: str, url: str) -> str:
    # The query may hold a secret.
    return f"{method} {url.partition('?')[0]}"


def _response(answer: Any, label: str) -> Response:
    return Response(answer.status, dict(answer.headers), answer.body, label)


def _error(failure: Any) -> Exception:
    is_transient = failure.kind in ("unreachable", "timeout")
    return (Retry if is_transient else HostError)(failure.message)


get = partial(request, "GET")
post = partial(request, "POST")
put = partial(request, "PUT")

"""`http.client`, and with it `urllib`, `urllib3` and `requests`, over the host's HTTP.

Their connections get a fake socket. It parses the request that they write, sends it through the host,
and returns the response as a server would.
"""

import http.client
import io
import sys
from collections.abc import Iterator
from typing import Any

from . import http as host_http
from ._errors import HostError, Retry

_HOST_MANAGED_HEADERS = {
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "expect",
    "te",
}


class _Unreachable(ConnectionError):
    """The server could not be reached."""


class _Timeout(TimeoutError):
    """The server did not answer in time."""


class _Socket:
    def __init__(self, connection: Any, scheme: str) -> None:
        host = f"[{connection.host}]" if ":" in connection.host else connection.host
        self._origin = f"{scheme}://{host}:{connection.port}"
        self._written = bytearray()
        self.settimeout(connection.timeout)

    def settimeout(self, seconds: object) -> None:
        self._timeout = seconds if isinstance(seconds, int | float) else None

    def sendall(self, content: bytes) -> None:
        self._written += memoryview(content)

    def makefile(self, *_: object) -> io.BufferedReader:
        written, self._written = io.BytesIO(self._written), bytearray()
        method, path, _version = written.readline().decode("latin-1").split(" ")
        given = http.client.parse_headers(written)
        body = _unchunked(written) if "transfer-encoding" in given else written.read()
        names = {name.lower() for name in given} - _HOST_MANAGED_HEADERS
        headers = {name: ", ".join(given.get_all(name, [])) for name in sorted(names)}
        url = self._origin + path
        try:
            answer = host_http.request(
                method, url, headers=headers, body=body, timeout=self._timeout
            )
        except Retry as failure:
            is_timeout = "in time" in str(failure)
            raise (_Timeout if is_timeout else _Unreachable)(str(failure)) from failure
        return io.BufferedReader(io.BytesIO(_serialize_response(answer, method)))

    def close(self) -> None:
        pass

    def shutdown(self, _: int) -> None:
        pass


def _unchunked(written: io.BytesIO) -> bytes:
    chunks = []
    while size := int(written.readline().partition(b";")[0], 16):
        chunks.append(written.read(size))
        written.readline()
    return b"".join(chunks)


def _serialize_response(answer: host_http.Response, method: str) -> bytes:
    headers = [
        header for header in answer.headers.items() if header[0] not in _HOST_MANAGED_HEADERS
    ]
    length = answer.headers.get("content-length", 0) if method == "HEAD" else len(answer.body)
    # The host keeps connections alive itself, and a library could not poll this one.
    headers += [("content-length", str(length)), ("connection", "close")]
    lines = [f"HTTP/1.1 {answer.status} {http.client.responses.get(answer.status, '')}"]
    lines += [f"{name}: {value}" for name, value in headers]
    return "\r\n".join([*lines, "", ""]).encode() + answer.body


def _connecting(scheme: str) -> Any:
    def connect(connection: Any) -> None:
        connection.sock = _Socket(connection, scheme)
        connection.is_verified = True

    return connect


def define_https() -> None:
    """Without `ssl`, `http.client` leaves HTTPS out. Libraries look for it as they are imported."""

    class HTTPSConnection(http.client.HTTPConnection):
        default_port = 443

        def __init__(self, *given: Any, context: object = None, **options: Any) -> None:
            super().__init__(*given, **options)

    vars(http.client).update(HTTPSConnection=HTTPSConnection, _create_https_context=lambda _: None)


def replacements() -> Iterator[tuple[object, str, object]]:
    """Each attribute to replace in the libraries that are imported, with its new value."""
    yield http.client.HTTPConnection, "connect", _connecting("http")
    yield http.client.HTTPSConnection, "connect", _connecting("https")
    if urllib3 := sys.modules.get("urllib3"):
        plain: Any = urllib3.connection.HTTPConnection

        class Secure(plain):
            default_port = 443
            connect = _connecting("https")

            def __init__(self, host: str, port: int, timeout: object, **_tls: object) -> None:
                super().__init__(host, port, timeout=timeout)

        yield plain, "connect", _connecting("http")
        yield urllib3.HTTPSConnectionPool, "ConnectionCls", Secure
    if adapters := sys.modules.get("requests.adapters"):
        # It looks for a file of certificates, which the host has instead.
        yield adapters.HTTPAdapter, "cert_verify", lambda *_: None


def as_retry(error: BaseException) -> BaseException:
    """A `Retry` for a library's error that says that the server is down or busy; else `error`."""
    library = type(error).__module__.partition(".")[0]
    if library not in ("urllib", "urllib3", "requests", __package__):
        return error
    response = error if library == "urllib" else getattr(error, "response", None)
    if status := getattr(response, "status_code", None) or getattr(response, "code", None):
        headers = {name.lower(): value for name, value in response.headers.items()}  # type: ignore[union-attr]
        label = str(getattr(response, "url", "the server")).partition("?")[0]
        try:
            host_http.Response(status, headers, b"", label).require_success()
        except Retry as retry:
            return retry
        except HostError:
            return error
    if type(error).__name__ == "RetryError":
        return Retry("the server stayed busy through the retries of requests")
    cause: BaseException | None = error
    while cause and not isinstance(cause, Retry):
        cause = cause.__cause__ or cause.__context__
    return cause or error

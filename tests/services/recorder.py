"""An HTTP server on loopback that keeps each request, and that can fail on cue."""

import gzip
import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from email.parser import BytesParser
from email.policy import HTTP
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

# What a fault may give in place of a status: the request takes effect, but no answer comes.
LOST = "lost"


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def parts(self):
        """The contents of a multipart form, by name."""
        head = f"Content-Type: {self.headers['content-type']}\r\n\r\n".encode()
        parts = BytesParser(policy=HTTP).parsebytes(head + self.body).iter_parts()
        return {
            part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
            for part in parts
        }


class Recorder:
    """Answers with `answer(request)`, which gives JSON or (status, JSON).

    `fault(request)` comes first, before the body is read. It gives None, `LOST`, a status, or
    (status, headers). `requests` has those that took effect, and `refused` the others.
    """

    def __init__(self, answer=lambda _: {}):
        self.answer, self.fault = answer, lambda _: None
        # Called between two pieces of a body, to slow an upload down.
        self.pace = lambda _: None
        self.requests, self.refused, self.servers = [], [], []
        self.lock = threading.Lock()
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.serve(listener)

    def serve(self, listener):
        server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
        server.socket.close()
        server.socket, server.recorder = listener, self
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.servers.append(server)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def sent_to(self, ending):
        return [request for request in self.requests if request.path.endswith(ending)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def exchange(self):
        recorder, url = self.server.recorder, urlsplit(self.path)
        request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers)
        fault = recorder.fault(request)
        if fault not in (None, LOST):
            recorder.refused.append(request)
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            # A server refuses a body for its size without reading it.
            if status == 413:
                headers = {**headers, "Connection": "close"}
            else:
                self.read_body(request)
            return self.respond(status, {}, headers)
        self.read_body(request)
        with recorder.lock:
            recorder.requests.append(request)
            answer = recorder.answer(request)
        if fault == LOST:
            self.close_connection = True
        else:
            self.respond(*(answer if isinstance(answer, tuple) else (200, answer)))

    do_GET = do_POST = do_PUT = exchange

    def read_body(self, request):
        pieces, left = [], int(self.headers.get("content-length", 0))
        while left:
            self.server.recorder.pace(request)
            pieces.append(self.rfile.read(min(left, 1 << 16)))
            if not pieces[-1]:
                raise ConnectionError
            left -= len(pieces[-1])
        request.body = b"".join(pieces)
        if self.headers.get("content-encoding") == "gzip":
            request.body = gzip.decompress(request.body)

    def respond(self, status, answer, headers=None):
        body = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

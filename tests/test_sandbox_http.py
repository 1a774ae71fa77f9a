"""A plugin's HTTP reaches granted origins alone. Every server here is the test's own, on loopback."""

import json
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

import pytest
from components import component
from harness import Run

DIRECT = {
    name: ""
    for variable in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"]
    for name in [variable, variable.upper()]
}


class Handler(BaseHTTPRequestHandler):
    """Keeps each request. `?status=N&to=URL` redirects; /large, /silent and /loop misbehave."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        url = urlsplit(self.path)
        self.server.seen.append((self.command, url.path, self.headers.get("authorization"), body))
        query = {key: value for key, [value] in parse_qs(url.query).items()}
        if url.path == "/silent":
            self.server.ended.wait(120)
            return
        if url.path == "/loop":
            query = {"status": 307, "to": "/loop"}
        content = b"x" * 200_000 if url.path == "/large" else b"hello"
        self.send_response(int(query.get("status", 200)))
        if "to" in query:
            self.send_header("Location", query["to"])
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = answer

    def do_CONNECT(self):
        """Tunnels to the server's `behind`, whatever was asked for."""
        self.server.seen.append(("CONNECT", self.path))
        with socket.create_connection(self.server.behind.server_address) as far:
            self.send_response(200)
            self.end_headers()
            threading.Thread(target=pour, args=(self.connection, far), daemon=True).start()
            pour(far, self.connection)

    def log_message(self, *_):
        pass


def pour(source, sink):
    with suppress(OSError):
        while chunk := source.recv(65536):
            sink.sendall(chunk)


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(tls=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.seen, server.ended = [], threading.Event()
            server.origin = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(server.ended.set)
            return server

        yield start


def certificate(folder, name):
    """A self-signed certificate for 127.0.0.1, and a server's context with it."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
        "-addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    return cert, context


def answers(folder, calls, granted, env=None, limits=None, ranks=1):
    """Has one tracker make each call; gives what each was answered, and the run's output."""
    trackers = [
        {
            "use": component("unruly-tracker"),
            "name": name,
            "config": {"act": {"http": {"method": "GET", **call}}, "once": True},
            "grant": {"http": [server.origin for server in granted]},
            "limits": (limits or {}).get(name, {}),
        }
        for name, call in calls.items()
    ]
    run = Run(
        folder, trainer={"max_steps": 1, "ranks": ranks, "tracker_wait": 99}, tracker=trackers
    )
    output = run.train(env=DIRECT | (env or {})).stderr
    read = {name: (run.out / "plugins" / name / "answer.json").read_text() for name in calls}
    return {name: json.loads(text) for name, text in read.items()}, output


def test_only_granted_origins_are_reached_and_redirects_are_no_way_round(tmp_path, serve):
    first, second, ungranted = serve(), serve(), serve()
    post = {"method": "POST", "headers": [["Authorization", "Bearer t"]], "body": "sent"}

    def redirected(status, target):
        return post | {"url": f"{first.origin}/from?status={status}&to={quote(target)}"}

    calls = {
        "plain": post | {"url": f"{first.origin}/plain"},
        "missing": {"url": f"{first.origin}/missing?status=404"},
        "kept": redirected(307, "/kept"),
        "see-other": redirected(303, "/see-other"),
        "across": redirected(308, f"{second.origin}/across"),
        "direct": {"url": ungranted.origin},
        "disguised": {"url": ungranted.origin.replace("//", f"//{first.origin[7:]}@")},
        "led-away": redirected(307, ungranted.origin),
        "to-file": redirected(302, (tmp_path / "run.toml").as_uri()),
        "host": {"url": f"{first.origin}/host", "headers": [["Host", ungranted.origin[7:]]]},
        "split": {"url": f"{first.origin}/split", "headers": [["A", "b\r\nHost: c"]]},
        "loop": {"url": f"{first.origin}/loop"},
        "large": {"url": f"{first.origin}/large"},
        "silent": {"url": f"{first.origin}/silent"},
    }
    limits = {"large": {"transfer": "100KiB"}, "silent": {"call": "5s"}}
    got, output = answers(tmp_path, calls, [first, second], limits=limits, ranks=2)

    assert {name: answer.get("status") or answer["kind"] for name, answer in got.items()} == {
        **dict.fromkeys(["plain", "kept", "see-other", "across"], 200),
        **dict.fromkeys(["direct", "disguised", "led-away"], "denied"),
        **dict.fromkeys(["to-file", "host", "split", "loop"], "invalid"),
        "missing": 404,
        "large": "too-large",
        "silent": "timeout",
    }
    assert got["plain"]["body"] == "hello"
    assert ungranted.seen == []
    fix = f'grant = {{ http = ["{ungranted.origin}"] }}'
    assert fix in got["direct"]["message"] and fix in got["led-away"]["message"]
    assert output.count(fix) == 3
    assert first.seen.count(("POST", "/plain", "Bearer t", b"sent")) == 1
    assert ("POST", "/kept", "Bearer t", b"sent") in first.seen
    assert ("GET", "/see-other", "Bearer t", b"") in first.seen
    assert second.seen == [("POST", "/across", None, b"sent")]


def test_https_trusts_ssl_cert_file_and_goes_through_the_proxy(tmp_path, serve):
    cert, context = certificate(tmp_path, "trusted")
    trusted, stranger = serve(context), serve(certificate(tmp_path, "stranger")[1])
    insecure, proxy = serve(), serve()
    proxy.behind = trusted
    servers = {"trusted": trusted, "stranger": stranger, "insecure": insecure}
    calls = {name: {"url": server.origin} for name, server in servers.items()}
    env = {"SSL_CERT_FILE": str(cert), "SSL_CERT_DIR": "", "HTTPS_PROXY": proxy.origin}
    env["no_proxy"] = f"127.0.0.1:{stranger.server_port}"
    got, _ = answers(tmp_path, calls, servers.values(), env)

    assert got["trusted"] == got["insecure"] == {"status": 200, "body": "hello"}
    assert proxy.seen == [("CONNECT", f"127.0.0.1:{trusted.server_port}")]
    assert "SSL_CERT_FILE" in got["stranger"]["message"] and stranger.seen == []


def test_an_artifact_larger_than_the_trackers_memory_is_streamed(tmp_path, serve):
    server, size = serve(), 6 << 20
    tracker = {
        "use": component("unruly-tracker"),
        "config": {"upload": f"{server.origin}/up?status=307&to=/stored"},
        "grant": {"http": [server.origin]},
        "limits": {"memory": "4MiB", "transfer": "1MiB"},
    }
    hook = {"use": component("unruly-hook"), "config": {"deeds": [{"artifact": size}], "at": 1}}
    run = Run(tmp_path, trainer={"max_steps": 1, "tracker_wait": 99}, tracker=tracker, hook=hook)
    run.train(env=DIRECT)

    content = (bytes(range(251)) * (size // 251 + 1))[:size]
    assert server.seen == [("PUT", "/up", None, content), ("PUT", "/stored", None, content)]

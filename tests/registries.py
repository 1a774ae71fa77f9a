"""Servers that hand out plugins, all on loopback: a file server, and Debian's docker-registry."""

import base64
import json
import os
import shutil
import ssl
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import debian
import psutil
from harness import wait_for

# No request of a test goes through a proxy.
DIRECT = {name: "*" for name in ("no_proxy", "NO_PROXY")}


class Certificate:
    """Self-signed, for 127.0.0.1."""

    def __init__(self, folder):
        self.file, self.key = folder / "certificate.pem", folder / "key.pem"
        command = (
            "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test "
            "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        )
        arguments = [*command.split(), "-keyout", self.key, "-out", self.file]
        subprocess.run(arguments, check=True, capture_output=True, timeout=60)

    def signed_token(self, claims):
        """A JSON Web Token, as a registry's token service gives."""

        def encoded(content):
            return base64.urlsafe_b64encode(content).rstrip(b"=")

        chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(self.file.read_text())).decode()]
        parts = ({"typ": "JWT", "alg": "RS256", "x5c": chain}, claims)
        text = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        command = ["openssl", "dgst", "-sha256", "-sign", self.key]
        signature = subprocess.run(command, input=text, check=True, capture_output=True, timeout=60)
        return (text + b"." + encoded(signature.stdout)).decode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers.get("authorization")))
        with suppress(OSError):
            self.server.answer(self)

    def send(self, content=b"", status=200, **headers):
        self.send_response(status)
        for name, value in {"content_length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def server(answer, certificate=None):
    """Calls `answer(request)` for each GET. `seen` has each path and authorization."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.file, certificate.key)
            running.socket = context.wrap_socket(running.socket, server_side=True)
        running.answer, running.seen, running.ended = answer, [], threading.Event()
        running.origin = f"{'https' if certificate else 'http'}://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield running
        finally:
            running.ended.set()
            running.shutdown()


def token_service(certificate, is_private):
    """An `answer` that lets anybody push, and pull from all that is not private."""

    def answer(request):
        access = []
        for scope in parse_qs(urlsplit(request.path).query).get("scope", []):
            kind, name, actions = scope.split(":")
            if "push" in actions or not is_private(name):
                access.append({"type": kind, "name": name, "actions": actions.split(",")})
        now = int(time.time())
        claims = {"iss": "test", "aud": "test", "sub": "", "jti": uuid.uuid4().hex}
        claims |= {"nbf": now - 60, "iat": now, "exp": now + 600, "access": access}
        request.send(json.dumps({"token": certificate.signed_token(claims)}).encode())

    return answer


@contextmanager
def registry(folder, certificate=None, **settings):
    """The host and port of a real registry, whose files are in `folder`/storage."""
    program = shutil.which("docker-registry")
    program = program or debian.unpacked("docker-registry") / "usr/bin/docker-registry"
    http = {"addr": "127.0.0.1:0"}
    if certificate:
        http["tls"] = {"certificate": str(certificate.file), "key": str(certificate.key)}
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
    config, log = folder / "registry.yml", folder / "registry.log"
    config.write_text(json.dumps({"version": "0.1", "http": http, "storage": storage, **settings}))
    with open(log, "w") as output:
        command, env = [program, "serve", config], {"OTEL_TRACES_EXPORTER": "none"}
        process = psutil.Popen(command, stdout=output, stderr=output, env=env)

    def ports():
        assert process.poll() is None, log.read_text()
        return [found.laddr.port for found in process.net_connections() if found.status == "LISTEN"]

    try:
        yield f"127.0.0.1:{wait_for(ports)[0]}"
    finally:
        process.kill()
        process.wait()


def oras(*arguments, cwd):
    """The OCI project's own client, with no login."""
    env = {"PATH": os.environ["PATH"], "HOME": str(cwd), **DIRECT}
    return subprocess.check_output(["oras", *arguments], cwd=cwd, env=env, text=True, timeout=60)

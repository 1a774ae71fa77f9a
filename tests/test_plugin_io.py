"""Each language's ordinary I/O works within the grants, or fails with its line and a replacement.

A script's component takes a minute to build, so each language has one, in tests/probes, and a run
has one instance of it for each probe.
"""

import json
import re
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from components import kit
from harness import ROOT, Run
from scaffolds import SOURCES, build, build_once, scaffold
from test_sandbox_http import DIRECT, certificate

pytestmark = pytest.mark.timeout(1200)

TOKEN = "token-that-must-not-leak"
BUSY = {
    "python": ["busy", "busy_urllib"],
    "js": ["busy", "busy_unawaited", "busy_in_callback", "busy_in_all"],
}
# What each one's error says, besides its line.
REFUSED = {
    "python": {
        "outside": "leaves the plugin's folder",
        "ungranted": "add grant = { http = [",
        "ungranted_variable": 'add grant = { env = ["PROBE_OTHER"] }',
        "socket": "roundpen_sdk.http",
        "thread": "one thread",
        "process": "roundpen_sdk.files",
    },
    "js": {
        "outside": "leaves the plugin's folder",
        "ungranted": "add grant = { http = [",
        "socket": "fetch",
        "stream": "appendFileSync",
    },
}
COMMON = ["files", "variables", "on_import", "clock", "printing", "http", "traceback"]
OWN = {"python": ["imports", "unawaited"], "js": ["caught"]}


class Service(BaseHTTPRequestHandler):
    """Keeps each request. A path that ends in /busy gets 503 the first time."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_first = not any(path == self.path for path, *_ in self.server.seen)
        self.server.seen.append((self.path, self.command, self.headers["authorization"], body))
        if self.path.endswith("/unreachable"):
            self.close_connection = True
            if is_first:
                return
        is_busy = is_first and self.path.endswith("/busy")
        self.send_response(503 if is_busy else 404 if "status=404" in self.path else 200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"hello")

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


def start_service(stack, tls=None):
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Service))
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.seen = []
    server.origin = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    stack.callback(server.shutdown)
    return server


class Probed(SimpleNamespace):
    def result(self, probe):
        assert "cause" not in self.deliveries[probe], self.deliveries[probe]["cause"]
        return json.loads((self.out / "plugins" / probe / "result.json").read_text())

    def place(self, marker):
        """Where the probe's source has the comment `line: MARKER`."""
        lines = enumerate(self.source.splitlines(), 1)
        [number] = [number for number, line in lines if line.endswith(f" line: {marker}")]
        return SOURCES[self.lang], number


@pytest.fixture(scope="module", params=["python", "js"])
def probed(request, tmp_path_factory):
    lang, folder = request.param, tmp_path_factory.mktemp("probed")
    source = (ROOT / "tests/probes" / SOURCES[lang].replace("plugin", "tracker")).read_text()
    plugin = build_once(scaffold(folder, "tracker", lang, source))
    cert, context = certificate(folder, "service")
    with ExitStack() as stack:
        plain, secure, ungranted = (start_service(stack, tls) for tls in [None, context, None])
        names = [*COMMON, *OWN[lang], *BUSY[lang], *REFUSED[lang], "unreachable"]
        configs = {name: {"probe": name, "url": f"{plain.origin}/{name}"} for name in names}
        configs["https"] = {"probe": "http", "url": f"{secure.origin}/http"}
        configs["ungranted"]["url"] = ungranted.origin
        grant = {"http": [plain.origin, secure.origin], "env": ["PROBE_TOKEN"]}
        trackers = [
            {"use": plugin, "name": name, "config": config, "grant": grant}
            for name, config in configs.items()
        ]
        run = Run(folder, trainer={"max_steps": 1, "tracker_wait": 300}, tracker=trackers)
        env = {"SSL_CERT_FILE": str(cert), "PROBE_TOKEN": TOKEN, "PROBE_OTHER": "hidden", **DIRECT}
        began = time.time()
        log = run.train(env=env, deadline=600).stderr
    return Probed(
        lang=lang,
        source=source,
        plugin=plugin,
        out=run.out,
        log=log,
        began=began,
        plain=plain,
        secure=secure,
        ungranted=ungranted,
        deliveries={delivery["name"]: delivery for delivery in run.summary()["trackers"]},
    )


def test_files_are_in_the_plugins_folder(probed):
    assert probed.result("files") == [["table.csv"], "naïve,1\r\nend", 200_000, False]
    folder = probed.out / "plugins/files"
    assert (folder / "a/table.csv").read_bytes() == "naïve,1\r\nend".encode()
    if probed.lang == "python":
        import sqlite3

        assert (folder / "open.txt").read_text() == "flushed"
        rows = sqlite3.connect(folder / "scalars.db").execute("select step from scalars")
        assert rows.fetchall() == [(7,)]


def test_the_environment_has_the_granted_variables_alone(probed):
    assert probed.result("variables") == [TOKEN, None]
    assert "PROBE_TOKEN" in probed.result("on_import") and "on import" in probed.result("on_import")


def test_the_clock_runs_and_printing_reaches_the_log_without_secrets(probed):
    now, slept = probed.result("clock")
    assert probed.began <= now <= time.time() and slept >= 0.05
    assert "printed [PROBE_TOKEN]" in probed.log and "logged" in probed.log
    assert TOKEN not in probed.log


def test_requests_reach_granted_origins_alone(probed):
    for name, server in [("http", probed.plain), ("https", probed.secure)]:
        assert probed.result(name) == ["hello", 404, 200, "hello"]
        assert ("/http/post", "POST", "Bearer t", b'{"a": 1}') in server.seen
        assert ("/http/put", "PUT", None, b"in chunks") in server.seen
        assert probed.lang == "js" or ("/http/urllib", "POST", None, b"sent") in server.seen
    assert probed.ungranted.seen == []


def test_a_server_that_is_busy_or_gone_means_a_retry_even_where_nothing_awaits_it(probed):
    for name in [*BUSY[probed.lang], "unreachable"]:
        probed.result(name)
        asked = [path for path, *_ in probed.plain.seen if path.split("/")[1] == name]
        assert len(asked) == 2 and probed.deliveries[name]["restarts"] == 0, name


def test_what_only_one_language_has(probed):
    if probed.lang == "python":
        assert probed.result("imports") == [3, 2, 0xE9, "a.b"]
        assert "Probe.send (plugin.py:" in probed.deliveries["unawaited"]["cause"]
    else:
        assert probed.result("caught") == "caught"


def test_what_cannot_work_names_its_line_and_the_replacement(probed):
    for name, words in REFUSED[probed.lang].items():
        summary = probed.deliveries[name]["cause"].partition("\n")[0]
        assert "({}:{})".format(*probed.place(name)) in summary and words in summary, summary


def test_files_before_start_are_refused_with_the_line(probed, tmp_path):
    run = Run(tmp_path, tracker={"use": probed.plugin, "config": {"probe": "early"}})
    error = run.train(status=2).stderr
    assert "({}:{})".format(*probed.place("early")) in error and "before start" in error, error


def test_an_error_has_its_whole_traceback(probed):
    cause = probed.deliveries["traceback"]["cause"]
    summary, _, traceback = cause.partition("\n")
    assert summary.endswith("Error: it went wrong ({}:{})".format(*probed.place("traceback")))
    pattern = 'File "{}", line {}, in ' if probed.lang == "python" else " ({}:{})"
    for marker in ["traceback", "outer", "inner"]:
        assert pattern.format(*probed.place(marker)) in traceback, cause
    assert "inner" in traceback and "roundpen" not in traceback, cause
    assert probed.lang == "js" or 'return {}["missing"]' in traceback
    assert traceback.strip() in probed.log


STD_IO = """use roundpen_sdk::prelude::*;

#[derive(Deserialize)]
struct Ordinary;

impl Tracker for Ordinary {
    fn close(&mut self) -> Result {
        println!("closing");
        let began = std::time::Instant::now();
        Ok(std::fs::write("took", format!("{:?}", began.elapsed()))?)
    }
}

export_tracker!(Ordinary);
"""


def test_rusts_std_io_is_refused_with_each_line_and_its_replacement(tmp_path):
    folder = scaffold(tmp_path, "tracker", "rust", STD_IO)
    error = kit("build", folder, status=1).stderr
    found = re.findall(r"src/lib.rs:(\d+): (\S+) .*; use (\w+::\w+)", error)
    assert found == [
        ("8", "println!", "log::info"),
        ("9", "Instant::now", "system::now"),
        ("10", "std::fs", "files::read"),
    ]
    assert "wasm32-wasip2" in error and not list(folder.glob("*.wasm"))

    # A manifest without a target is an earlier release's, whose plugins must still build.
    manifest = folder / "Cargo.toml"
    manifest.write_text(re.sub(r"\ntarget = .*", "", manifest.read_text()))
    assert "warning: std does no I/O" in kit("build", folder).stderr
    run = Run(tmp_path, trainer={"max_steps": 1}, tracker={"use": folder / "rust-tracker.wasm"})
    assert "use the SDK's system, files and http" in run.train().stderr


CLOSED = {
    "python": """
import os, random, time, urllib.request
from roundpen_sdk import Scheduler, export, log

@export
class Closed(Scheduler):
    def start(self, plan, groups):
        log.warn(f"sees {time.time():.0f} {len(os.environ)}")
        for attempt in [lambda: open("a", "w"), lambda: urllib.request.urlopen("ORIGIN")]:
            try:
                attempt()
            except Exception:
                log.warn("was refused")

    def step(self, metric, groups):
        open("a", "w")
""",
    "js": """
import { Scheduler, log } from "./roundpen-sdk/scheduler.js";

export default class extends Scheduler {
  async start() {
    log.warn(`sees ${Date.now()} ${process.env.HOME?.length ?? 0}`);
  }
  async step() {
    await fetch("ORIGIN");
  }
}
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("lang", CLOSED)
def test_a_scheduler_stays_closed(tmp_path, lang):
    with ExitStack() as stack:
        server = start_service(stack)
        source = CLOSED[lang].replace("ORIGIN", server.origin)
        run = Run(tmp_path, scheduler={"use": build(scaffold(tmp_path, "scheduler", lang, source))})
        log = run.train(status=1, env=DIRECT).stderr
    assert "sees 0 0" in log and "a scheduler cannot use" in log and f"({SOURCES[lang]}:" in log
    assert lang == "js" or log.count("was refused") == 2
    assert server.seen == [] and not (run.out / "plugins").exists()

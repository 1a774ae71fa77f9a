"""`plugin new` and `plugin build`, and the tutorial: from nothing to a plugin in a run."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from components import KIT, kit
from harness import ROOT, Run, roundpen
from scaffolds import build, cargo_test, check, own_tests, scaffold
from test_sandbox_http import DIRECT, certificate

# Each test builds a component, and some wait for cargo's lock or compile an interpreter.
pytestmark = pytest.mark.timeout(1200)

LANGUAGES = ["rust", "python", "js", "ts"]
TUTORIAL = (ROOT / "docs/tracker-tutorial.md").read_text()


def all_but(slow):
    """Each script takes a minute to build, and TypeScript runs on JavaScript's engine."""
    return [pytest.param(lang, marks=[pytest.mark.slow] * (lang == slow)) for lang in LANGUAGES]


@pytest.mark.parametrize("kind", ["tracker", "hook", "scheduler"])
@pytest.mark.parametrize("lang", LANGUAGES[1:])
def test_a_new_script_passes_its_own_test_without_a_build(tmp_path, lang, kind):
    own_tests(scaffold(tmp_path, kind, lang), lang)


def built_and_checked(parent, kind, lang):
    folder = scaffold(parent, kind, lang)
    assert list(folder.glob("*/wit/*.wit")), "it carries the contract"
    plugin = build(folder)
    checks = check(plugin, "--strict")
    assert checks["state"]["verified"]
    if lang == "rust":
        cargo_test(folder)
    return plugin


@pytest.mark.parametrize("lang", all_but(slow="js"))
def test_a_new_tracker_follows_a_run(tmp_path, lang):
    tracker = {"use": built_and_checked(tmp_path, "tracker", lang), "config": {"prefix": "train/"}}
    run = Run(tmp_path, tracker=tracker, trainer={"ranks": 2})
    run.change(checkpoint={"every_n_steps": 3, "keep": 9}).train()
    run.train("--resume-from", run.out / "checkpoints" / run.checkpoints()[0])
    assert [record["step"] for record in run.journal() if record["kind"] == "rewind"] == [3]
    text = (run.out / f"plugins/{lang}-tracker/scalars.txt").read_text()
    rows = [line.split("\t") for line in text.splitlines()]
    losses = [(int(step), float(value)) for step, name, value in rows if name == "train/loss"]
    assert losses == run.scalars("train/loss") and len(losses) == 8
    assert all(name.startswith("train/") for _, name, _ in rows)


@pytest.mark.parametrize("lang", all_but(slow="ts"))
def test_a_new_hook_stops_a_run(tmp_path, lang):
    hook = {"use": built_and_checked(tmp_path, "hook", lang), "config": {"goal": 0.5}}
    run = Run(tmp_path, hook=hook, trainer={"max_epochs": 50})
    run.train()
    *before, last = run.values("train/loss")
    assert run.summary()["status"] == "stopped" and last < 0.5 <= min(before)
    assert run.summary()["metrics"]["train/lowest_loss"] == pytest.approx(last)


@pytest.mark.parametrize("lang", all_but(slow="ts"))
def test_a_new_scheduler_sets_rates_across_a_resume(tmp_path, lang):
    scheduler = {"use": built_and_checked(tmp_path, "scheduler", lang), "config": {"every": 3}}
    run = Run(tmp_path, scheduler=scheduler, trainer={"max_epochs": 1})
    run.train()
    run.change(trainer={"max_epochs": 2}).train("--resume")
    assert run.values("lr") == [0.01] * 3 + [0.005] * 3 + [0.0025] * 2
    refused = run.change(scheduler={"config": {"every": 0}}).train("--resume", status=2)
    assert "every is 0; give 1 or more" in refused.stderr
    assert lang == "rust" or re.search(r"1 or more \(plugin.(py|js|ts):\d+\)", refused.stderr)


def tutorial_code(language):
    [code] = re.findall(rf"```{language}\n(.*?)```", TUTORIAL, flags=re.DOTALL)
    return code


class Service(BaseHTTPRequestHandler):
    """Is busy at first, then keeps what is posted."""

    def do_POST(self):
        batch = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.asked.append((self.path, self.headers["authorization"]))
        is_busy = len(self.server.asked) == 1
        self.server.records += [] if is_busy else batch
        self.send_response(503 if is_busy else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("lang", ["python", "rust"])
def test_the_tutorials_tracker_posts_over_https_with_a_granted_token(tmp_path, lang):
    plugin = tmp_path / "webhook.wasm"
    if lang == "python":
        folder = ROOT / "examples/python-tracker"
        assert (folder / "plugin.py").read_text() == tutorial_code(lang)
    else:
        folder = scaffold(tmp_path, "tracker", lang, tutorial_code(lang))
        cargo_test(folder)
    kit("build", folder, "--output", plugin)
    assert all(rule["verified"] for rule in check(plugin).values())

    cert, context = certificate(tmp_path, "service")
    token = "token-that-must-not-leak"
    env = {**DIRECT, "SSL_CERT_FILE": str(cert), "WEBHOOK_TOKEN": token}
    with HTTPServer(("127.0.0.1", 0), Service) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.asked, server.records = [], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        origin = f"https://127.0.0.1:{server.server_port}"
        run = Run(tmp_path, tracker={"use": plugin, "config": {"url": origin}})
        try:
            assert f'http = ["{origin}"]' in run.train(status=2, env=env).stderr
            run.change(tracker={"grant": {"http": [origin], "env": ["WEBHOOK_TOKEN"]}})
            run.train(env=env)
        finally:
            server.shutdown()

    assert set(server.asked) == {(f"/runs/{run.journal()[0]['run_id']}", f"Bearer {token}")}
    posted = [(r["seq"], r["values"]) for r in server.records if "values" in r]
    assert posted == [(r["seq"], r["values"]) for r in run.journal() if r["kind"] == "scalars"]
    assert server.records[-1]["status"] == "finished"
    assert not any(token.encode() in f.read_bytes() for f in run.out.rglob("*") if f.is_file())


def test_without_its_rewind_the_tutorials_tracker_fails_as_the_tutorial_shows(tmp_path):
    source = re.sub(r" *Body::Rewind.*\n", "", tutorial_code("rust"))
    plugin = build(scaffold(tmp_path, "tracker", "rust", source))
    assert tutorial_code("text") in kit("check", plugin, "--only", "rewind", status=1).stdout


@pytest.mark.parametrize(
    ("lang", "command"),
    [("rust", "rustup"), ("python", "pip install componentize-py"), ("js", "npm install")],
)
def test_a_missing_toolchain_gets_the_command_that_installs_it(tmp_path, lang, command):
    kit("new", tmp_path / "mine", "--lang", lang)
    assert command in kit("build", tmp_path / "mine", env={"PATH": str(tmp_path)}, status=2).stderr


def test_bad_input_is_refused_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/README.md").write_text("mine")
    assert "exists already" in roundpen("plugin", "new", "mine", cwd=tmp_path, status=2).stderr
    assert (tmp_path / "mine/README.md").read_text() == "mine"
    assert "cannot name a plugin" in kit("new", "my plugin", cwd=tmp_path, status=2).stderr
    assert "holds no plugin" in kit("build", tmp_path / "mine", status=2).stderr
    assert "is no folder" in kit("build", tmp_path / "other", status=2).stderr


def test_source_that_does_not_compile_exits_1_with_the_compilers_message(tmp_path):
    folder = scaffold(tmp_path, "tracker", "rust", "use roundpen_sdk::Trakcer;\n")
    assert "src/lib.rs:1" in kit("build", folder, status=1).stderr
    assert not list(folder.glob("*.wasm"))


def test_the_second_binary_needs_no_libtorch():
    libraries = roundpen(KIT, program=("ldd",)).stdout
    assert "libc.so" in libraries and "torch" not in libraries

"""The check's mock server, its variables and its advice, and the retry of a hook's requests."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from components import component, kit
from harness import ROOT, Run
from scaffolds import build, check, scaffold
from test_sandbox_http import DIRECT

MANUAL = (ROOT / "docs/plugin-check.md").read_text()
SECRET = "a-real-token-of-the-author"


def requests_of(tmp_path, *flags, **options):
    file = tmp_path / "logs/requests.jsonl"
    check(component("service-tracker"), "--requests", file, *flags, **options)
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_the_manuals_routes_play_an_api_and_each_request_can_be_seen(tmp_path):
    [routes] = re.findall(r"```toml\n(.*?)```", MANUAL, flags=re.DOTALL)
    (tmp_path / "routes.toml").write_text(routes)
    flags = [
        "--config",
        "naming=search",
        "--config",
        "api=gzip",
        "--mock",
        tmp_path / "routes.toml",
    ]
    seen = requests_of(tmp_path, *flags, "--only", "one-run", "--only", "lost-answer")

    resumed = [request for request in seen if request["run"] == seen[-1]["run"]]
    assert {request["rule"] for request in resumed} == {"one-run"}
    [made] = [json.loads(r["answer"])["id"] for r in resumed if r["path"] == "/runs"]
    found = [json.loads(r["answer"])["runs"] for r in resumed if r["path"] == "/search"]
    assert found == [[], [{"id": made}]]
    rows = [request for request in resumed if request["path"] == f"/runs/{made}/rows"]
    assert rows[0]["headers"]["content-encoding"] == "gzip" and rows[0]["body"][0]["step"] == 400
    assert any(request["accepted"] and request["status"] is None for request in seen)


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ('{"path": "/"}', "write a list of routes"),
        ('[{}, {"pth": "/"}]', "route 2: unknown field `pth`"),
        ('[{"answer": "{{bdy.id}}"}]', 'did you mean "body"'),
        ('[{"status": 99}]', "give 200 to 599"),
        ("[", "line 1"),
    ],
)
def test_a_bad_script_is_refused_with_its_place(tmp_path, routes, message):
    (tmp_path / "routes.json").write_text(routes)
    said = kit("check", "mlflow", "--mock", tmp_path / "routes.json", status=2).stderr
    assert "routes.json" in said and message in said


def test_a_token_in_the_authors_shell_neither_fails_the_check_nor_reaches_the_plugin(tmp_path):
    # Masking would hide the real token too, so the server looks for it.
    routes = [{"if_saved": "{{headers.authorization}}", "status": 401}]
    routes += [{"save": {f"Bearer {SECRET}": True}}]
    (tmp_path / "routes.json").write_text(json.dumps(routes))
    flags = ["--mock", tmp_path / "routes.json", "--only", "call-order", "--only", "grants"]
    env = {"SERVICE_TOKEN": SECRET}
    assert {request["status"] for request in requests_of(tmp_path, *flags, env=env)} == {200}

    granted = requests_of(tmp_path, *flags, "--grant", "env=SERVICE_TOKEN", env=env, status=1)
    assert granted[1]["status"] == 401
    assert granted[1]["headers"]["authorization"] == "Bearer [SERVICE_TOKEN]"


def test_what_was_not_verified_is_said_and_can_fail_the_command():
    flags = [component("file-tracker"), "--config", "layout=scrambled", "--only", "records"]
    text = kit("check", *flags).stdout
    assert "NOT VERIFIED: the check cannot read values in its files" in text
    assert text.endswith("1 passed, 0 failed, 0 skipped; not fully verified: records\n")
    report = json.loads(kit("check", *flags, "--json", "--strict", status=1).stdout)
    assert (report["passed"], report["unverified"]) == (True, ["records"])


def test_a_released_tracker_passes():
    check(ROOT / "tests/fixtures/0.1.0/tracker.wasm", "--strict")


def test_the_scaffold_without_its_helpers_fails_for_the_rows_that_it_repeats(tmp_path):
    source = (ROOT / "host/kit/templates/rust/tracker.rs").read_text()
    source = source.replace('output::append("scalars.txt", at,', 'files::append("scalars.txt",')
    checks = check(build(scaffold(tmp_path, "tracker", "rust", source)), status=1)
    assert {name for name in checks if checks[name]["status"] == "failed"} == {"state", "rewind"}
    assert "2 times in scalars.txt" in checks["state"]["detail"]


def test_an_error_in_every_run_is_not_blamed_on_the_rule_that_met_it():
    checks = check(component("talking-hook"), "--config", "fault=always-fails", status=1)
    advice = {rule["fix"] for rule in checks.values() if rule["name"] != "call-order"} - {None}
    assert len(advice) == 1 and "fails in the same way in an ordinary run" in advice.pop()


MISSPELT = """
from roundpen_sdk import Hook, export

@export
class Misspelt(Hook):
    def on_event(self, event):
        event.metrc("train/loss")
"""

NEEDS_A_LENGTH = """
from roundpen_sdk import Scheduler, export

@export
class Linear(Scheduler):
    refuses: bool = False

    def start(self, plan, groups):
        if self.refuses and not plan.scheduler_steps:
            raise ValueError("the run has no length; set trainer.max_steps")
        self.length = max(plan.scheduler_steps, 1)

    def step(self, metric, groups):
        for group in groups:
            group.lr *= 1 - 1 / self.length
"""


@pytest.mark.timeout(1200)
def test_a_misspelt_name_gets_advice_about_names(tmp_path):
    checks = check(build(scaffold(tmp_path, "hook", "python", MISSPELT)), status=1)
    assert "AttributeError" in checks["declared-requests"]["detail"]
    failed = [rule for rule in checks.values() if rule["status"] == "failed"]
    assert all("a name that does not exist" in rule["fix"] for rule in failed)


@pytest.mark.timeout(1200)
def test_a_schedulers_type_error_is_no_refusal(tmp_path):
    plugin = build(scaffold(tmp_path, "scheduler", "python", NEEDS_A_LENGTH))
    outcome = check(plugin, status=1)["empty-run"]
    assert "in a run of unknown length" in outcome["detail"] and "TypeError" in outcome["detail"]
    assert "ValueError" in outcome["fix"]
    assert "it refuses" in check(plugin, "--config", "refuses=true")["empty-run"]["detail"]


@contextmanager
def hook_and_server(folder, statuses, fault=""):
    """A run of three epochs with a message after each, and the messages that its server was sent.

    The server answers with `statuses` and then with 200; None drops the connection.
    """
    statuses, messages = iter(statuses), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            messages.append(body["text"])
            if status := next(statuses, 200):
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}"
        hook = {"use": component("talking-hook"), "grant": {"http": [origin]}}
        hook["config"] = {"url": origin, "fault": fault}
        try:
            yield Run(folder, hook=hook, trainer={"max_epochs": 3}), messages
        finally:
            server.shutdown()


def epochs(*numbers):
    return [f"epoch {number} has ended" for number in numbers]


def test_a_hooks_request_is_repeated_while_the_server_is_busy_or_gone(tmp_path):
    with hook_and_server(tmp_path, [503, 200, None, 429], "dies-when-down") as (run, messages):
        run.train(env=DIRECT)
    assert messages == epochs(0, 0, 1, 1, 1, 2)


def test_a_long_outage_holds_training_up_once_and_a_refusal_is_not_repeated(tmp_path):
    with hook_and_server(tmp_path, [503] * 6 + [404]) as (run, messages):
        assert "a message is lost" in run.train(env=DIRECT).stderr
    assert messages == epochs(0, 0, 0, 0, 0, 1, 2)

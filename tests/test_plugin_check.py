"""`plugin check`, `inspect` and `list`."""

import json
from xml.etree import ElementTree

import pytest
from components import component, kit
from harness import ROOT, roundpen
from scaffolds import check
from test_check_suite import CARELESS
from test_sandbox_http import serve  # noqa: F401

BUNDLED = {
    manifest.parent.name: kind
    for kind in ["tracker", "hook", "scheduler"]
    for manifest in sorted(ROOT.glob(f"plugins/{kind}s/*/Cargo.toml"))
}

# What the plugin that breaks each rule must be told.
SHARED = {"configure": "a licence key is missing", "bad-config": "with every = 0"}
TOLD = {
    "tracker": SHARED
    | {
        "call-order": "before any record: saving",
        "empty-run": "there is no last step",
        "record-kinds": 'writing a "table" record',
        "non-finite": "with the value NaN",
        "unicode": "not a char boundary",
        "long-names": 'under the name "nnnn',
        "many-keys": "the service takes 1,000 metrics",
        "state": "step 400: train/loss",
        "rewind": "step 440: train/loss",
        "failed-run": "with the status failed: its files lack",
        "server-down": "step 400: train/loss",
        "limits": "memory limit",
        "grants": "../shared.txt",
    },
    "hook": SHARED
    | {
        "call-order": 'at validation-end, step 0: no metric "val/loss"',
        "empty-run": "at fit-end, step 0",
        "declared-requests": 'at batch-end, step 5, it makes the undeclared request "stop"',
        "non-finite": "with NaN",
        "unicode": "not a char boundary",
        "long-names": "longer than 4096",
        "many-keys": "room for 256 metrics",
        "state": 'reports [("seen", 4.0)], but after a resume it reports [("seen", 1.0)]',
        "no-op-handle": "but with a no-op handle it asks for []",
        "failed-run": "at failure, step 0",
        "limits": "log_rate",
        "grants": "tensors = true",
    },
    "scheduler": SHARED
    | {
        "call-order": "resuming at step 0",
        "empty-run": "in a run of unknown length",
        "finite-rates": "at step 2 it sets lr to -0.1",
        "repeatable": "when saved at each step",
        "state": "after a resume",
        "new-length": "resumed at step 40 for 120",
        "non-finite": "with a metric of NaN",
        "unicode": "not a char boundary",
        "limits": "memory limit",
    },
}
NEED_A_SERVER = {
    "tracker": {"server-down", "unreachable", "lost-answer", "one-run"},
    "hook": {"server-down", "ranks"},
    "scheduler": set(),
}
# The log rate is low, so that a plugin exceeds it on a loaded machine too.
LIMITS = ["--limit", "memory=32MiB", "--limit", "log_rate=5"]


@pytest.mark.parametrize("name", BUNDLED)
def test_every_bundled_plugin_passes(name):
    checks = check(name)
    unverified = {rule for rule, outcome in checks.items() if not outcome["verified"]}
    has_service = "https://example.org" in kit("inspect", name, "--json").stdout
    # After a resume the page has other numbers than after a straight run, but no void value.
    unverified -= {"rewind"} if name == "report" else set()
    # Nothing says whether these services keep one copy of a value that they get twice.
    unverified -= {"lost-answer"} if name in ("comet", "swanlab") else set()
    assert unverified == (set() if has_service else NEED_A_SERVER[BUNDLED[name]])


@pytest.mark.parametrize("kind", TOLD)
def test_without_its_fault_a_broken_plugin_passes_and_no_rule_lacks_one(kind):
    flags = ["--config", "url=https://example.org"] if kind == "tracker" else []
    checks = check(component(f"broken-{kind}"), *flags, *LIMITS)
    assert all(checks[rule]["verified"] for rule in TOLD[kind])
    assert set(checks) - set(TOLD[kind]) <= {rule for rule, _, _ in CARELESS.values()}


@pytest.mark.parametrize(("kind", "rule"), [(kind, rule) for kind in TOLD for rule in TOLD[kind]])
def test_each_rule_finds_its_fault_and_says_why(kind, rule):
    flags = ["--config", f"breaks={rule}", "--only", rule, *LIMITS]
    if rule == "server-down":
        flags += ["--config", "url=https://example.org"]
    [outcome] = check(component(f"broken-{kind}"), *flags, status=1).values()
    assert outcome["status"] == "failed" and outcome["fix"]
    assert TOLD[kind][rule] in outcome["detail"]


def test_the_report_reads_well_and_agrees_with_its_junit_file(tmp_path):
    file = tmp_path / "reports/junit.xml"
    flags = ["--config", "breaks=empty-run", "--junit", file]
    text = roundpen("plugin", "check", component("broken-hook"), *flags, status=1).stdout
    assert "FAIL  empty-run" in text and "fix: " in text and "14 passed, 1 failed" in text
    assert "index out of bounds" in text and "broken-hook/src/lib.rs:" in text

    suite = ElementTree.parse(file).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("17", "1")
    [failed] = suite.findall("testcase[failure]")
    assert failed.get("name") == "empty-run"
    assert "index out of bounds" in failed.find("failure").get("message")


def test_one_missed_deadline_ends_the_check():
    checks = check(component("broken-tracker"), "--config", "breaks=deadline", status=1)
    assert [rule for rule in checks if checks[rule]["status"] == "failed"] == ["call-order"]
    assert "Return from each call promptly" in checks["call-order"]["fix"]
    assert checks["grants"]["status"] == "skipped"


def test_an_origin_is_reached_only_if_the_author_grants_it(serve):  # noqa: F811
    server = serve()
    flags = [component("broken-tracker"), "--config", f"url={server.origin}", "--only", "grants"]
    assert f'http = ["{server.origin}"]' in check(*flags, status=1)["grants"]["detail"]
    assert server.seen == []
    check(*flags, "--grant", f"http={server.origin}")
    assert server.seen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cvs"], "no bundled plugin"),
        ([__file__], "not a WebAssembly component"),
        (["csv", "--only", "rewnd"], 'did you mean "rewind"'),
        (["csv", "--grant", "files"], "write http=ORIGIN"),
        (["csv", "--grant", "http=example.org"], "grant.http"),
        (["csv", "--service", "rewind"], "write rewind=false"),
        (["mlflow", "--mock", "missing.json"], "--mock missing.json"),
        (["csv", "--json", "--junit"], "give --junit a file"),
    ],
)
def test_bad_input_exits_2(arguments, message):
    assert message in kit("check", *arguments, status=2).stderr


def test_inspect_shows_what_a_plugin_is_and_asks_for():
    text = kit("inspect", "early-stopping").stdout
    for part in ["hook", "plugin API     0.1.1", "patience", "validation-end, may stop"]:
        assert part in text
    assert "http: the origin of url" in kit("inspect", "mlflow").stdout
    flags = ["--config", "kind=ReduceLROnPlateau", "--json"]
    found = json.loads(kit("inspect", "torch-lr", *flags).stdout)
    assert (found["kind"], found["default_monitor"]) == ("scheduler", "val/loss")


def test_list_shows_each_bundled_plugin_with_a_summary():
    rows = [line.split(maxsplit=2) for line in kit("list").stdout.splitlines()]
    assert {name: kind for name, kind, _ in rows} == BUNDLED


def test_the_check_plays_freezing_sums_checkpoints_and_scheduled_values():
    steering = [component("steering-hook"), "--config", "copy_checkpoints=true"]
    summing = [component("steering-hook"), "--config", "classes=3", "--grant", "tensors=true"]
    assert check(*summing)["state"]["verified"]
    assert check(*steering, "--grant", "checkpoints=true")["rewind"]["status"] == "passed"
    assert "checkpoints = true" in check(*steering, status=1)["grants"]["detail"]
    assert check("unfreeze")["state"]["verified"]
    assert check(component("values-scheduler"))["state"]["verified"]

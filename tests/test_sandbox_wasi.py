"""WASI's files and HTTP have the grants and limits of the contract's own."""

import json
from urllib.parse import quote

from components import component
from harness import Run
from test_sandbox_http import DIRECT, serve  # noqa: F401

SMALL_DISK = {"disk": "1MiB"}


def trained(folder, acts, limits, granted=()):
    """A run with one tracker for each act, and its output."""
    trackers = [
        {
            "use": component("wasi-tracker"),
            "name": name,
            "config": {"act": act},
            "grant": {"http": [server.origin for server in granted]},
            "limits": limits.get(name, {}),
        }
        for name, act in acts.items()
    ]
    run = Run(folder, trainer={"max_steps": 1, "tracker_wait": 150}, tracker=trackers)
    return run, run.train(env=DIRECT).stderr


def test_a_plugin_meets_the_same_limits(tmp_path, serve):  # noqa: F811
    server = serve()
    cases = {
        "fills-disk": ("fill-disk", SMALL_DISK, "limits.disk"),
        "hides": ("fill-removed-file", SMALL_DISK, "limits.disk"),
        "sparse": ("make-sparse-file", SMALL_DISK, "limits.disk"),
        "makes-files": ("make-empty-files", SMALL_DISK, "limits.disk"),
        "makes-folders": ("make-folders", SMALL_DISK, "limits.disk"),
        "hoards": ("hoard-files", {}, "128 open files"),
        "links": ("link", {}, "can make no link"),
        "climbs": ({"write": "../../escaped"}, {}, "leaves the plugin's folder"),
        "absolute": ({"write": str(tmp_path / "escaped")}, {}, "leaves the plugin's folder"),
        "trespasses": ({"write": "rank-1"}, {}, "keeps that name"),
        "peeks": ({"read": "a/../../../run.toml"}, {}, "leaves the plugin's folder"),
        "floods": ({"flood-body": server.origin}, {"transfer": "1MiB"}, "limits.transfer"),
        "waits": ({"await-unsent": server.origin}, {"call": "1s"}, "call limit of 1s"),
    }
    acts, limits, causes = ({name: case[i] for name, case in cases.items()} for i in range(3))
    run, _ = trained(tmp_path, acts, limits, [server])

    for delivery in run.summary()["trackers"]:
        assert causes.pop(delivery["name"]) in delivery["cause"], delivery
    assert not causes and not server.seen
    assert not list(tmp_path.rglob("escaped")) + list(tmp_path.rglob("copy"))
    assert 0 < (run.out / "plugins/fills-disk/flood").stat().st_size <= 1 << 20
    for name in ["makes-files", "makes-folders"]:
        assert 0 < len(list((run.out / "plugins" / name).iterdir())) <= 256


def test_files_and_http_are_closed_before_start(tmp_path, serve):  # noqa: F811
    server = serve()
    tracker = {"use": component("wasi-tracker"), "grant": {"http": [server.origin]}}
    for act in [{"write": "file"}, {"http": {"method": "GET", "url": server.origin}}]:
        run = Run(tmp_path, tracker=tracker | {"config": {"act": act, "early": True}})
        assert "cannot be used before start" in run.train(status=2, env=DIRECT).stderr
    assert not server.seen and not run.out.exists()


def test_only_granted_origins_are_reached_and_redirects_are_no_way_round(tmp_path, serve):  # noqa: F811
    first, second, ungranted = serve(), serve(), serve()
    post = {"method": "POST", "headers": [["Authorization", "Bearer t"]], "body": "sent"}

    def redirected(target):
        return post | {"url": f"{first.origin}/from?status=307&to={quote(target)}"}

    calls = {
        "plain": (post | {"url": f"{first.origin}/plain"}, 200),
        "missing": ({"url": f"{first.origin}/missing?status=404"}, 404),
        "across": (redirected(f"{second.origin}/across"), 200),
        "direct": ({"url": ungranted.origin}, "denied"),
        "disguised": ({"url": ungranted.origin.replace("//", f"//{first.origin[7:]}@")}, "denied"),
        "led-away": (redirected(ungranted.origin), "denied"),
        "host": ({"url": first.origin, "headers": [["Host", ungranted.origin[7:]]]}, "invalid"),
        "split": ({"url": first.origin, "headers": [["A", "b\r\nHost: c"]]}, "invalid"),
        "loop": ({"url": f"{first.origin}/loop"}, "invalid"),
        "large": ({"url": f"{first.origin}/large"}, "too-large"),
        "silent": ({"url": f"{first.origin}/silent"}, "timeout"),
    }
    acts = {name: {"http": {"method": "GET", **call}} for name, (call, _) in calls.items()}
    limits = {"large": {"transfer": "100KiB"}, "silent": {"call": "5s"}}
    run, output = trained(tmp_path, acts, limits, [first, second])

    for name, (_, expected) in calls.items():
        answer = json.loads((run.out / "plugins" / name / "answer.json").read_text())
        assert (answer.get("status") or answer["kind"]) == expected, name
        assert answer.get("body", "hello") == "hello"
    assert ungranted.seen == []
    assert output.count(f'grant = {{ http = ["{ungranted.origin}"] }}') == 3
    assert ("POST", "/plain", "Bearer t", b"sent") in first.seen
    assert second.seen == [("POST", "/across", None, b"sent")]

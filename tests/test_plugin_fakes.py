"""The fake hosts for pytest and `node --test`, and TypeScript's types, which must keep up."""

import json
import os
import re
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
import requests
from harness import ROOT
from roundpen_sdk import (
    Hook,
    HostError,
    Retry,
    Scheduler,
    Tensor,
    Tracker,
    files,
    http,
    log,
    request_replay,
    system,
    trackers,
)
from roundpen_sdk.fake import (
    Answer,
    FakeEvent,
    FakeHook,
    FakeHost,
    FakeScheduler,
    FakeTracker,
    Record,
    _event,
    _interfaces,
)
from scaffolds import own_tests, scaffold

ORIGIN = "https://service.test"


class Poster(Tracker):
    client: str = "sdk"

    def start(self, run):
        self.pending = []

    def scalars(self, at, values):
        self.pending.append([at.seq, at.step, values])

    def flush(self):
        batch, self.pending = self.pending, []
        headers = {"Authorization": os.environ["TOKEN"]}
        if self.client == "sdk":
            http.post(ORIGIN, json=batch, headers=headers).require_success()
        elif self.client == "requests":
            requests.post(ORIGIN, json=batch, headers=headers).raise_for_status()
        else:
            urllib.request.urlopen(
                urllib.request.Request(ORIGIN, json.dumps(batch).encode(), headers)
            )


@pytest.mark.parametrize("client", ["sdk", "requests", "urllib"])
def test_each_client_reaches_the_served_origin_and_retries(client):
    host, answers = FakeHost(), [None, Answer(503, headers={"Retry-After": "7"}), Answer()]
    host.grant_env("TOKEN", "secret")
    tracker = FakeTracker(Poster, {"client": client}, host)
    with pytest.raises(HostError, match="not granted"):
        tracker.scalars(1, {"loss": 0.5})

    host.serve(ORIGIN, lambda _: answers.pop(0))
    for pause in [None, 7]:
        with pytest.raises(Retry) as retry:
            tracker.scalars(1, {"loss": 0.5})
        assert retry.value.after == pause
    tracker.scalars(1, {"loss": 0.5})
    assert [sent.json() for sent in host.sent] == [[[2, 1, {"loss": 0.5}]]] * 3
    assert host.sent[0].headers["authorization"] == "secret"
    assert "TOKEN" not in os.environ and Path.cwd() != host.folder
    socket.socket().close()


class Rewriter(Tracker):
    def start(self, run):
        self.lines = open("lines", "a")  # noqa: SIM115

    def journal_start(self, at):
        self.lines.truncate(0)

    def scalars(self, at, values):
        self.lines.write(f"{at.step} ")

    def artifact(self, at, artifact):
        artifact.file.copy_to(artifact.name)
        log.warn("an artifact", once=True)

    def rewind(self, at, kept_seq):
        request_replay()

    def text(self, at, text):
        socket.socket()


def test_a_tracker_has_files_attachments_and_replays():
    tracker = FakeTracker(Rewriter)
    tracker.write(Record("artifact", 0, name="a/b", file=b"content"))
    for step in [1, 2, 3]:
        tracker.scalars(step, {"loss": 1})
    tracker.restart()
    tracker.rewind(2)
    assert files.read_text("lines") == "1 2 " and files.list() == ["a/", "lines"]
    assert (tracker.host.folder / "a/b").read_bytes() == b"content"
    assert tracker.host.logged[0] == ("warn", "an artifact")
    with pytest.raises(OSError, match="no sockets") as refusal:
        tracker.write(Record("text", 3, name="a", text="b"))
    assert "text" in [frame.name for frame in refusal.traceback]


class Counter(Hook):
    def configure(self):
        self.state = 0

    def subscriptions(self):
        return {"batch-end": ["report"]}

    def on_event(self, event):
        self.state += sum(event.tensor("input", "x").values)
        event.report("sum", self.state)
        trackers().log_text("note", event.kind)
        if event.step == 3:
            event.request("stop")


def test_a_hook_keeps_its_state_and_needs_its_grants_and_declarations():
    def event(step):
        return FakeEvent("batch-end", step, tensors={"input": {"x": Tensor("int64", [2], [1, 2])}})

    hook = FakeHook(Counter)
    assert hook.send(FakeEvent("fit-start")).requests == []
    with pytest.raises(HostError, match="grant_tensors"):
        hook.send(event(1))
    hook.host.grant_tensors()
    hook.send(event(1))
    hook.restart()
    assert hook.send(event(2)).reports == {"sum": (6, 1)}
    assert hook.host.tracked[1] == Record("text", 2, name="note", text="batch-end")
    with pytest.raises(AssertionError, match="stop is not declared"):
        hook.send(event(3))


class Archivist(Hook):
    def subscriptions(self):
        return {"epoch-end": ["freeze", "sum"]}

    def on_event(self, event):
        event.add_to_sum("seen", event.sum("seen"))
        event.add_to_sum("seen", [1, 1])
        for group in event.frozen_groups():
            event.unfreeze(group)
        for path, size in event.checkpoint_files(event.checkpoint).items():
            files.replace(path, event.read_checkpoint(event.checkpoint, path, 1, size))


def test_a_hook_sums_freezes_and_reads_checkpoints():
    hook = FakeHook(Archivist)
    saved = {"texts": {"checkpoint": "step-1"}, "checkpoint_files": {"a": b"abc"}}
    event = FakeEvent("epoch-end", frozen=["body"], sums={"seen": [1, 2]}, **saved)
    with pytest.raises(HostError, match="grant_checkpoints"):
        hook.send(event)
    hook.host.grant_checkpoints()
    outcome = hook.send(event)
    assert (outcome.added, outcome.frozen) == ({"seen": [2, 3]}, {"body": False})
    assert files.read("a") == b"bc"


class Linear(Scheduler):
    def start(self, plan, groups):
        self.decrement = groups[0].lr / plan.scheduler_steps

    def step(self, metric, groups):
        groups[0].lr -= self.decrement + system.now()
        if metric:
            files.list()


def test_a_scheduler_is_closed_and_its_rates_are_checked():
    scheduler = FakeScheduler(Linear, steps=2)
    assert [scheduler.step(), scheduler.step()] == [0.5, 0]
    with pytest.raises(AssertionError, match="set lr to -0.5"):
        scheduler.step()
    with pytest.raises(HostError, match="not offered"):
        scheduler.step(1.0)
    with pytest.raises(TypeError):
        FakeScheduler(Linear, steps=None)
    with pytest.raises(ValueError, match='unknown key "evry"'):
        FakeScheduler(Linear, {"evry": 1})


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return scaffold(tmp_path_factory.mktemp("fakes"), "tracker", "ts")


def test_the_same_in_typescript(project):
    shutil.copy(ROOT / "tests/probes/fakes.test.ts", project)
    own_tests(project, "ts")


def node(project, code):
    command = ["node", "--input-type=module", "--eval", code]
    return json.loads(subprocess.check_output(command, cwd=project, timeout=120))


def imported_functions():
    """Each (interface, resource or None, function) that a plugin can call."""
    wit = "".join(file.read_text() for file in sorted((ROOT / "wit").glob("*.wit")))
    imported = re.findall(r"^ +import ([\w-]+);", wit, flags=re.MULTILINE)
    interface = resource = None
    for indent, word, name in re.findall(
        r"^( *)(interface |resource |)([\w-]+)(?: \{|: func)", wit, re.MULTILINE
    ):
        if word == "interface ":
            interface = name
        elif word == "resource ":
            resource = name
        elif interface in imported:
            yield interface, resource if len(indent) > 4 else None, name


def test_the_fake_hosts_have_every_function_of_the_contract(project):
    def camel(name, first=str.lower):
        name = name.title().replace("-", "")
        return first(name[0]) + name[1:]

    functions = list(imported_functions())
    assert len(functions) > 50
    for interface, resource, name in functions:
        owner = {"event": _event.Event, "tracker-handle": _interfaces.Trackers}.get(resource)
        owner = owner or getattr(_interfaces, camel(resource or interface, str.upper))
        assert hasattr(owner, name.replace("-", "_")), f"Python's fake lacks {interface}.{name}"

    paths = [(i, r and camel(r, str.upper), camel(name)) for i, r, name in functions]
    code = f"""
        const missing = [];
        for (const [file, resource, name] of {json.dumps(paths)}) {{
          const module = await import(`./roundpen-sdk/fake/${{file}}.js`);
          if (!(resource ? module[resource].prototype : module)[name]) missing.push(`${{file}}.${{name}}`);
        }}
        console.log(JSON.stringify(missing));
    """
    assert node(project, code) == [], "JavaScript's fake lacks these"


# For the SDK's own use.
UNTYPED = {"constructor", "exportsOf", "inner"}


@pytest.mark.parametrize(
    "module", ["tracker", "hook", "scheduler", "files", "http", "log", "output", "system", "fake"]
)
def test_the_types_declare_what_javascript_has(module):
    def read(*files):
        return "".join((ROOT / "plugins/sdk-js" / file).read_text() for file in files)

    def exports(text):
        single = re.findall(
            r"^export (?:const|function|class|\* as) (\w+)", text, flags=re.MULTILINE
        )
        listed = re.findall(r"^export \{(.*?)\}", text, flags=re.MULTILINE)
        return {*single, *re.findall(r"(?:^|,) *(?!type )(\w+)", ",".join(listed))} - UNTYPED

    assert exports(read(f"{module}.js")) == exports(read(f"{module}.d.ts")) != set()

    # The classes that a module inherits from, or passes on.
    more = {"fake": ["fake/host.js"], "tracker": ["plugin.js"]}.get(module, [])
    classes = re.findall(
        r"^(?:export )?class .*?^\}", read(f"{module}.js", *more), flags=re.MULTILINE | re.DOTALL
    )
    member = r"^  (?:static |async |get |readonly )*+(\w+)[(<:? ]"
    declared = re.findall(member, read(f"{module}.d.ts", "plugin.d.ts"), flags=re.MULTILINE)
    assert set(re.findall(member, "\n".join(classes), flags=re.MULTILINE)) - UNTYPED <= set(
        declared
    )


def test_the_types_name_every_event_and_request():
    table = re.findall(r"/// \| (`.*?) \| (.*) \|", (ROOT / "wit/hook.wit").read_text())
    events, requests = (
        {*re.findall("`(.*?)`", "".join(column))} for column in zip(*table, strict=True)
    )
    types = (ROOT / "plugins/sdk-js/hook.d.ts").read_text()
    assert len(events) > 10 and events | requests <= set(re.findall(r'"([\w-]+)"', types))

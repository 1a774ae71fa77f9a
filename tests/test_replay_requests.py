"""A tracker asks for the journal again, and the bundled ones write their files anew from it."""

import base64
import json
import shutil
import signal

import pytest
from components import component
from harness import ROOT, Run, contents, roundpen, started
from journals import ARTIFACT, Journal, picture, resumed_run, scalars_of
from scaffolds import build, check, scaffold
from test_trackers import csv_scalars

REWRITING = ["csv", "dvclive", "report", "wandb"]


def steps(journal, numbers):
    for step in numbers:
        journal.add("scalars", step, values={"a": step})
    return journal


def calls(journal, *flags, asks, **options):
    """What tests/plugins/replaying-tracker was given in one command, and the answers to it."""
    journal.replay(component("replaying-tracker"), "--config", f"asks={asks}", *flags, **options)
    notes = journal.folder("replaying-tracker") / "calls.txt"
    text = notes.read_text().strip()
    notes.write_text("")
    return text


def files(folder):
    return {str(path.relative_to(folder)): data for path, data in contents(folder).items()}


def visible(folder):
    return {name: content for name, content in files(folder).items() if name[0] != "."}


def from_scratch(journal, tracker):
    journal.replay(tracker, "--name", "fresh", "--fresh")
    return files(journal.folder("fresh"))


def test_a_replay_leaves_out_void_records_and_those_of_other_trackers(tmp_path):
    journal = steps(Journal(tmp_path).add("text", 0, name="a", text="b", tracker="csv"), [1, 2, 3])
    assert calls(journal, asks=["rewind"]) == "1 3 4 5"
    steps(journal.rewind(3), [2])
    assert calls(journal, asks=["rewind"]) == "6 rewind=7 7 1 3 6 rewind=none 7"


def test_a_tracker_that_always_asks_comes_to_an_end(tmp_path):
    journal, asks = steps(Journal(tmp_path), [1]), ["start", "flush", "close"]
    assert calls(journal, asks=asks) == "start=0 1 2 flush=2 1 2 flush=none close=none"
    assert calls(steps(journal, [2]), asks=asks) == (
        "start=2 1 2 flush=none 3 flush=3 1 2 3 flush=none close=none"
    )
    assert calls(journal, asks=asks) == ""
    check(component("replaying-tracker"), "--config", f"asks={asks}")


def test_a_replay_outlives_a_crash_and_its_position_holds_no_secret(tmp_path):
    journal = steps(Journal(tmp_path), [1, 2])
    flags = ["--config", "traps=true", "--config", "keeps=MY_TOKEN", "--grant", "env=MY_TOKEN"]
    secret = {"env": {"MY_TOKEN": "hunter2-hunter2"}}
    assert calls(journal, *flags, asks=["flush"], status=1, **secret) == "1 2 3 flush=3"
    position = json.loads((tmp_path / "trackers/replaying-tracker.json").read_text())
    assert (position["seq"], position["newest_seq"]) == (0, 3)
    state = base64.b64decode(position["state"])
    assert b"hunter2" not in state and b"MY_TOKEN" in state
    assert calls(steps(journal, [3]), *flags[2:], asks=[], **secret) == "1 2 3 4"


def test_a_stored_position_goes_on_in_the_middle_of_a_replay(tmp_path):
    journal = steps(Journal(tmp_path), [1, 2, 3, 4])
    (tmp_path / "trackers").mkdir()
    stored = ROOT / "tests/formats/tracker-position-2.json"
    shutil.copy(stored, tmp_path / "trackers/replaying-tracker.json")
    assert calls(journal, asks=["flush"]) == "3 4 flush=none 5 flush=5 1 2 3 4 5 flush=none"


def test_a_resume_reuses_no_seq_that_a_tracker_took_before_its_replay(tmp_path):
    run = Run(tmp_path, tracker={"use": "csv"}, trainer={"max_steps": 2})
    run.train()
    file = run.out / "trackers/csv.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "seq": 0, "newest_seq": 500}))
    run.change(trainer={"max_steps": 4}).train("--resume")
    assert [record["seq"] for record in run.journal() if record["kind"] == "rewind"] == [501]


@pytest.mark.parametrize("tracker", REWRITING)
def test_a_resumed_run_gives_the_files_of_one_that_was_fed_afterwards(tmp_path, tracker):
    journal, _ = resumed_run(tmp_path, tracker)
    kept = journal.seq - 1
    journal.add("scalars", 6, values={"void": 99.0}).add("table", 6, name="v", columns=[], rows=[])
    journal.add_file("artifact", 6, b"void", name="plots/all.bin", size=4).replay(tracker)
    journal.rewind(kept).add("finish", 6, status="stopped").replay(tracker)
    assert files(journal.folder(tracker)) == from_scratch(journal, tracker)
    hidden = {name for name in files(journal.folder(tracker)) if name[0] == "."}
    assert hidden == {".last-seq"} | ({".images/7.png"} if tracker == "report" else set())


@pytest.mark.parametrize("tracker", ["dvclive", "report", "wandb"])
def test_a_replay_keeps_the_copies_of_deleted_media(tmp_path, tracker):
    journal, _ = resumed_run(tmp_path, tracker)
    before = set(files(journal.folder(tracker)))
    shutil.rmtree(tmp_path / "media")
    printed = journal.rewind(journal.seq - 1).replay(tracker).stderr
    after = files(journal.folder(tracker))
    assert (set(after), "left out" in printed) == (before, False)
    if tracker == "report":
        assert base64.b64encode(picture()) in after["report.html"]
    else:
        assert {picture(), ARTIFACT} <= set(after.values())


@pytest.mark.parametrize("tracker", REWRITING)
def test_the_old_files_stay_through_a_kill_during_a_replay(tmp_path, tracker):
    journal = steps(Journal(tmp_path).add("text", 0, name="a", text="b"), range(1, 60_001))
    journal.replay(tracker)
    before, position = visible(journal.folder(tracker)), tmp_path / f"trackers/{tracker}.json"
    journal.rewind(59_000).add("scalars", 58_999, values={"late": 1.0}).save()
    with started("replay", tmp_path, "--tracker", tracker) as process:
        while not 0 < json.loads(position.read_text())["seq"] < 50_000:
            assert process.poll() is None, "the replay ended before it could be killed"
        process.send_signal(signal.SIGSTOP)
    assert visible(journal.folder(tracker)) == before
    journal.replay(tracker)
    assert files(journal.folder(tracker)) == from_scratch(journal, tracker) != before
    if tracker == "csv":
        assert csv_scalars(journal.folder("csv")) == scalars_of(journal.records)


@pytest.mark.parametrize("tracker", REWRITING)
def test_files_that_are_ahead_of_the_saved_state_are_written_anew(tmp_path, tracker):
    journal, position = steps(Journal(tmp_path), [1, 2]), tmp_path / f"trackers/{tracker}.json"
    journal.replay(tracker)
    saved = position.read_bytes()
    steps(journal, [3]).add("text", 3, name="a", text="b").replay(tracker)
    position.write_bytes(saved)
    journal.replay(tracker)
    assert files(journal.folder(tracker)) == from_scratch(journal, tracker)


def test_csv_takes_over_the_ledger_and_position_of_release_0_1_0(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/0.1.0/out", tmp_path / "out")
    (out / "plugins/tracker").rename(out / "plugins/csv")
    (out / "trackers/tracker.json").rename(out / "trackers/csv.json")
    record = {"seq": 12, "kind": "scalars", "step": 6, "epoch": 1, "time": 1.0, "values": {"a": 2}}
    with (out / "journal.jsonl").open("a") as file:
        print(json.dumps(record), file=file)
    assert "csv: 1 records delivered" in roundpen("replay", out, "--tracker", "csv").stdout
    records = map(json.loads, (out / "journal.jsonl").read_text().splitlines())
    assert csv_scalars(out / "plugins/csv") == scalars_of(records)
    assert not (out / "plugins/csv/.ledger").exists()


SCRIPTS = {
    "python": """
from roundpen_sdk import Tracker, export, files, request_replay

@export
class Lines(Tracker):
    def journal_start(self, at):
        files.replace("lines.txt", "")

    def scalars(self, at, values):
        files.append("lines.txt", f"{at.step} ")

    def rewind(self, at, kept_seq):
        files.append("answers.txt", f"{request_replay() or 'none'} ")
""",
    "js": """
import { Tracker, files, requestReplay } from "./roundpen-sdk/tracker.js";

export default class extends Tracker {
  journalStart(at) {
    files.replace("lines.txt", "");
  }
  scalars(at, values) {
    files.append("lines.txt", `${at.step} `);
  }
  rewind(at, keptSeq) {
    files.append("answers.txt", `${requestReplay() ?? "none"} `);
  }
}
""",
}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("lang", SCRIPTS)
def test_a_script_asks_for_a_replay(tmp_path, lang):
    tracker = build(scaffold(tmp_path, "tracker", lang, SCRIPTS[lang]))
    journal = steps(Journal(tmp_path / "out"), [1, 2, 3])
    journal.replay(tracker, deadline=600)
    steps(journal.rewind(2), [2]).replay(tracker)
    assert files(journal.folder(tracker.stem)) == {"lines.txt": b"1 2 ", "answers.txt": b"6 none "}

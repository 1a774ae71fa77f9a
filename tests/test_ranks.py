"""The same plugin on every rank: tracker handles, requests, logging and failures."""

import csv
import json
import re
import signal
from collections import Counter

import pytest
from cues import cue, folder, scripted, wait_at_gate
from harness import Run, finish, free_port, is_gone, rank_processes, wait_for

TRACKERS = [{"use": "csv"}, {"use": "tensorboard"}]
# Seconds. Less than the launcher's longest wait for rank 0, a hook's limit and trainer.timeout.
PROMPTLY = 50


def probes(journal):
    """How often each kind of record came from the hook's `log-everything`."""
    return Counter(
        record["kind"]
        for record in journal
        if '"probe' in json.dumps(record) and "cues" not in json.dumps(record)
    )


def test_unguarded_calls_on_every_rank_give_one_run_and_one_record(tmp_path):
    run = Run(tmp_path, tracker=TRACKERS, hook=scripted(cue("batch-end", "log-everything", step=1)))
    run.train("--ranks", 2)
    kinds = ["scalars", "config", "text", "image", "histogram", "table", "artifact"]
    assert probes(run.journal()) == Counter(kinds)
    assert run.scalars("probe/rank") == [(1, 0)]
    assert len(list(run.out.rglob("*tfevents*"))) == len(list(run.out.rglob("metrics.csv"))) == 1
    assert [path.name for path in run.out.glob("journal*")] == ["journal.jsonl"]


def test_every_rank_gets_the_same_answers_from_its_handle(tmp_path):
    run = Run(tmp_path, tracker=TRACKERS, hook=scripted(cue("fit-start", "question-handle")))
    run.train("--ranks", 2)
    main, other = (json.loads((folder(run, rank) / "handle.json").read_text()) for rank in [0, 1])
    assert (main.pop("active"), other.pop("active")) == (True, False)
    assert main == other
    assert "tensorbord" in main["misspelt"] and "csv, tensorboard" in main["misspelt"]
    assert "needs 12" in main["malformed"]
    assert (main["id"], main["folder"]) == (run.journal()[0]["run_id"], str(run.out))


def test_all_ranks_gives_a_tracker_an_instance_on_each(tmp_path):
    trackers = [{"use": "csv", "all_ranks": True}, {"use": "tensorboard"}]
    run = Run(tmp_path, tracker=trackers, hook=scripted(cue("batch-end", "log-everything", step=1)))
    run.train("--ranks", 2)
    assert probes(run.journal("journal.rank-1.jsonl")) == probes(run.journal())
    for rank in [0, 1]:
        with (folder(run, rank, "csv") / "metrics.csv").open() as file:
            assert [
                float(row["probe/rank"]) for row in csv.DictReader(file) if row["probe/rank"]
            ] == [rank]
    assert len(list(run.out.rglob("*tfevents*"))) == 1


def said(stderr):
    return re.findall(r"says (\S+)", stderr)


def test_ordered_lines_come_in_rank_order_whoever_logs(tmp_path):
    hook = scripted(
        # Rank 0 is the last to speak, and the first to be shown.
        cue("batch-end", "sleep", seconds=0.3, rank=0, step=1),
        cue("batch-end", "log", how="ordered", text="says all-{rank}", step=1),
        cue("batch-end", "log", how="ordered", text="says alone-{rank}", step=3, rank=1),
        cue("fit-end", "log", how="ordered", text="says last-{rank}"),
    )
    stderr = Run(tmp_path, hook=hook).train("--ranks", 3).stderr
    assert said(stderr) == ["all-0", "all-1", "all-2", "alone-1", "last-0", "last-1", "last-2"]
    assert "[rank 1] scripted: says alone-1" in stderr


def test_ordered_lines_when_ranks_have_different_levels(tmp_path):
    run = Run(
        tmp_path, hook=scripted(cue("batch-end", "log", how="ordered", text="says {rank}", step=1))
    )
    env = {"WORLD_SIZE": "3", "MASTER_PORT": str(free_port())}
    with (
        run.start(env={**env, "RANK": "0"}) as main,
        run.start(env={**env, "RANK": "1", "ROUNDPEN_LOG": "warn"}) as quiet,
        run.start(env={**env, "RANK": "2", "ROUNDPEN_LOG": "debug"}) as talkative,
    ):
        assert [said(finish(rank).stderr) for rank in [main, quiet, talkative]] == [
            ["0", "2"],
            [],
            [],
        ]


def test_who_is_heard_and_how_often(tmp_path):
    hook = scripted(
        cue("fit-start", "log", text="says main-{rank}"),
        cue("fit-start", "log", how="all", text="says all-{rank}"),
        cue("fit-start", "log", how="error", text="says error-{rank}", rank=1),
        cue("batch-end", "log", how="once", text="says once"),
        cue("batch-end", "log", how="on-change", text="says epoch-{epoch}"),
    )
    run = Run(tmp_path, hook=hook)
    stderr = run.train("--ranks", 2).stderr
    assert sorted(said(stderr)) == [
        "all-0",
        "all-1",
        "epoch-0",
        "epoch-1",
        "error-1",
        "main-0",
        "once",
    ]
    assert (
        stderr.count("2 ranks on cpu, backend gloo, precision 32; 6 rows a rank, 12 rows an update")
        == 1
    )
    assert "says main-1" in (run.out / "logs" / "rank-1.log").read_text()
    assert said(run.train("--ranks", 2, "--out", tmp_path / "b", "--log-level", "off").stderr) == [
        "error-1"
    ]
    everyone = run.train("--ranks", 2, "--out", tmp_path / "c", "--log-ranks", "ordered").stderr
    assert [word for word in said(everyone) if word.startswith("main")] == ["main-0", "main-1"]


def test_one_plugins_level_leaves_the_rest_alone(tmp_path):
    def cues(name):
        return [
            cue("fit-start", "log", how=how, text=f"says {name}-{how}") for how in ["debug", "info"]
        ]

    run = Run(tmp_path, hook=[scripted(*cues(name), name=name) for name in "abc"])
    stderr = run.train(
        "--log-level", "plugin::b=warn", env={"ROUNDPEN_LOG": "plugin::a=debug"}
    ).stderr
    assert said(stderr) == ["a-debug", "a-info", "c-info"]
    assert "rows an update" in stderr


def test_compiling_is_logged_only_when_it_is_new(tmp_path):
    run = Run(tmp_path, tracker={"use": "csv"})
    env = {"ROUNDPEN_CACHE": str(tmp_path / "cache")}
    cold = run.train("--ranks", 2, env=env).stderr
    warm = run.train("--ranks", 2, "--out", tmp_path / "warm", env=env).stderr
    assert [len(re.findall("compiling plugin", stderr)) for stderr in [cold, warm]] == [1, 0]


def test_one_ranks_request_binds_all(tmp_path):
    hook = scripted(
        cue("batch-end", "request", what="save", rank=0, step=2),
        cue("batch-end", "request", what="stop", rank=1, step=3),
    )
    run = Run(tmp_path, hook=[hook, {"use": "event-log", "config": {"all_events": True}}])
    run.train("--ranks", 2)
    assert (run.summary()["status"], run.summary()["step"]) == ("stopped", 3)
    assert run.checkpoints() == ["step-00000002", "step-00000003"]
    main, other = ((folder(run, rank, "event-log") / "events.txt").read_text() for rank in [0, 1])
    assert main == other and "checkpoint-saved step-00000002" in other


def assert_recorded_as_failed(run, cause):
    assert run.summary()["status"] == "failed" and cause in run.summary()["error"]
    assert (run.journal()[-1]["kind"], run.journal()[-1]["status"]) == ("finish", "failed")
    assert [tracker["undelivered"] for tracker in run.summary()["trackers"]] == [0, 0]


def test_a_rank_that_fails_in_validation_ends_all(tmp_path):
    hook = scripted(
        cue("validation-batch", "wait", rank=1), cue("validation-batch", "fail", rank=1)
    )
    run = Run(tmp_path, hook=hook, tracker=TRACKERS)
    with run.start("--ranks", 2) as launcher:
        release = wait_at_gate(run, 1)
        ranks = rank_processes(launcher)
        release()
        stderr = finish(launcher, status=1, deadline=PROMPTLY).stderr
        assert len(ranks) == 2 and all(map(is_gone, ranks.values()))
    assert 'hook "scripted", rank 1, step 4: the script says to fail' in stderr
    assert_recorded_as_failed(run, "rank 1")
    assert run.weights("failed.safetensors")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_ends_all(tmp_path, victim):
    run = Run(
        tmp_path, hook=scripted(cue("batch-end", "wait", step=2, rank=victim)), tracker=TRACKERS
    )
    with run.start("--ranks", 2) as launcher:
        wait_at_gate(run, victim)
        ranks = rank_processes(launcher)
        ranks[victim].kill()
        stderr = finish(launcher, status=1, deadline=PROMPTLY).stderr
        assert all(map(is_gone, ranks.values()))
    assert f"rank {victim} was killed by SIGKILL" in stderr
    assert_recorded_as_failed(run, f"rank {victim}")


def test_ranks_die_with_their_launcher(tmp_path):
    run = Run(tmp_path, hook=scripted(cue("batch-end", "wait", step=2)))
    with run.start("--ranks", 2) as launcher:
        wait_at_gate(run)
        ranks = rank_processes(launcher)
        launcher.send_signal(signal.SIGKILL)
        assert len(ranks) == 2
        wait_for(lambda: all(map(is_gone, ranks.values())), deadline=PROMPTLY)

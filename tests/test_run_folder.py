"""No result and no history is lost, whatever happens to the run folder or the process."""

import fcntl
import json
import os
import shutil
import signal
import subprocess

import pytest
from cues import cue, folder, scripted, wait_at_gate
from harness import (
    BINARY,
    Run,
    assert_same_weights,
    blobs,
    contents,
    finish,
    rank_processes,
    roundpen,
    wait_for,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_resume import DROPOUT, csv_steps, steps

TRACKERS = [{"use": "csv"}, {"use": "tensorboard"}]


def board_steps(run):
    board = EventAccumulator(str(run.out / "plugins" / "tensorboard")).Reload()
    return [event.step for event in board.Scalars("train/loss")]


def test_a_finished_run_without_checkpoints_is_not_trained_over(tmp_path):
    run = Run(tmp_path)
    run.train()
    shutil.rmtree(run.out / "checkpoints")
    before = contents(run.out)
    assert "holds a finished run" in run.train("--resume", status=2).stderr
    assert contents(run.out) == before


@pytest.mark.parametrize("flags", [[], ["--ranks", 2, "--max-restarts", 1]])
def test_a_run_whose_folder_was_removed_writes_nothing_in_the_next_ones(tmp_path, flags):
    hooks = [scripted(cue("batch-end", "wait", step=3, rank=0)), {"use": "best-checkpoint"}]
    run = Run(tmp_path, hook=hooks, tracker=TRACKERS)
    with run.start(*flags) as first:
        wait_at_gate(run)
        # The hook holds its folder open, so the gate can still be opened once that has moved.
        moved = shutil.move(folder(run), tmp_path / "gate")
        os.killpg(first.pid, signal.SIGSTOP)
        shutil.rmtree(run.out)
        run.change(hook=[], seed=1).train()
        second = contents(run.out)
        (moved / "go").touch()
        os.killpg(first.pid, signal.SIGCONT)
        assert "was removed or moved during the run" in finish(first, status=1).stderr
    assert contents(run.out) == second


@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 1), (2, 3)])
def test_a_signal_cuts_a_long_validation_short(tmp_path, ranks, accumulate):
    def make(name):
        trainer = {"ranks": ranks, "accumulate_grad_batches": accumulate, "val_check_interval": 4}
        trainer |= {"precision": "16-mixed", "max_epochs": 1, "limit_train_batches": 6}
        data = {"batch_size": 6, "val": {"file": blobs(tmp_path / "val.safetensors", 6000)}}
        hooks = [scripted(cue("validation-batch", "wait", batch=3, rank=0)), {"use": "event-log"}]
        return Run(tmp_path / name, model=DROPOUT, trainer=trainer, data=data, hook=hooks)

    def events(run):
        return (run.out / "plugins/event-log/events.txt").read_text().splitlines()

    run, straight = make("run"), make("straight")
    with run.start() as process:
        release = wait_at_gate(run)
        (rank_processes(process).get(0) or process).send_signal(signal.SIGTERM)
        release()
        finish(process, status=75)
    assert sum(line.startswith("validation-batch") for line in events(run)) < 20
    assert run.checkpoints() == [f"step-{4 // accumulate:08}"]
    run.train("--resume")

    straight.change(hook={"use": "event-log"}).train()
    assert_same_weights(run.weights(), straight.weights())
    assert run.scalars("val/loss") == straight.scalars("val/loss") != []
    assert [line for line in events(run) if line != "fit-start"] == events(straight)[1:]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hangup_saves_and_stops_a_run_unless_it_is_under_nohup(tmp_path, ranks):
    def hang_up(name, program, status):
        hook = scripted(cue("batch-end", "wait", step=2, rank=0))
        run = Run(tmp_path / name, trainer={"ranks": ranks}, hook=hook)
        with run.start(program=program) as process:
            release = wait_at_gate(run)
            os.killpg(process.pid, signal.SIGHUP)
            release()
            finish(process, status)
        return run

    stopped = hang_up("stopped", ("env", "--default-signal=HUP", BINARY), status=75)
    assert stopped.checkpoints() in (["step-00000002"], ["step-00000003"])
    straight = hang_up("straight", ("nohup", BINARY), status=0)
    stopped.train("--resume")
    assert_same_weights(stopped.weights(), straight.weights())


def test_a_signal_is_heeded_though_nobody_reads_standard_error(tmp_path):
    run = Run(tmp_path, trainer={"max_epochs": -1})
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    process = subprocess.Popen([BINARY, "train", run.file], stderr=writer)
    try:
        wait_for(run.checkpoints)
        process.terminate()
        assert process.wait(60) == 75
    finally:
        process.kill()
        os.close(reader)
        os.close(writer)
    assert run.checkpoints()[-1] == f"step-{run.summary()['step']:08}"
    assert "told to stop" in (run.out / "logs" / "rank-0.log").read_text()


@pytest.mark.parametrize("damage", ["cut in half", "moved away"])
def test_history_that_the_journal_has_lost_stays_with_the_trackers(tmp_path, damage):
    run = Run(tmp_path, trainer=steps(20), tracker=TRACKERS)
    run.train()
    journal, sheet = run.out / "journal.jsonl", run.out / "plugins/csv/metrics.csv"
    run_id, before = run.summary()["run_id"], sheet.read_text()
    if damage == "cut in half":
        os.truncate(journal, journal.stat().st_size // 2)
    else:
        journal.unlink()
    for last, warnings in [(24, 1), (28, 0)]:
        stderr = run.train("--resume", "--set", f"trainer.max_steps={last}").stderr
        assert stderr.count("lacks records between steps") == warnings
        assert csv_steps(run) == board_steps(run) == list(range(1, last + 1))
        assert sheet.read_text().startswith(before) and run.summary()["run_id"] == run_id
    assert (run.out / "earlier/1-history/csv/metrics.csv").read_text() == before


def test_deleted_tracker_files_are_written_anew(tmp_path):
    run = Run(tmp_path, trainer=steps(8), tracker=[*TRACKERS, {"use": "trackio"}])
    run.train()
    shutil.rmtree(run.out / "plugins")
    run.train("--resume", "--set", "trainer.max_steps=10")
    assert csv_steps(run) == board_steps(run) == list(range(1, 11))
    lines = b"".join(contents(run.out / "plugins/trackio/inbox").values()).splitlines()
    logged = [row["step"] for row in map(json.loads, lines) if "train/loss" in row["metrics"]]
    assert sorted(logged) == list(range(1, 11))


def test_the_best_checkpoint_that_a_folder_names_is_in_it(tmp_path):
    def best(out):
        ranking = json.loads((out / "plugins/best-checkpoint/best.json").read_text())
        return out / "checkpoints" / ranking["best"][0]["checkpoint"]

    # The loss falls, so the first validation has the highest.
    hook = {"use": "best-checkpoint", "config": {"mode": "max"}}
    run = Run(tmp_path, trainer={"max_epochs": 3}, hook=hook)
    run.train()
    again = [
        "--resume-from",
        run.out / "checkpoints/step-00000012",
        "--set",
        "trainer.max_epochs=4",
    ]
    run.train(*again, "--out", tmp_path / "new")
    assert best(tmp_path / "new").name == best(run.out).name == "step-00000004"
    roundpen("eval", run.file, "--checkpoint", best(tmp_path / "new"))

    shutil.rmtree(best(run.out))
    assert "are gone: step-00000004" in run.train(*again).stderr
    assert best(run.out).is_dir()


def test_secrets_in_a_plugins_settings_reach_no_file(tmp_path):
    secrets = {"key": "hush-1", "auth": ["me", "hush-2"], "url": "https://h/p?token=hush-3&team=a"}
    hook = scripted(cue("fit-start", "count", **secrets))
    run = Run(tmp_path, hook=hook, tracker=[*TRACKERS, {"use": "report"}])
    assert "hush" not in run.train().stderr
    assert [path for path, content in contents(run.out).items() if b"hush" in content] == []
    assert "https://h/p?team=a" in (run.out / "run.toml").read_text()


def test_plugins_run_under_a_limit_on_address_space(tmp_path):
    run = Run(
        tmp_path,
        scheduler={"use": "warmup-decay"},
        hook={"use": "early-stopping"},
        tracker={"use": "csv"},
    )
    run.train(program=("prlimit", f"--as={4 << 30}", BINARY))
    assert csv_steps(run) == list(range(1, 9)) and run.values("lr")[:2] == [0, 0.01]

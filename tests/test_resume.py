"""A resumed run equals the straight one, whatever ended it."""

import csv
import os
import random
import resource
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from cues import cue, folder, scripted, wait_at_gate
from harness import Run, assert_same_weights, contents, finish, rank_processes, wait_for
from roundpen import export
from safetensors.numpy import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

DROPOUT = {"mlp": {"hidden": [16], "dropout": 0.3}}
COSINE = {"use": "torch-lr", "config": {"kind": "CosineAnnealingLR", "T_max": 50}}


def steps(count, **more):
    return {"max_epochs": None, "max_steps": count, **more}


def numbered_rows(path, rows=48):
    """A set whose first column is each row's number."""
    x = np.random.default_rng(0).normal(size=(rows, 8)).astype(np.float32)
    x[:, 0] = np.arange(rows)
    save_file({"x": x, "y": np.arange(rows) % 3}, path)
    return {"file": path}


def rows_seen(run, ranks):
    """Each (step, row) that any rank trained on."""
    files = [folder(run, rank) / "rows.txt" for rank in range(ranks)]
    return sorted(
        tuple(map(int, line.split()))
        for file in files
        if file.exists()
        for line in file.read_text().splitlines()
    )


def csv_steps(run):
    with (run.out / "plugins" / "csv" / "metrics.csv").open() as file:
        return [int(row["step"]) for row in csv.DictReader(file) if row["train/loss"]]


@pytest.mark.parametrize("ranks", [2, 3])
def test_resuming_from_every_checkpoint(tmp_path, ranks):
    plateau = {"kind": "ReduceLROnPlateau", "factor": 0.5, "patience": 0, "threshold": 0.5}
    run = Run(
        tmp_path,
        model=DROPOUT,
        data={"train": numbered_rows(tmp_path / "rows.safetensors")},
        trainer={"max_epochs": 3, "val_check_interval": 2, "ranks": ranks},
        checkpoint={"every_n_steps": 1, "keep": -1},
        scheduler={
            "use": "torch-lr",
            "interval": "validation",
            "monitor": "val/loss",
            "config": plateau,
        },
        hook=scripted(cue("batch-end", "dump-rows")),
    )
    run.train()
    straight, weights, rows = run.out, run.weights(), rows_seen(run, ranks)
    curves = {
        name: run.scalars(name) for name in ["lr", "train/loss", "val/loss", "train/loss_epoch"]
    }
    assert len(run.checkpoints()) == 12 and len(set(run.values("lr"))) > 2
    for step, name in enumerate(run.checkpoints(), 1):
        run.out = tmp_path / f"from-{step}"
        run.train("--resume-from", straight / "checkpoints" / name, "--out", run.out)
        assert_same_weights(run.weights(), weights)
        assert rows_seen(run, ranks) == [row for row in rows if row[0] > step]
        for metric, curve in curves.items():
            assert run.scalars(metric) == [point for point in curve if point[0] > step]


def test_a_killed_run_logs_each_step_once(tmp_path):
    trackers = [{"use": "csv"}, {"use": "tensorboard"}]
    hook = scripted(cue("batch-end", "wait", step=9, rank=0))
    run = Run(
        tmp_path,
        trainer=steps(10, ranks=2),
        checkpoint={"every_n_steps": 5},
        tracker=trackers,
        hook=hook,
    )
    with run.start():
        release = wait_at_gate(run)
        wait_for(
            lambda: (
                run.checkpoints()
                and (run.out / "plugins/csv/metrics.csv").exists()
                and 8 in csv_steps(run)
            )
        )
    release()
    run_id, last_seq = run.journal()[0]["run_id"], run.journal()[-1]["seq"]
    assert "at step 5" in run.train("--resume").stderr

    assert run.summary()["run_id"] == run_id
    assert [step for step, _ in run.scalars("train/loss")] == csv_steps(run) == list(range(1, 11))
    board = EventAccumulator(str(next(run.out.rglob("*tfevents*")).parent)).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 11))
    (rewind,) = (record for record in run.journal() if record["kind"] == "rewind")
    assert rewind["step"] == 5 and rewind["seq"] > last_seq
    side_files = [path for path in run.out.rglob("*.jsonl") if path.name != "journal.jsonl"]
    assert any('"step":8' in path.read_text() for path in side_files)


@pytest.mark.parametrize(
    ("target", "sent"),
    [
        (0, signal.SIGTERM),
        (1, signal.SIGTERM),
        (1, signal.SIGINT),
        ("launcher", signal.SIGUSR1),
        ("launcher", signal.SIGTERM),
    ],
)
@pytest.mark.parametrize("moment", ["batch-start", "checkpoint-saved"])
def test_a_signal_makes_all_ranks_save_at_one_boundary(tmp_path, target, sent, moment):
    gated = target if target != "launcher" else 0
    tables = {
        "model": DROPOUT,
        "trainer": steps(40, ranks=2),
        "checkpoint": {"every_n_steps": 2},
        "tracker": {"use": "csv"},
    }
    run = Run(tmp_path, hook=scripted(cue(moment, "wait", step=2, rank=gated)), **tables)
    with run.start() as launcher:
        release = wait_at_gate(run, gated)
        process = launcher if target == "launcher" else rank_processes(launcher)[target]
        for _ in range(1 if sent == signal.SIGINT else 2):
            process.send_signal(sent)
            time.sleep(0.2)
        release()
        finish(launcher, status=75)
    step = run.summary()["step"]
    assert run.summary()["status"] == "interrupted" and run.checkpoints()[-1] == f"step-{step:08}"
    assert csv_steps(run) == list(range(1, step + 1))
    assert step == 3 or (target == "launcher" and step < 40)
    if (target, sent) == (1, signal.SIGTERM):
        straight = Run(tmp_path / "straight", **tables)
        straight.train()
        run.train("--resume")
        assert_same_weights(run.weights(), straight.weights())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_quits_at_once(tmp_path, ranks):
    run = Run(tmp_path, hook=scripted(cue("batch-end", "wait", step=1)))
    with run.start("--ranks", ranks) as process:
        wait_at_gate(run)
        os.killpg(process.pid, signal.SIGINT)
        time.sleep(0.5)
        assert process.poll() is None
        os.killpg(process.pid, signal.SIGINT)
        # The hook would hold the run for 150 s.
        finish(process, status=130, deadline=60)


def test_a_save_that_runs_out_of_room_leaves_the_last_checkpoint_whole(tmp_path):
    tables = {
        "model": {"mlp": {"hidden": [4096]}},
        "trainer": steps(6, ranks=2),
        "checkpoint": {"every_n_steps": 2},
    }
    run = Run(tmp_path, hook=scripted(cue("batch-end", "wait", step=3, rank=0)), **tables)
    with run.start() as launcher:
        release = wait_at_gate(run)
        wait_for(run.checkpoints)
        # To the process, a limit on the size of files is a disk that fills up during the write.
        rank_processes(launcher)[0].rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        release()
        assert "cannot save checkpoint" in finish(launcher, status=1).stderr
    assert [path.name for path in (run.out / "checkpoints").iterdir()] == ["step-00000002"]
    assert "at step 2" in run.train("--resume").stderr
    straight = Run(tmp_path / "straight", **tables)
    straight.train()
    assert_same_weights(run.weights(), straight.weights())


def test_a_damaged_checkpoint_is_named_and_the_one_before_used(tmp_path):
    run = Run(tmp_path, model=DROPOUT, trainer={"ranks": 2})
    run.train()
    weights = run.weights()
    os.truncate(run.out / "checkpoints" / "step-00000008" / "optimizer.safetensors", 100)
    stderr = run.train("--resume").stderr
    assert stderr.count("step-00000008 is damaged") == 1 and "at step 4" in stderr
    assert_same_weights(run.weights(), weights)


@pytest.mark.parametrize("ranks", [1, 3])
def test_resuming_on_another_rank_count(tmp_path, ranks):
    run = Run(
        tmp_path,
        data={"train": numbered_rows(tmp_path / "rows.safetensors", 50)},
        trainer=steps(2),
        hook=scripted(cue("batch-end", "dump-rows"), cue("batch-end", "count")),
    )
    run.train("--ranks", 2)
    run.train("--ranks", ranks, "--resume", "--set", "trainer.max_steps=5")
    assert sorted(row for _, row in rows_seen(run, 3)) == list(range(50))
    # Each rank adds its number plus one a step to its own state; rank 2 starts from rank 0's.
    counts = [int((folder(run, rank) / "count.txt").read_text()) for rank in range(ranks)]
    assert counts == [2 + 3, 4 + 6, 2 + 9][:ranks]


def test_what_may_change_on_resume_and_what_may_not(tmp_path):
    tables = {"model": DROPOUT, "scheduler": COSINE}
    straight, run = (
        Run(tmp_path / "a", trainer=steps(10, ranks=2), **tables),
        Run(tmp_path / "b", trainer=steps(5, ranks=2), **tables),
    )
    straight.train()
    run.train()
    assert (
        "trainer.max_steps was 5 and is now 10"
        in run.change(trainer={"max_steps": 10}).train("--resume").stderr
    )
    assert_same_weights(run.weights(), straight.weights())
    for name in ["train/loss", "train/loss_epoch", "val/loss", "lr"]:
        assert run.scalars(name) == straight.scalars(name)

    run.change(
        trainer={"max_steps": 12}, scheduler={"config": {"kind": "ExponentialLR", "gamma": 0.5}}
    )
    assert (
        'scheduler.0.config.kind was "CosineAnnealingLR" and is now "ExponentialLR"'
        in run.train("--resume").stderr
    )
    assert run.values("lr")[10:] == pytest.approx([0.01 * 0.5**10, 0.01 * 0.5**11])
    run.change(trainer={"max_steps": 14, "accumulate_grad_batches": 2}, data={"batch_size": 6})
    assert "data.batch_size was 12 and is now 6" in run.train("--resume").stderr
    assert run.summary()["step"] == 14

    journal = run.journal()
    for change, expected in [
        ("data.batch_size=12", "data.batch_size was 6 and is now 12"),
        ("model.mlp.hidden=[8]", "model.mlp.hidden was [16] and is now [8]"),
    ]:
        assert expected in run.train("--resume", "--set", change, status=2).stderr
    assert run.journal() == journal


def test_a_changed_base_model_is_refused_before_the_folder_changes(tmp_path):
    class Adapted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base = torch.nn.Linear(8, 8).requires_grad_(False)
            self.head = torch.nn.Linear(8, 3)

        def forward(self, x, y):
            return {"loss": torch.nn.functional.cross_entropy(self.head(self.base(x)), y)}

    def write(name):
        model, batch = Adapted(), {"x": torch.zeros(2, 8), "y": torch.zeros(2, dtype=torch.long)}
        export(model, batch, tmp_path / f"{name}.pt2")
        weights = {key: value.numpy() for key, value in model.state_dict().items()}
        save_file(weights, tmp_path / f"{name}.safetensors")

    write("base")
    write("other")
    run = Run(tmp_path, model={"file": "base.pt2", "weights": "base.safetensors"})
    run.train()
    before = contents(run.out)
    older = ["--resume-from", run.out / "checkpoints" / "step-00000004"]
    for ranks, change, expected in [
        (1, "model.file=other.pt2", "SHA-256 was"),
        (2, "model.file=other.pt2", "SHA-256 was"),
        (1, "model.weights=other.safetensors", "frozen tensor base."),
    ]:
        assert expected in run.train(*older, "--ranks", ranks, "--set", change, status=2).stderr
        assert contents(run.out) == before
    weights = run.weights()
    run.train(*older)
    assert_same_weights(run.weights(), weights)


def test_twenty_kills_at_random_moments(tmp_path):
    tables = {
        "model": DROPOUT,
        "trainer": steps(400, ranks=2),
        "checkpoint": {"every_n_steps": 3},
        "scheduler": COSINE,
        "tracker": {"use": "csv"},
        # Slows the steps, so that no attempt can outrun its killer.
        "hook": scripted(cue("batch-end", "sleep", seconds=0.005)),
    }
    straight, run = Run(tmp_path / "a", **tables), Run(tmp_path / "b", **tables)
    straight.train()
    chance = random.Random(0)
    for _ in range(20):
        seen = max([record["seq"] for record in run.journal()], default=0)
        ahead = chance.randrange(-2, 16)
        with run.start("--resume") as launcher:
            # Some kills fall in the start-up or the rewind, the rest among steps and saves.
            wait_for(
                lambda goal=seen + ahead: (
                    goal <= max([record["seq"] for record in run.journal()], default=0)
                )
            )
            time.sleep(chance.random() * (1 if ahead <= 0 else 0.01))
            victims = [psutil.Process(launcher.pid), *rank_processes(launcher).values()]
            chance.choice(victims).kill()
    run.train("--resume")
    assert_same_weights(run.weights(), straight.weights())
    assert run.scalars("train/loss") == straight.scalars("train/loss")
    assert [step for step, _ in run.scalars("train/loss")] == csv_steps(run) == list(range(1, 401))

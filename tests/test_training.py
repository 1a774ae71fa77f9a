"""Training through the binary: the examples, rank counts, and the run folder."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from cues import cue, folder, scripted
from harness import BINARY, ROOT, Run, blobs, roundpen

FASHION = Path("/usr/share/datasets/fashion-mnist")


def test_the_quick_start_learns_digits(tmp_path):
    example = shutil.copytree(
        ROOT / "examples" / "digits", tmp_path / "digits", ignore=shutil.ignore_patterns("runs")
    )
    subprocess.run([sys.executable, example / "prepare.py"], check=True, timeout=180)
    result = roundpen("train", example / "run.toml")
    out = example / "runs" / "digits"
    summary = json.loads((out / "summary.json").read_text())
    assert summary["metrics"]["test/acc"] >= 0.95
    assert all(tracker["undelivered"] == 0 for tracker in summary["trackers"])
    assert f"the results are in {out}" in result.stderr
    assert "warning" not in result.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_fashion_mnist_example(tmp_path):
    assert FASHION.is_dir(), "install Debian's dataset-fashion-mnist"
    shutil.copy(ROOT / "examples" / "fashion-mnist" / "run.toml", tmp_path)
    (tmp_path / "data").symlink_to(FASHION)
    roundpen("train", tmp_path / "run.toml", "--out", tmp_path / "out", deadline=1500)
    assert (
        json.loads((tmp_path / "out" / "summary.json").read_text())["metrics"]["test/acc"] >= 0.88
    )


def test_the_rank_count_changes_no_loss_and_ranks_end_alike(tmp_path):
    losses = {}
    for ranks in [1, 2, 3]:
        run = Run(
            tmp_path / str(ranks),
            data={"batch_size": 11},
            trainer={"max_epochs": None, "max_steps": 20},
            hook=scripted(cue("fit-end", "dump-weights")),
        )
        run.train("--ranks", ranks)
        losses[ranks] = run.values("train/loss")
        assert (
            len({(folder(run, rank) / "weights.jsonl").read_text() for rank in range(ranks)}) == 1
        )
    assert len(losses[1]) == 20 and losses[1][-1] < losses[1][0] / 2
    assert losses[2] == pytest.approx(losses[1], abs=1e-5)
    assert losses[3] == pytest.approx(losses[1], abs=1e-5)


def test_the_run_folder(tmp_path):
    tracker = {"use": "csv"}
    run = Run(tmp_path, tracker=tracker, checkpoint={"every_n_steps": 2})
    run.train("--ranks", 2, "--set", "optimizer.lr=0.02", "--set", "name=my run")
    assert run.checkpoints() == ["step-00000004", "step-00000006", "step-00000008"]
    assert {
        "logs/rank-0.log",
        "logs/rank-1.log",
        "plugins/csv/metrics.csv",
        "model.safetensors",
    } <= {str(path.relative_to(run.out)) for path in run.out.rglob("*")}
    resolved = tomllib.loads((run.out / "run.toml").read_text())
    assert (resolved["name"], resolved["trainer"]["ranks"]) == ("my run", 2)
    assert run.scalars("lr") == [(step, 0.02) for step in range(1, 9)]
    summary = run.summary()
    assert (summary["status"], summary["step"]) == ("finished", 8)
    for name in ["train/loss", "train/loss_epoch", "val/loss", "val/acc"]:
        assert summary["metrics"][name] == run.values(name)[-1]
    assert run.values("perf/rows_per_second") and run.values("perf/memory_mib")
    numbers = [record["seq"] for record in run.journal()]
    assert numbers == sorted(set(numbers))

    # The stored settings are a run file that trains the same.
    roundpen("train", run.out / "run.toml", "--out", tmp_path / "again")
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (
        run.out / "model.safetensors"
    ).read_bytes()


def test_eval_repeats_the_runs_own_figures(tmp_path):
    sets = [
        {"file": blobs(tmp_path / f"{name}.safetensors", 7, seed), "name": name}
        for seed, name in enumerate("ab")
    ]
    run = Run(
        tmp_path, data={"val": sets, "test": {"file": blobs(tmp_path / "t.safetensors", 9, 5)}}
    )
    run.train()
    before = sorted(run.out.rglob("*"))
    trained = run.summary()["metrics"]
    for checkpoint, split, ranks, names in [
        (run.out / "checkpoints" / "step-00000008", "val", 2, ["val/a/loss", "val/b/acc"]),
        (run.out / "model.safetensors", "test", 1, ["test/loss", "test/acc"]),
        (run.out, "test", 1, ["test/loss"]),
    ]:
        result = roundpen(
            "eval",
            run.file,
            "--checkpoint",
            checkpoint,
            "--split",
            split,
            "--ranks",
            ranks,
            "--json",
        )
        metrics = json.loads(result.stdout)
        assert [metrics[name] for name in names] == pytest.approx(
            [trained[name] for name in names], abs=1e-6
        )
    assert sorted(run.out.rglob("*")) == before


def test_eval_and_predict_need_no_other_set_and_no_plugin(tmp_path):
    run = Run(tmp_path, data={"test": {"file": blobs(tmp_path / "t.safetensors", 9, 5)}})
    run.train()
    gone = {"use": "gone.wasm"}
    run.change(data={"val": {"file": "gone.npz"}}, hook={**gone, "name": "h"}, scheduler=gone)
    subject = [run.file, "--checkpoint", run.out, "--split"]
    metrics = json.loads(roundpen("eval", *subject, "test", "--json").stdout)
    assert metrics["test/loss"] == pytest.approx(run.summary()["metrics"]["test/loss"], abs=1e-6)
    roundpen("predict", *subject, "test", "--output", tmp_path / "rows.csv")
    assert len((tmp_path / "rows.csv").read_text().splitlines()) == 1 + 9
    assert "gone.npz" in roundpen("eval", *subject, "val", status=2).stderr
    # A set that is left out is still none to overwrite.
    run.change(data={"val": {"file": "blobs-val.safetensors"}})
    output = ["--output", tmp_path / "t.safetensors"]
    assert "own files" in roundpen("predict", *subject, "val", *output, status=2).stderr


def test_a_fast_dev_run_tries_everything_and_keeps_nothing(tmp_path):
    hook = scripted(cue("batch-end", "log", text="a batch"), cue("batch-end", "log-everything"))
    run = Run(tmp_path, hook=hook, tracker={"use": "csv"})
    stderr = run.train("--fast-dev-run", "--ranks", 2).stderr
    assert stderr.count("a batch") == 1 and "val/loss" in stderr
    assert run.train("--fast-dev-run=3").stderr.count("a batch") == 3
    assert not run.out.exists()


def test_the_profile_has_each_stage_and_plugin(tmp_path):
    run = Run(
        tmp_path,
        hook={"use": "event-log"},
        scheduler={"use": "warmup-decay"},
        tracker={"use": "csv"},
    )
    stderr = run.train("--profile", "--ranks", 2).stderr
    names = [
        "data",
        "forward",
        "backward",
        "communication",
        "optimizer",
        'hook "event-log"',
        'scheduler "warmup-decay"',
    ]
    for name in [*names, 'tracker "csv"']:
        assert re.search(f"^{name} +[0-9]", stderr, re.MULTILINE), stderr
    for rank in [0, 1]:
        events = json.loads((run.out / "profile" / f"trace.rank-{rank}.json").read_text())[
            "traceEvents"
        ]
        spans = [event for event in events if event["ph"] == "X"]
        assert {span["name"] for span in spans} >= set(names)
        assert sum(span["name"] == "forward" for span in spans) == 8
        assert all(span["pid"] == rank and span["ts"] >= 0 and span["dur"] >= 0 for span in spans)


def test_the_library_example_fits_a_line_from_uneven_streams(tmp_path):
    example = Path(BINARY).parent / "examples" / "library"
    result = roundpen(tmp_path / "out", 2, program=(example,))
    steps, validation, test = re.fullmatch(
        r"(\d+) steps; val/loss (\S+); test/loss (\S+)\n", result.stdout
    ).groups()
    assert int(steps) == 20 * 5 and float(validation) < 1e-6 and float(test) < 1e-6
    assert result.stderr.count("skipping a batch without rows") == 1
    assert (tmp_path / "out" / "journal.jsonl").read_text().count("y = 3x + 1") == 1

"""The loop's rules on two real ranks. host/core has the whole table of them, on fakes."""

import json

import numpy as np
import pytest
from cues import cue, folder, scripted
from harness import ROOT, Run, assert_same_weights, blobs
from safetensors.numpy import save_file

TRACES = {case["name"]: case for case in json.loads((ROOT / "tests/traces/loop.json").read_text())}


@pytest.mark.parametrize(
    "name",
    [
        "several-sets-with-sanity",
        "val-interval-count-with-accumulation",
        "val-across-epochs",
        "stop-before-min-steps-with-accumulation",
        "skip-epoch-steps-epoch-scheduler",
        "plateau-step-with-accumulation",
    ],
)
def test_events_match_lightnings(tmp_path, name):
    config = dict(TRACES[name]["config"])
    train = {"file": blobs(tmp_path / "train.safetensors", 4 * config.pop("train_batches"))}
    val = [
        {"file": blobs(tmp_path / f"{i}.safetensors", 4 * n)}
        for i, n in enumerate(config.pop("val_batches"))
    ]
    cues, tables = [], {"optimizer": {"kind": "sgd", "lr": config.pop("lr")}}
    if batch := config.pop("stop_at_batch", None):
        cues.append(cue("batch-end", "request", what="stop", rank=1, epoch=0, batch=batch - 1))
    if skip := config.pop("skip_epoch_at_batch", None):
        cues.append(
            cue("batch-start", "request", what="end-epoch", rank=1, epoch=skip[0], batch=skip[1])
        )
    if scheduler := config.pop("scheduler", None):
        tables["scheduler"] = {
            "use": "torch-lr",
            "interval": scheduler["interval"],
            "frequency": scheduler["frequency"],
        }
        tables["scheduler"]["config"] = {"kind": "ExponentialLR", "gamma": 0.5}
    if losses := config.pop("val_loss", None):
        cues.append(cue("validation-end", "report-in-turn", name="scripted", values=losses))
        plateau = {"kind": "ReduceLROnPlateau", "factor": 0.5, "patience": 0}
        tables["scheduler"] |= {"monitor": "scripted", "config": plateau}
    run = Run(
        tmp_path,
        data={"batch_size": 4, "train": train, "val": val},
        trainer={"max_epochs": None} | {key: value or 0 for key, value in config.items()},
        hook=[{"use": "event-log"}, scripted(*cues)],
        **tables,
    )
    run.train("--ranks", 2)
    for rank in [0, 1]:
        events = (folder(run, rank, "event-log") / "events.txt").read_text().splitlines()
        assert events == TRACES[name]["events"]


def test_reported_metrics_are_reduced_by_name(tmp_path):
    reports = [(0, "a", 1), (0, "b", 10), (1, "c", 5), (1, "a", 3)]
    cues = [
        cue("batch-end", "report", step=1, rank=rank, name=name, value=value)
        for rank, name, value in reports
    ]
    run = Run(tmp_path, hook=scripted(*cues))
    run.train("--ranks", 2)
    assert [run.scalars(name) for name in "abc"] == [[(1, 2)], [(1, 10)], [(1, 5)]]


def test_a_rank_without_rows_neither_hangs_nor_brings_nan(tmp_path):
    data = {
        "train": {"file": blobs(tmp_path / "train.safetensors", 13)},
        "val": [
            {"file": blobs(tmp_path / f"{rows}.safetensors", rows, 1), "name": str(rows)}
            for rows in [1, 5]
        ],
    }
    one, two = (Run(tmp_path / name, data=data) for name in ["one", "two"])
    one.train()
    two.train("--ranks", 2)
    assert two.summary()["metrics"] == pytest.approx(one.summary()["metrics"], abs=1e-5)
    assert np.isfinite(list(two.summary()["metrics"].values())).all()


def test_validation_inside_a_window_changes_no_weight(tmp_path):
    tables = {
        "model": {"mlp": {"hidden": [16], "dropout": 0.5}},
        "trainer": {"accumulate_grad_batches": 2, "val_check_interval": 1},
    }
    validated, plain = (
        Run(tmp_path / "a", **tables),
        Run(tmp_path / "b", data={"val": None}, **tables),
    )
    validated.train("--ranks", 2)
    plain.train("--ranks", 2)
    assert len(validated.scalars("val/loss")) == 8
    assert_same_weights(validated.weights(), plain.weights())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_plateau_cuts_after_the_fourth_flat_validation(tmp_path, ranks):
    run = Run(
        tmp_path,
        trainer={"max_epochs": 5, "limit_train_batches": 1},
        hook=scripted(cue("validation-end", "report", name="flat", value=1)),
        scheduler={
            "use": "torch-lr",
            "interval": "validation",
            "monitor": "flat",
            "config": {"kind": "ReduceLROnPlateau", "patience": 2},
        },
    )
    run.train("--ranks", ranks)
    assert run.values("lr") == pytest.approx([0.01] * 4 + [0.001])


@pytest.mark.parametrize("request_", ["stop", "end-epoch"])
def test_a_window_that_a_hook_cuts_short_is_reduced_and_applied(tmp_path, request_):
    trainer = {"max_epochs": 1, "accumulate_grad_batches": 4}
    hook = scripted(cue("batch-end", "request", what=request_, rank=1, batch=1))
    cut = Run(tmp_path / "cut", trainer=trainer, hook=hook)
    short = Run(tmp_path / "short", trainer={**trainer, "limit_train_batches": 2})
    cut.train("--ranks", 2)
    short.train("--ranks", 2)
    assert cut.summary()["step"] == 1
    assert_same_weights(cut.weights(), short.weights())


def test_a_missing_monitor_lists_the_metrics(tmp_path):
    scheduler = {
        "use": "torch-lr",
        "interval": "epoch",
        "monitor": "val/los",
        "config": {"kind": "ReduceLROnPlateau"},
    }
    strict = Run(tmp_path / "strict", scheduler=scheduler).train(status=1).stderr
    assert 'no metric "val/los"' in strict and "val/acc, val/loss" in strict
    lenient = (
        Run(tmp_path / "lenient", scheduler={**scheduler, "strict": False})
        .train("--ranks", 2)
        .stderr
    )
    assert lenient.count("warning") == 1


def test_float_targets_are_regressed(tmp_path):
    x = np.random.default_rng(0).normal(size=(96, 3)).astype(np.float32)
    save_file({"x": x, "y": x.sum(axis=1)}, tmp_path / "line.safetensors")
    run = Run(
        tmp_path,
        data={"train": {"file": "line.safetensors"}, "val": None},
        trainer={"max_epochs": 20},
    )
    run.train()
    losses = run.values("train/loss_epoch")
    assert losses[-1] < losses[0] / 20 and not run.values("train/acc")

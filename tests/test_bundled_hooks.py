"""The bundled hooks in real runs. Their rules have unit tests beside their code."""

import json
from itertools import pairwise

import numpy as np
import pytest
from harness import ROOT, Run, assert_same_weights, blobs
from PIL import Image
from safetensors.numpy import load_file, save_file

TENSORS = {"grant": {"tensors": True}}


def test_event_log_writes_lightnings_trace(tmp_path):
    cases = json.loads((ROOT / "tests/traces/loop.json").read_text())
    [case] = [case for case in cases if case["name"] == "sanity-two"]
    run = Run(
        tmp_path,
        data={"batch_size": 24, "val": {"file": blobs(tmp_path / "val.safetensors", 72)}},
        trainer={"max_epochs": 1, "num_sanity_val_steps": 2},
        optimizer={"lr": 0.5},
        hook={"use": "event-log"},
    )
    run.train()
    assert (run.out / "plugins/event-log/events.txt").read_text().splitlines() == case["events"]


def test_early_stopping_waits_its_patience_across_a_resume(tmp_path):
    hook = {"use": "early-stopping", "config": {"patience": 3, "min_delta": 100}}
    run = Run(tmp_path, hook=hook, trainer={"ranks": 2})
    run.train()
    printed = run.change(trainer={"max_epochs": 50}).train("--resume").stderr
    assert (run.summary()["status"], run.summary()["step"]) == ("stopped", 16)
    assert printed.count("has not improved") == 1


def test_early_stopping_follows_a_training_metric_by_epoch(tmp_path):
    config = {"monitor": "train/acc_epoch", "mode": "max", "stopping_threshold": -1}
    run = Run(tmp_path, hook={"use": "early-stopping", "config": config}, data={"val": None})
    run.train()
    assert (run.summary()["status"], run.summary()["step"]) == ("stopped", 4)


def test_best_checkpoint_spares_the_weights_as_they_were_scored(tmp_path):
    # The worst losses come first, and so would be the first to be deleted.
    hook = {"use": "best-checkpoint", "config": {"mode": "max", "top_k": 3}}
    trainer = {"max_epochs": 3, "val_check_interval": 3, "accumulate_grad_batches": 2}
    trainer |= {"check_val_every_n_epoch": 0}
    run = Run(tmp_path / "run", hook=hook, trainer=trainer, checkpoint={"keep": 1})
    run.train()
    best = json.loads((run.out / "plugins/best-checkpoint/best.json").read_text())["best"]
    scores = sorted(run.scalars("val/loss"), key=lambda point: -point[1])
    assert [(entry["step"], entry["value"]) for entry in best] == scores[:3]
    kept = {path.name for path in (run.out / "checkpoints").iterdir()}
    assert kept == {*(entry["checkpoint"] for entry in best), "step-00000006"}
    # Three batches are one update and half a window; six are three updates.
    assert [entry["step"] for entry in best[:2]] == [1, 3]
    for entry in best[:2]:
        short = Run(tmp_path / entry["checkpoint"], trainer={**trainer, "max_steps": entry["step"]})
        short.train()
        scored = run.weights(f"checkpoints/{entry['checkpoint']}/model.safetensors")
        assert_same_weights(scored, short.weights())


def test_spike_guard_skips_the_update_of_a_corrupt_batch(tmp_path):
    x = np.random.default_rng(0).normal(size=(12 * 30, 4)).astype(np.float32)
    y = x.sum(axis=1, keepdims=True)
    y[12 * 24 + 11] = 1e4
    save_file({"x": x, "y": y}, tmp_path / "spiky.safetensors")
    run = Run(
        tmp_path,
        data={"train": {"file": "spiky.safetensors"}, "val": None, "shuffle": False},
        trainer={"max_epochs": 1, "ranks": 2},
        checkpoint={"every_n_steps": 1, "keep": 30},
        hook={"use": "spike-guard"},
    )
    assert run.train().stderr.count("skipping update 25: the loss is") == 1
    weights = [run.weights(f"checkpoints/{name}/model.safetensors") for name in run.checkpoints()]
    same = [all((old[k] == new[k]).all() for k in old) for old, new in pairwise(weights)]
    assert [index + 2 for index, unchanged in enumerate(same) if unchanged] == [25]
    assert run.summary()["metrics"]["spike-guard/skipped"] == 1


def test_grad_stats_equal_what_plain_sgd_did_to_the_weights(tmp_path):
    hook = {"use": "grad-stats", "config": {"every_n_steps": 2, "bins": 4, "weights": True}}
    run = Run(
        tmp_path,
        trainer={"max_steps": 2},
        optimizer={"kind": "sgd", "lr": 1.0},
        checkpoint={"every_n_steps": 1},
        hook={**hook, **TENSORS},
    )
    run.train()
    before, after = run.weights("checkpoints/step-00000001/model.safetensors"), run.weights()
    gradients = {k: before[k] - after[k] for k in before if (before[k] != after[k]).any()}
    histograms = {r["name"]: r for r in run.journal() if r["kind"] == "histogram"}
    assert len(histograms) == 2 * len(gradients) == 8

    def close(value):
        return [(2, pytest.approx(float(value), rel=1e-4))]

    for name, gradient in gradients.items():
        assert run.scalars(f"grad/norm/{name}") == close(np.linalg.norm(gradient))
        assert run.scalars(f"weight/norm/{name}") == close(np.linalg.norm(before[name]))
        counts, edges = np.histogram(before[name].astype(np.float64), bins=4)
        logged = histograms[f"weight/{name}"]
        assert (logged["counts"], logged["edges"]) == (list(counts), pytest.approx(list(edges)))
    assert run.scalars("grad/norm") == close(sum((g**2).sum() for g in gradients.values()) ** 0.5)
    assert "tensors" in Run(tmp_path / "ungranted", hook=hook).train(status=2).stderr


def test_sample_images_logs_once_though_every_rank_calls(tmp_path):
    x = np.arange(13 * 12, dtype=np.uint8).reshape(13, 3, 2, 2)
    save_file({"x": x, "y": np.arange(13) % 2}, tmp_path / "images.safetensors")
    hook = {"use": "sample-images", "config": {"count": 2, "every_n_steps": 1}, **TENSORS}
    data = {"train": {"file": "images.safetensors"}, "val": None, "shuffle": False}
    # The last batch has one row, which leaves a rank without any.
    run = Run(tmp_path, data=data, trainer={"max_epochs": 1, "ranks": 2}, hook=hook)
    run.train()
    images = [record for record in run.journal() if record["kind"] == "image"]
    assert [(image["step"], image["name"]) for image in images] == [
        (s, "samples/x") for s in (1, 2)
    ]
    grid = np.asarray(Image.open(run.out / images[0]["file"]))
    rows = load_file(tmp_path / "images.safetensors")["x"].transpose(0, 2, 3, 1)
    assert grid.shape == (2, 5, 3)
    assert (grid[:, :2] == rows[0]).all() and (grid[:, 3:] == rows[1]).all()

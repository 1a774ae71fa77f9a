"""A step's result is read late unless someone looks at it, and that changes nothing."""

import copy
import random

import numpy as np
import pytest
import torch
from cues import cue, scripted
from harness import Run, assert_same_weights
from roundpen import export
from safetensors.torch import save_file
from torch import nn

HALVING = {"use": "torch-lr", "config": {"kind": "ExponentialLR", "gamma": 0.5}}
EVENTS = ["batch-start", "before-update", "batch-end", "epoch-end", "checkpoint-saved", "failure"]


class Masked(nn.Module):
    """Without any label its loss and its gradient are NaN."""

    def __init__(self, normalises):
        super().__init__()
        normalisation = nn.BatchNorm1d(4) if normalises else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(3, 4), normalisation, nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x, y):
        counts = y >= 0
        errors = (self.layers(x)[:, 0] - y).square() * counts
        return {"loss": (errors / counts.sum()).sum(), "weight": counts.sum()}


def masked_data():
    """In batches of 4: the second has no label, and half of the fourth has none."""
    torch.manual_seed(0)
    data = {"x": torch.randn(32, 3), "y": torch.rand(32)}
    data["y"][[4, 5, 6, 7, 12, 13]] = -1
    return data


def run_of(folder, model_file, data, **tables):
    sets = {"train": {"file": "data.safetensors"}, "val": None, "shuffle": False, "batch_size": 4}
    run = Run(folder, model={"file": model_file}, data=sets, scheduler=HALVING).change(**tables)
    save_file(data, run.folder / "data.safetensors")
    return run


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("masked"), masked_data()
    models = {"plain": Masked(False), "normalised": Masked(True)}
    return {name: (m, export(m, data, folder / f"{name}.pt2")) for name, m in models.items()}


@pytest.mark.parametrize(("ranks", "log_every"), [(1, 1), (1, 4), (2, 4)])
def test_a_batch_without_labels_moves_no_scheduler(tmp_path, exported, ranks, log_every):
    (model, file), data = exported["plain"], masked_data()
    trainer = {"ranks": ranks, "log_every_n_steps": log_every, "max_epochs": 1}
    run = run_of(tmp_path, file, data, trainer=trainer, optimizer={"kind": "sgd", "lr": 1.0})
    run.train()
    assert dict(run.scalars("lr"))[4] == 0.25

    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for x, y in zip(data["x"].split(4), data["y"].split(4), strict=True):
        if (y >= 0).any():
            optimizer.zero_grad()
            model(x, y)["loss"].backward()
            optimizer.step()
            scheduler.step()
    for name, weight in model.state_dict().items():
        np.testing.assert_allclose(run.weights()[name], weight, atol=1e-5, err_msg=name)


def test_a_dataset_without_any_label_is_an_error(tmp_path, exported):
    data = {**masked_data(), "y": torch.full([32], -1.0)}
    run = run_of(tmp_path, exported["plain"][1], data, trainer={"max_epochs": 1000})
    assert "all labels are masked" in run.train(status=1).stderr
    assert run.summary()["step"] == 8 and not (run.out / "model.safetensors").exists()


@pytest.mark.parametrize("seed", range(6))
def test_no_logging_interval_or_subscriber_changes_a_weight_or_a_rate(tmp_path, exported, seed):
    choose, data = random.Random(seed), masked_data()
    data["x"][choose.randrange(16, 32)] = torch.nan
    trainer = {
        "ranks": 1 + seed % 2,
        "precision": ["32", "16-mixed", "bf16-mixed"][seed % 3],
        "accumulate_grad_batches": choose.choice([1, 2]),
        "gradient_clip_val": choose.choice([0, 0.5]),
        "on_non_finite": "skip",
        "max_epochs": 3,
    }
    watched, quiet, other = (
        run_of(tmp_path / name, exported["normalised"][1], data, trainer=trainer)
        for name in ["watched", "quiet", "other"]
    )
    for run, log_every, events in [
        (watched, 1, EVENTS),
        (quiet, 1000, []),
        (other, choose.randint(2, 5), choose.sample(EVENTS, 2)),
    ]:
        hook = scripted(*(cue(event, "wait", step=10**6) for event in events))
        run.change(trainer={"log_every_n_steps": log_every}, hook=[hook] if events else []).train()
        assert_same_weights(run.weights(), watched.weights())
        assert set(run.scalars("lr")) <= set(watched.scalars("lr"))
        assert run.scalars("train/loss_epoch") == watched.scalars("train/loss_epoch")
    assert all(np.isfinite(weight).all() for weight in quiet.weights().values())
    assert quiet.summary()["metrics"]["lr"] == watched.values("lr")[-1] < 0.01


def test_a_hook_sees_the_loss_of_a_step_that_is_not_logged(tmp_path):
    hook = {"use": "early-stopping", "config": {"monitor": "train/loss", "stopping_threshold": 99}}
    run = Run(tmp_path, trainer={"log_every_n_steps": 50}, hook=hook)
    run.train()
    assert (run.summary()["status"], run.summary()["step"]) == ("stopped", 4)


@pytest.mark.parametrize(("ranks", "log_every"), [(1, 1), (1, 50), (2, 50)])
def test_a_nan_ends_the_run_at_its_own_step(tmp_path, exported, ranks, log_every):
    data = masked_data()
    data["x"][9] = torch.nan
    trainer = {"ranks": ranks, "log_every_n_steps": log_every}
    run = run_of(tmp_path, exported["plain"][1], data, trainer=trainer)
    assert "step 3: the loss or a gradient is NaN" in run.train(status=1).stderr
    assert run.summary()["step"] == 2
    assert all(np.isfinite(weight).all() for weight in run.weights("failed.safetensors").values())


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 1, sparse=True)

    def forward(self, x, y):
        counts = y >= 0
        errors = (self.table(x)[:, 0] - y).square() * counts
        return {"loss": errors.sum() / counts.sum(), "weight": counts.sum()}


@pytest.mark.parametrize("ranks", [1, 2])
def test_sparse_gradients_accumulate_under_the_models_own_weight(tmp_path, ranks):
    data, model = {**masked_data(), "x": torch.arange(32) % 5}, Sparse()
    run = run_of(tmp_path, export(model, data, tmp_path / "model.pt2"), data, scheduler=[])
    trainer = {"accumulate_grad_batches": 8, "max_epochs": 1, "ranks": ranks}
    run.change(trainer=trainer, optimizer={"kind": "sgd", "lr": 1.0}).train()
    model(**data)["loss"].backward()
    expected = model.table.weight.detach() - model.table.weight.grad.to_dense()
    np.testing.assert_allclose(run.weights()["table.weight"], expected, atol=1e-6)

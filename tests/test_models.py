"""Exported models train as they do in eager PyTorch."""

import fcntl
import os
from typing import NamedTuple

import models
import pytest
import roundpen
import torch
from harness import Run, assert_same_weights
from safetensors.torch import load_file, save_file

STEPS, BATCH, VALIDATION_ROWS = 20, 8, 9
SGD = {"lr": 0.1, "momentum": 0.5}
FAMILIES = ["gpt2", "llama", "bert", "resnet", "lstm"]


class Expected(NamedTuple):
    losses: list
    validation_loss: float
    weights: dict


def rows(data, start, end):
    return {name: tensor[start:end].clone() for name, tensor in data.items()}


def eager(case, autocast=False):
    """Plain PyTorch over the same batches."""
    model, losses = case.model.train(), []
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for step in range(STEPS):
        start = step * BATCH % models.ROWS
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**rows(case.data, start, start + BATCH))["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        validation_loss = model.eval()(**rows(case.data, 0, VALIDATION_ROWS))["loss"].item()
    return Expected(losses, validation_loss, model.state_dict())._asdict()


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """Gives a model's folder, with its archive, data and eager results, made once for all workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder_of(name):
        folder = base / f"exported-{name}"
        folder.mkdir(exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "expected.pt").exists():
                torch.set_num_threads(1)
                case = models.build(name)
                save_file(case.data, folder / "train.safetensors")
                # Its last batch has one row, which leaves a second rank none.
                save_file(rows(case.data, 0, VALIDATION_ROWS), folder / "val.safetensors")
                # One row, and shorter than the data where the length is dynamic.
                example = rows(case.data, 0, 1)
                if case.dynamic:
                    example = {k: v[:, :5] if v.dim() == 2 else v for k, v in example.items()}
                roundpen.export(case.model, example, folder / "model.pt2", dynamic=case.dynamic)
                torch.save(eager(case), folder / "expected.pt")
        return folder

    return folder_of


def run_of(folder, tmp_path, **trainer):
    run = Run(
        tmp_path,
        model={"file": folder / "model.pt2"},
        data={
            "batch_size": BATCH,
            "shuffle": False,
            "train": {"file": folder / "train.safetensors"},
            "val": {"file": folder / "val.safetensors"},
        },
        trainer={"max_epochs": STEPS * BATCH // models.ROWS, **trainer},
        optimizer={"kind": "sgd", **SGD},
    )
    return run, Expected(**torch.load(folder / "expected.pt"))


def loaded_back(name, run):
    model = models.build(name).model
    model.load_state_dict(load_file(run.out / "model.safetensors"), strict=True)
    return model


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 1) for name in [*FAMILIES, "oddities"]]
    + [(name, 2) for name in FAMILIES if name != "resnet"],
)
def test_losses_and_weights_are_eager_pytorchs(prepared, tmp_path, name, ranks):
    run, expected = run_of(prepared(name), tmp_path, ranks=ranks)
    assert "warning" not in run.train().stderr.lower()
    assert run.values("train/loss") == pytest.approx(expected.losses, abs=1e-4)
    assert run.values("val/loss")[-1] == pytest.approx(expected.validation_loss, abs=1e-4)
    weights = loaded_back(name, run).state_dict()
    torch.testing.assert_close(weights, expected.weights, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [*FAMILIES, "oddities"])
def test_bf16_mixed_follows_full_precision(prepared, tmp_path, name):
    run, expected = run_of(prepared(name), tmp_path, precision="bf16-mixed")
    run.train()
    losses = run.values("train/loss")
    assert losses == pytest.approx(expected.losses, abs=0.15)
    assert losses != pytest.approx(expected.losses, abs=1e-6), "autocast had no effect"
    if name == "oddities":
        assert max(run.values("train/rounding")) < 1e-5, "a region without autocast had it"


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_bf16_mixed_gives_the_losses_of_eager_autocast(prepared, tmp_path, name):
    run, _ = run_of(prepared(name), tmp_path, precision="bf16-mixed")
    run.train()
    losses = eager(models.build(name), autocast=True)["losses"]
    assert run.values("train/loss")[0] == pytest.approx(losses[0], abs=1e-6)
    assert run.values("train/loss") == pytest.approx(losses, abs=2e-3)


def test_batch_norm_validates_on_two_ranks_with_the_saved_statistics(prepared, tmp_path):
    run, _ = run_of(prepared("resnet"), tmp_path, ranks=2)
    run.train()
    batch = load_file(prepared("resnet") / "val.safetensors")
    loss = loaded_back("resnet", run).eval()(**batch).loss.item()
    assert run.values("val/loss")[-1] == pytest.approx(loss, abs=1e-5)


def test_frozen_and_unused_parameters_stay_on_two_ranks(prepared, tmp_path):
    run, expected = run_of(prepared("oddities"), tmp_path, ranks=2)
    run.train()
    assert run.values("train/loss") == pytest.approx(expected.losses, abs=1e-4)
    before, after = models.build("oddities").model.state_dict(), run.weights()
    changed = {name for name in before if (before[name].numpy() != after[name]).any()}
    assert changed == {"first.weight", "first.bias", "tied.weight", "tied.bias", "seen"}


def test_resume_restores_buffers_that_are_not_in_the_state_dict(prepared, tmp_path):
    straight, _ = run_of(prepared("oddities"), tmp_path / "straight")
    resumed, _ = run_of(prepared("oddities"), tmp_path / "resumed")
    straight.train()
    resumed.train("--set", "trainer.max_epochs=2")
    resumed.train("--resume")
    assert resumed.values("train/loss") == straight.values("train/loss")
    assert_same_weights(resumed.weights(), straight.weights())


@pytest.mark.parametrize("name", ["llama", "bert", "lstm"])
def test_batches_of_one_row_and_another_length(prepared, tmp_path, name):
    case = models.build(name)
    data = {k: v[:3, :2].clone() if v.dim() == 2 else v[:3].clone() for k, v in case.data.items()}
    save_file(data, tmp_path / "short.safetensors")
    run, _ = run_of(prepared(name), tmp_path, max_epochs=1)
    run.change(data={"batch_size": 1, "train": {"file": "short.safetensors"}}, optimizer={"lr": 0})
    run.train()
    losses = [case.model(**rows(data, i, i + 1))["loss"].item() for i in range(3)]
    assert run.values("train/loss") == pytest.approx(losses, abs=1e-5)

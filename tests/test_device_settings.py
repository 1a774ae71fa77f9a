"""What is there for GPUs, as far as the CPU can show it."""

import copy

import numpy as np
import pytest
import torch
from harness import Run, assert_same_weights
from roundpen import export
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.Conv2d(4, 4, 3, groups=4)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(16, 1)

    def forward(self, x, y):
        hidden = self.layers(x)
        is_channels_last = hidden.as_strided([], [], 1) == hidden[0, 1, 0, 0]
        hidden = hidden.clone()
        hidden[hidden < -0.1] = 0.0
        guess = self.head(hidden.view(x.shape[0], -1))
        return {"loss": F.mse_loss(guess, y), "channels_last": is_channels_last.float()}


class Narrow(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.layer = nn.Linear(256, 3).to(dtype)

    def forward(self, x, y):
        return F.mse_loss(self.layer(x.type_as(self.layer.weight)).float(), y)


class Warns(nn.Module):
    """libtorch warns of each variance over a single value."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean(), "spread": x[0, :1].var().nan_to_num()}


def run_of(folder, model, data, **tables):
    sets = {"train": {"file": "data.safetensors"}, "val": None, "shuffle": False}
    run = Run(folder, model={"file": "model.pt2"}, data=sets).change(**tables)
    export(model, data, folder / "model.pt2")
    save_file(data, folder / "data.safetensors")
    return run


def eager_weights(model, data, **settings):
    """After the 2 epochs of 4 batches that a `Run` has."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    for rows in [*torch.arange(48).split(12)] * 2:
        optimizer.zero_grad()
        result = model(**{name: tensor[rows] for name, tensor in data.items()})
        (result["loss"] if isinstance(result, dict) else result).backward()
        optimizer.step()
    return model.state_dict()


def test_channels_last_changes_the_layout_and_not_the_result(tmp_path):
    torch.manual_seed(0)
    model, data = Convolutional(), {"x": torch.randn(48, 3, 6, 6), "y": torch.randn(48, 1)}
    settings = {"lr": 0.05, "momentum": 0.9}
    run = run_of(tmp_path, model, data, optimizer={"kind": "sgd", **settings})
    expected = eager_weights(model, data, **settings)
    for is_on in [False, True]:
        run.out = tmp_path / f"out-{is_on}"
        trainer = {"channels_last": is_on, "ranks": 2, "shard_optimizer": True}
        run.change(out=run.out, trainer=trainer).train("--set", "trainer.max_steps=3")
        run.train("--resume")
        assert set(run.values("train/channels_last")) == {float(is_on)}
        for name, weight in run.weights().items():
            np.testing.assert_allclose(weight, expected[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sgd_moves_every_16_bit_weight_as_torch_does(tmp_path, dtype):
    torch.manual_seed(0)
    model, data = Narrow(dtype), {"x": torch.randn(48, 256), "y": torch.randn(48, 3)}
    run = run_of(tmp_path, model, data)
    for i, more in enumerate(
        [{}, {"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.9, "nesterov": True}]
    ):
        settings = {"lr": 0.02, "weight_decay": 0.1, **more}
        run.settings["optimizer"] = {"kind": "sgd", **settings}
        run.change(out=f"out-{i}").train()
        found = load_file(tmp_path / f"out-{i}" / "model.safetensors")
        torch.testing.assert_close(found, eager_weights(model, data, **settings))
        assert (found["layer.weight"] != model.layer.weight).float().mean() > 0.95


def test_a_warning_of_libtorch_is_logged_once(tmp_path):
    said = run_of(tmp_path, Warns(), {"x": torch.randn(48, 8)}).train().stderr
    assert said.count("degrees of freedom") == said.count("libtorch: ") == 1


def test_a_named_backend_makes_a_group_of_one_rank(tmp_path):
    alone = Run(tmp_path / "alone", data={"batch_size": 16})
    grouped = Run(tmp_path / "grouped", data={"batch_size": 16}, trainer={"backend": "gloo"})
    assert "backend none" in alone.train().stderr
    assert "1 rank on cpu, backend gloo" in grouped.train().stderr
    # Weighting by 16 rows and dividing by them again rounds nothing.
    assert_same_weights(grouped.weights(), alone.weights())


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({"backend": "nccl"}, 'trainer.backend is "nccl", which needs GPUs'),
        ({"backend": "nccl", "ranks": 2}, 'trainer.backend is "nccl", which needs GPUs'),
        ({"cudnn_benchmark": True, "deterministic": True}, "which deterministic forbids"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tmp_path, trainer, message):
    run = Run(tmp_path, trainer=trainer)
    assert message in run.train(status=2).stderr
    assert not run.out.exists()

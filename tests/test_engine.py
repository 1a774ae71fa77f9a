"""Loss weights, several optimizers, mixed precision and small checkpoints, on exported models."""

import copy
import hashlib

import numpy as np
import pytest
import torch
from harness import Run, assert_same_weights
from roundpen import export
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F


class Tokens(nn.Module):
    """The loss of a token is `w` times its value; padding is negative."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))

    def forward(self, x):
        count = (x >= 0).sum()
        return {"loss": (self.w * x.clamp(min=0)).sum() / count, "weight": count}


class Game(nn.Module):
    """Each loss depends on both players."""

    def __init__(self):
        super().__init__()
        self.generator = nn.Linear(2, 2)
        self.critic = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x, noise):
        real, fake = self.critic(x), self.critic(self.generator(noise))
        critic_loss = F.softplus(-real).mean() + F.softplus(fake).mean()
        return {"loss": critic_loss, "generator_loss": F.softplus(-fake).mean()}


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 600).requires_grad_(False)
        self.head = nn.Linear(600, 1)
        self.unused = nn.Linear(2, 2)

    def forward(self, x, y):
        guess = self.head(self.base(x).tanh())
        return {"loss": F.mse_loss(guess.float(), y)}


def exported(folder, model, data):
    export(model, data, folder / "model.pt2")
    save_file(data, folder / "data.safetensors")
    return folder


def run_of(folder, source, batch_size, **tables):
    data = {"batch_size": batch_size, "shuffle": False, "val": None}
    data["train"] = {"file": source / "data.safetensors"}
    return Run(folder, model={"file": source / "model.pt2"}, data=data).change(**tables)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    x = torch.tensor([[4.0, -1, -1], [0, 0, 0], [-1, -1, -1]])
    return exported(tmp_path_factory.mktemp("tokens"), Tokens(), {"x": x})


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    torch.manual_seed(0)
    model, x = Adapted(), torch.randn(32, 8)
    data = {"x": x, "y": 3 + x[:, :1]}
    return exported(tmp_path_factory.mktemp("adapted"), model, data), model, data


@pytest.mark.parametrize(("rows", "windows", "ranks"), [(3, 1, 1), (1, 3, 1), (3, 1, 2), (3, 1, 3)])
def test_tokens_weigh_the_same_however_they_are_split(tmp_path, tokens, rows, windows, ranks):
    """One token with loss 4, three with loss 0, and a row of padding, whose mean is NaN."""
    trainer = {"max_epochs": 1, "accumulate_grad_batches": windows, "ranks": ranks}
    run = run_of(tmp_path, tokens, rows, trainer=trainer, optimizer={"kind": "sgd", "lr": 0.25})
    run.train()
    assert run.values("train/loss") == [1.0]
    assert run.weights()["w"] == 0.75


def test_two_optimizers_take_turns_as_in_pytorch(tmp_path):
    torch.manual_seed(0)
    model, data = Game(), {"x": torch.randn(48, 2) + 2, "noise": torch.randn(48, 2)}
    source = exported(tmp_path, model, data)
    optimizers = [
        {"name": "critic", "kind": "adam", "lr": 0.05, "params": ["critic.*"]},
        {"name": "generator", "kind": "sgd", "lr": 0.5, "loss": "generator_loss", "frequency": 2},
    ]
    straight, resumed = (
        run_of(tmp_path / name, source, 8, optimizer=optimizers, trainer={"ranks": 2})
        for name in ["straight", "resumed"]
    )
    straight.train()
    resumed.train("--set", "trainer.max_steps=5")
    resumed.train("--resume")
    assert_same_weights(resumed.weights(), straight.weights())

    critic = torch.optim.Adam(model.critic.parameters(), 0.05)
    generator = torch.optim.SGD(model.generator.parameters(), 0.5)
    for step, rows in enumerate(2 * torch.arange(48).split(8), 1):
        turns = [(critic, "loss"), (generator, "generator_loss")]
        for optimizer, loss in turns[: 2 - step % 2]:
            model.zero_grad()
            model(data["x"][rows], data["noise"][rows])[loss].backward()
            optimizer.step()
    assert straight.summary()["step"] == 12
    torch.testing.assert_close(load_file(straight.out / "model.safetensors"), model.state_dict())


@pytest.mark.parametrize(("precision", "ranks"), [("bf16", 1), ("16", 1), ("16", 2)])
def test_mixed_precision_follows_pytorch_and_resumes_exactly(tmp_path, adapted, precision, ranks):
    source, model, data = adapted
    tables = {
        "trainer": {"precision": f"{precision}-mixed", "ranks": ranks, "max_epochs": 3},
        "optimizer": {"kind": "sgd", "lr": 0.002},
    }
    straight, resumed = (run_of(tmp_path / name, source, 8, **tables) for name in "ab")
    straight.train()
    resumed.train("--set", "trainer.max_epochs=1")
    resumed.train("--resume")
    assert_same_weights(resumed.weights(), straight.weights())

    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.head.parameters(), 0.002)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "16")
    for rows in 3 * torch.arange(32).split(8):
        optimizer.zero_grad()
        for share in rows.chunk(ranks):
            with torch.autocast("cpu", torch.float16 if precision == "16" else torch.bfloat16):
                loss = model(data["x"][share], data["y"][share])["loss"]
            scaler.scale(loss / ranks).backward()
        scaler.step(optimizer)
        scaler.update()
    ours, theirs = straight.weights()["head.weight"], model.head.weight.detach()
    assert np.abs(ours - adapted[1].head.weight.detach().numpy()).max() > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=1e-7)
    if precision == "16":
        assert straight.values("perf/loss_scale")[-1] == scaler.get_scale() < 65536


def test_checkpoints_leave_frozen_tensors_to_the_model_file(tmp_path, adapted):
    source, model, data = adapted
    run = run_of(tmp_path / "run", source, 8, trainer={"ranks": 2}, optimizer={"weight_decay": 1})
    run.train()
    checkpoint = run.out / "checkpoints" / run.checkpoints()[-1]
    assert {name.split(".")[0] for name in load_file(checkpoint / "model.safetensors")} == {
        "head",
        "unused",
    }
    digest = hashlib.sha256((source / "model.pt2").read_bytes()).hexdigest()
    assert any(digest in file.read_text() for file in checkpoint.glob("*.json"))
    trained = Adapted()
    trained.load_state_dict(load_file(run.out / "model.safetensors"))
    torch.testing.assert_close(trained.base.state_dict(), model.base.state_dict(), rtol=0, atol=0)
    # As in PyTorch, weight decay spares a parameter that has no gradient.
    assert torch.equal(trained.unused.weight, model.unused.weight)

    other = exported(tmp_path, Adapted(), data)
    run.change(model={"file": other / "model.pt2"}, trainer={"max_epochs": 3})
    assert digest[:12] in run.train("--resume", status=2).stderr

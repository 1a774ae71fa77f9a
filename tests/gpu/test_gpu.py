"""Training on real GPUs. `./x test-gpu` runs these; without a GPU they fail."""

import re
import signal

import numpy as np
import pytest
import torch
from harness import Run, assert_same_weights, finish, roundpen, wait_for
from roundpen import export
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F


@pytest.fixture(scope="module")
def gpus():
    report = roundpen("doctor").stdout
    assert re.search(r"all-reduce, nccl +ok", report), f"these tests need a usable GPU:\n{report}"
    return int(re.search(r"GPUs: (\d+)", report)[1])


@pytest.fixture(params=["one", "several"])
def ranks(request, gpus):
    if request.param == "several" and gpus < 2:
        pytest.skip("this machine has one GPU, and the test needs several")
    return 1 if request.param == "one" else min(gpus, 3)


class Tagger(nn.Module):
    """Has a weight that only the GPU knows, a tensor made in `forward` and an unused parameter."""

    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 3)
        )
        self.unused = nn.Linear(2, 2)

    def forward(self, x, y):
        logits = self.layers(x + torch.arange(8, device=x.device) / 8)
        count = (y >= 0).sum()
        targets = (y[..., None] == torch.arange(3, device=y.device)).float()
        return {"loss": -(F.log_softmax(logits, -1) * targets).sum() / count, "weight": count}


def tagging(folder, dropout=0.0, **trainer):
    torch.manual_seed(0)
    x = torch.randn(48, 5, 8)
    data = {"x": x, "y": x[..., :3].argmax(-1).masked_fill(torch.rand(48, 5) < 0.3, -1)}
    data["y"][:6] = -1
    run = Run(
        folder,
        model={"file": "model.pt2"},
        data={"train": {"file": "data.safetensors"}, "val": {"file": "data.safetensors"}},
        trainer={"device": "cuda", "max_epochs": 5, "gradient_clip_val": 1.0, **trainer},
    )
    export(Tagger(dropout), data, run.folder / "model.pt2")
    save_file(data, run.folder / "data.safetensors")
    return run


@pytest.mark.parametrize(
    "settings",
    [{}, {"log_every_n_steps": 5, "accumulate_grad_batches": 2}, {"shard_optimizer": True}],
)
def test_gpus_give_the_losses_and_weights_of_the_cpu(tmp_path, ranks, settings):
    gpu = tagging(tmp_path / "gpu", ranks=ranks, **settings).change(data={"shuffle": False})
    cpu = tagging(tmp_path / "cpu", device="cpu", **settings).change(data={"shuffle": False})
    assert "cuda (" in gpu.train().stderr
    cpu.train()
    for metric in ["train/loss", "val/loss"]:
        np.testing.assert_allclose(gpu.values(metric), cpu.values(metric), atol=1e-4)
    for name, weight in cpu.weights().items():
        np.testing.assert_allclose(gpu.weights()[name], weight, atol=1e-3, err_msg=name)
    assert gpu.values("perf/gpu_memory_mib")[-1] > 0


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_each_precision_learns_and_resumes_exactly_with_dropout(tmp_path, ranks, precision):
    settings = {"dropout": 0.2, "ranks": ranks, "precision": precision, "deterministic": True}
    straight, resumed = (tagging(tmp_path / name, **settings) for name in ["straight", "resumed"])
    straight.train()
    resumed.train("--set", "trainer.max_steps=7")
    resumed.train("--resume")
    assert_same_weights(resumed.weights(), straight.weights())
    losses = straight.values("val/loss")
    assert losses[-1] < 0.8 * losses[0]


def test_a_nan_in_a_step_that_nobody_reads_reaches_no_weight(tmp_path, ranks):
    x = torch.ones(48, 8)
    x[23] = torch.nan
    save_file({"x": x, "y": torch.arange(48) % 3}, tmp_path / "nan.safetensors")
    data = {"train": {"file": "nan.safetensors"}, "shuffle": False}
    run = Run(
        tmp_path, data=data, trainer={"device": "cuda", "ranks": ranks, "log_every_n_steps": 4}
    )
    assert "NaN" in run.train(status=1).stderr
    assert all(np.isfinite(weight).all() for weight in run.weights("failed.safetensors").values())


def test_a_signal_saves_and_ends_all_ranks(tmp_path, ranks):
    run = Run(tmp_path, trainer={"device": "cuda", "ranks": ranks, "max_epochs": -1})
    with run.start() as process:
        wait_for(lambda: run.values("train/loss"))
        process.send_signal(signal.SIGTERM)
        finish(process, status=75)
    assert run.checkpoints()


def test_running_out_of_memory_names_the_settings_that_help(tmp_path, gpus):
    rows = 1 << 20
    data = {"x": torch.randn(rows, 1), "y": torch.arange(rows) % 2}
    save_file(data, tmp_path / "long.safetensors")
    run = Run(
        tmp_path,
        model={"mlp": {"hidden": [1 << 20]}},
        data={"batch_size": rows, "train": {"file": "long.safetensors"}, "val": None},
        trainer={"device": "cuda", "ranks": 1},
    )
    said = run.train(status=1).stderr
    assert "out of memory" in said and "data.batch_size" in said

"""Trains a case in eager PyTorch, and compares a run with the result."""

import copy
import statistics
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from gpu_models import BATCH_SIZE, SAMPLES

EPOCHS = 2
# Unlike Adam, SGD passes an error in a gradient's size on to the weights, and does not magnify noise.
SGD = {"lr": 0.05, "momentum": 0.5}
AUTOCAST_TYPES = {"32": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
# The relative errors allowed in a loss, and in the change that training makes to a tensor. The two
# sides may take different kernels, so that every rounding differs. In 16 bits, each limit is at
# least five times what separates eager PyTorch in that type from eager PyTorch in float32.
TOLERANCES = {"32": (1e-4, 2e-3), "bf16-mixed": (5e-3, 5e-2), "16-mixed": (1e-3, 1e-2)}


@dataclass
class Trained:
    precision: str
    losses: list
    validation_loss: float
    loss_scale: float
    weights_before: dict
    weights: dict


@contextmanager
def tf32(matmul, cudnn):
    backends = torch.backends
    before = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
    backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = matmul, cudnn
    try:
        yield
    finally:
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = before


def batches(case, device):
    for start in range(0, SAMPLES, BATCH_SIZE):
        yield {k: tensor[start : start + BATCH_SIZE].to(device) for k, tensor in case.data.items()}


def train(case, device, precision):
    model = copy.deepcopy(case.model).to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    scaler = torch.amp.GradScaler(device, enabled=precision == "16-mixed")
    dtype, losses = AUTOCAST_TYPES[precision], []

    def loss_of(batch):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            return model(**batch)["loss"]

    # Autocast gives oneDNN's LSTM types that it cannot run on many CPUs.
    with tf32(matmul=False, cudnn=False), torch.backends.mkldnn.flags(False, allow_tf32=None):
        for batch in list(batches(case, device)) * EPOCHS:
            loss = loss_of(batch)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        model.eval()
        # Gradients stay on, or PyTorch's encoder layer would take a path that export does not record.
        validation_loss = loss_of({k: tensor.to(device) for k, tensor in case.data.items()}).item()
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    before = case.model.state_dict()
    return Trained(precision, losses, validation_loss, scaler.get_scale(), before, weights)


def same_run(new_run, case, precision, **trainer):
    """The run that does what `train` does."""
    return new_run(
        **case.tables(shuffle=False),
        trainer={"max_epochs": EPOCHS, "precision": precision, "tf32": False, **trainer},
        optimizer={"kind": "sgd", **SGD},
    )


def assert_close_losses(run, expected):
    tolerance, _ = TOLERANCES[expected.precision]
    assert run.values("train/loss") == pytest.approx(expected.losses, rel=tolerance)
    assert run.values("val/loss")[-1] == pytest.approx(expected.validation_loss, rel=tolerance)


def weight_errors(weights, expected):
    """Each tensor's error as a share of how far training moved it, so that no update at all is 1."""

    def distance(left, right):
        return (left.double() - right.double()).square().mean().sqrt().item()

    moved = {k: distance(v, expected.weights_before[k]) for k, v in expected.weights.items()}
    # The change of a tensor that hardly moves is mostly rounding.
    least = statistics.median(moved.values()) / 4
    return {k: distance(weights[k], v) / max(moved[k], least) for k, v in expected.weights.items()}


def assert_close_weights(run, expected):
    _, tolerance = TOLERANCES[expected.precision]
    errors = weight_errors(run.weights(), expected)
    wrong = {name: f"{error:.2g}" for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"relative errors above {tolerance}: {wrong}"

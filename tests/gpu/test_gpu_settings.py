"""The settings that choose faster kernels: `channels_last`, `cudnn_benchmark` and `tf32`."""

import copy

import eager
import pytest
import roundpen
import torch
from torch import nn


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("32", ["channels_last"]),
        ("32", ["cudnn_benchmark"]),
        ("bf16-mixed", ["channels_last", "cudnn_benchmark"]),
    ],
    ids=["channels_last", "cudnn_benchmark", "both-in-bf16"],
)
def test_a_cnn_trains_to_the_same_weights(machine, new_run, exported, precision, settings):
    case = exported("cnn")
    run = eager.same_run(new_run, case, precision, **dict.fromkeys(settings, True))
    run.train()
    expected = eager.train(case, machine.device, precision)
    eager.assert_close_losses(run, expected)
    eager.assert_close_weights(run, expected)
    # A mean, since two values can be equal by chance.
    assert round(run.values("train/is_channels_last_epoch")[-1]) == ("channels_last" in settings)


class RoundingErrors(nn.Module):
    """Measures a matrix product and a convolution against float64."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64, bias=False)
        self.convolution = nn.Conv2d(64, 64, 3, padding=1, bias=False)

    def forward(self, x):
        def error(result, exact):
            return ((result - exact).norm() / exact.norm()).float()

        pixels = x.flatten(2).transpose(1, 2).flatten(0, 1)
        product, features = self.linear(pixels), self.convolution(x)
        exact_product = pixels.double() @ self.linear.weight.double().T
        exact_features = nn.functional.conv2d(
            x.double(), self.convolution.weight.double(), padding=1
        )
        return {
            "loss": product.square().mean() + features.square().mean(),
            "matmul": error(product, exact_product).detach(),
            "cudnn": error(features, exact_features).detach(),
        }


@pytest.fixture(scope="module")
def rounding_errors(tmp_path_factory):
    torch.manual_seed(0)
    model, x = RoundingErrors(), torch.randn(12, 64, 16, 16)
    return model, x, roundpen.export(model, {"x": x}, tmp_path_factory.mktemp("tf32") / "model.pt2")


@pytest.mark.parametrize(
    ("tf32", "allowed"),
    [
        (None, {"matmul": False, "cudnn": True}),
        (True, {"matmul": True, "cudnn": True}),
        (False, {"matmul": False, "cudnn": False}),
    ],
    ids=["unset", "true", "false"],
)
def test_tf32_is_used_where_eager_pytorch_uses_it(machine, new_run, rounding_errors, tf32, allowed):
    model, x, file = rounding_errors
    run = new_run(model={"file": file}, trainer={"tf32": tf32, "max_epochs": 1})
    run.change(data={"train": run.dataset("images", x=x)}).train()
    # Allowing TF32 does not force it, so eager PyTorch shows what this GPU makes of the flags.
    with eager.tf32(**allowed):
        expected = copy.deepcopy(model).to(machine.device)(x.to(machine.device))
    # TF32 gives errors near 3e-4, and float32 below 1e-5.
    used = {name: run.values(f"train/{name}")[0] > 5e-5 for name in allowed}
    assert used == {name: expected[name].item() > 5e-5 for name in allowed}
    machine.skip_the_rest_without_a_gpu("that TF32 is used")
    if torch.cuda.get_device_capability() >= (8, 0):
        assert used["matmul"] == allowed["matmul"]

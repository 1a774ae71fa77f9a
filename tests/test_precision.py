"""Under mixed precision, an exported model gives what eager autocast gives."""

import functools
import zipfile
from pathlib import Path
from unittest import mock

import dtype_models
import pytest
import roundpen
import torch
from harness import Run
from safetensors.torch import save_file
from torch.export.pt2_archive._package import load_pt2
from torch.overrides import TorchFunctionMode

pytestmark = pytest.mark.filterwarnings(
    "error::roundpen.ExportWarning", "ignore:CUDA is not available"
)

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
PRECISIONS = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
# The model to export, and the one that gives its results in eager mode on a CPU.
MODELS = {
    "following": (dtype_models.Following, dtype_models.Following),
    "branching": (dtype_models.Branching, dtype_models.Branching),
    "conditional": (dtype_models.Conditional, dtype_models.Conditional),
    "regions": (lambda: dtype_models.regions("cuda"), lambda: dtype_models.regions("cpu")),
}


class Function(dtype_models.Base):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def results(self, x, h):
        return {"result": self.function(x, h)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def archive(name):
        path = tmp_path_factory.mktemp(name) / "model.pt2"
        return roundpen.export(MODELS[name][0](), {"x": X[:3]}, path)

    return archive


def graph_names(path):
    entries = map(Path, zipfile.ZipFile(path).namelist())
    return {entry.stem for entry in entries if entry.parent.name == "models"}


def eager(model, dtype):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        return model(X)


def one_step(archive, folder, precision, lr=0.0):
    save_file({"x": X}, folder / "x.safetensors")
    data = {"file": "x.safetensors"}
    run = Run(
        folder,
        model={"file": archive},
        data={"batch_size": len(X), "shuffle": False, "train": data, "val": data},
        trainer={"max_epochs": 1, "precision": precision},
        optimizer={"kind": "sgd", "lr": lr},
    )
    run.train()
    return run


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_results_and_their_dtypes_are_those_of_eager_autocast(exported, tmp_path, name, precision):
    run = one_step(exported(name), tmp_path, precision)
    expected = {k: v.item() for k, v in eager(MODELS[name][1](), PRECISIONS[precision]).items()}
    for stage in ("train", "val"):
        found = {key: run.values(f"{stage}/{key}")[0] for key in expected}
        assert found == pytest.approx(expected, rel=1e-6)


def test_gradients_are_those_of_eager_autocast(exported, tmp_path):
    weights = one_step(exported("following"), tmp_path, "bf16-mixed", lr=1.0).weights()
    model = dtype_models.Following()
    eager(model, torch.bfloat16)["loss"].backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(torch.from_numpy(weights[name]), weight - weight.grad)


class WideSoftmax(TorchFunctionMode):
    """Gives softmax in float32, as autocast does on CUDA and does not on the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith("softmax"):
            args = (args[0].float(), *args[1:])
        # The trainer skips these assertions of traced dtypes.
        if not func.__name__.startswith("_assert_tensor_metadata"):
            return func(*args, **(kwargs or {}))


def test_dtypes_and_limits_follow_another_devices_autocast(exported):
    programs = load_pt2(exported("following")).exported_programs
    for name, dtype in [("training.bf16", torch.bfloat16), ("training.f16", torch.float16)]:
        with WideSoftmax(), torch.autocast("cpu", dtype):
            found, expected = programs[name].module()({"x": X}), dtype_models.Following()(X)
        assert expected["clamped"] == torch.finfo(torch.float32).eps
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "suffixes"),
    [
        (lambda x, h: h.float() + x.exp().to(x.dtype), [""]),
        (lambda x, h: h if h.dtype == torch.bool else -h, [""]),
        (lambda x, h: h.clamp(max=9) if h.dtype == torch.float16 else h, ["", ".f16"]),
    ],
)
def test_only_graphs_that_differ_are_stored(tmp_path, function, suffixes):
    path = roundpen.export(Function(function), {"x": X}, tmp_path / "model.pt2")
    modes = ("training", "evaluation")
    assert graph_names(path) == {mode + suffix for mode in modes for suffix in suffixes}
    assert sum("/weight_" in name for name in zipfile.ZipFile(path).namelist()) == 4


def test_a_model_that_reads_no_activations_dtype_is_traced_once_for_each_mode(tmp_path):
    model = Function(lambda x, h: h.to(x.tanh().dtype))
    with mock.patch.object(torch.export, "export", wraps=torch.export.export) as trace:
        roundpen.export(model, {"x": X}, tmp_path / "model.pt2")
    assert trace.call_count == 2


def test_graphs_for_mixed_precision_export_to_the_same_bytes_again(exported, tmp_path):
    again = roundpen.export(dtype_models.Branching(), {"x": X[:3]}, tmp_path / "model.pt2")
    assert again.read_bytes() == exported("branching").read_bytes()


def test_a_model_that_cannot_be_traced_in_one_precision_still_exports(tmp_path):
    model = Function(lambda x, h: h * 2 if h.dtype == torch.float16 and h.isinf().any() else h)
    with pytest.warns(roundpen.ExportWarning, match='precision = "16-mixed"'):
        path = roundpen.export(model, {"x": X}, tmp_path / "model.pt2")
    loss = one_step(path, tmp_path, "16-mixed").values("train/loss")
    assert loss == pytest.approx([eager(model, torch.float16)["loss"].item()])


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, PyTorch leaves the region on")
def test_a_cuda_region_that_pytorch_has_already_disabled_is_a_warning(tmp_path):
    region = torch.autocast("cuda")

    def function(x, h):
        with region:
            return h @ h.t()

    with pytest.warns(roundpen.ExportWarning, match="made before the export"):
        roundpen.export(Function(function), {"x": X}, tmp_path / "model.pt2")

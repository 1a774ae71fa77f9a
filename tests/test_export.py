"""roundpen.export, checked with PyTorch's own reader of the format."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest
import roundpen
import torch
from torch import nn
from torch.export.pt2_archive._package import load_pt2

pytestmark = pytest.mark.filterwarnings("error::roundpen.ExportWarning")
X = torch.arange(8.0).view(2, 4)


class Module(nn.Module):
    """A linear layer with dropout, and any function of its output as the result."""

    def __init__(self, result=lambda h: {"loss": h.mean(), "h": h}):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.dropout, self.result = nn.Linear(4, 4), nn.Dropout(0.5), result

    def forward(self, x, scale=1.0):
        return self.result(self.dropout(self.layer(x)) * scale)


def graphs(path):
    return {name: p.module() for name, p in load_pt2(path).exported_programs.items()}


def test_pytorch_reads_a_graph_for_each_mode_over_one_copy_of_the_weights(tmp_path):
    model = Module().eval()
    batch = {"x": X.numpy()[:0:-1], "scale": 3.0, "names": np.array(["a"]), "epoch": X[0, 0]}
    path = roundpen.export(model, batch, tmp_path / "new" / "model.pt2")
    assert (model.training, model.dropout.training) == (False, False)
    assert sum("/weight_" in name for name in zipfile.ZipFile(path).namelist()) == 2
    read, x, expected = graphs(path), X.repeat(20, 1), model(X.repeat(20, 1), 3.0)["h"]
    torch.testing.assert_close(read["evaluation"]({"x": x})["h"], expected)
    assert (read["training"]({"x": x})["h"] == 0).any()


def test_exporting_again_gives_the_same_bytes(tmp_path):
    # Checkpoints that leave out frozen weights record the file's hash.
    files = [roundpen.export(Module(), {"x": X}, tmp_path / name) for name in ("a.pt2", "b.pt2")]
    assert files[0].read_bytes() == files[1].read_bytes()


WITHOUT_NUMPY = """
import sys
sys.modules["numpy"] = None
import roundpen, torch

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean()

model = Model(4, 2, dtype=torch.bfloat16)
model.weight.data = torch.arange(8).view(4, 2).t().bfloat16()
model.register_buffer("empty", torch.zeros(0))
roundpen.export(model, {"x": torch.ones(1, 4).bfloat16()}, sys.argv[1])
"""


def test_export_needs_no_numpy(tmp_path):
    path = tmp_path / "model.pt2"
    subprocess.run([sys.executable, "-c", WITHOUT_NUMPY, path], check=True, timeout=180)
    weights = load_pt2(path).exported_programs["training"].state_dict
    assert weights["weight"].tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert weights["empty"].shape == (0,)


def test_outputs_selects_and_entries_that_are_no_tensors_are_left_out(tmp_path):
    model = Module(lambda h: {"loss": h.mean(), "a": h, "b": h + 1, "none": None, "list": [h]})
    for outputs, kept in [(None, ["loss", "a", "b"]), (["b"], ["loss", "b"])]:
        path = roundpen.export(model, {"x": X}, tmp_path / "model.pt2", outputs=outputs)
        assert list(graphs(path)["training"]({"x": X})) == kept


@pytest.mark.parametrize(
    ("result", "batch", "options", "cause"),
    [
        (None, (X,), {}, "give a dict of tensors"),
        (None, {"X": X}, {}, r"forward takes \(x, scale\), but the example batch has X"),
        (None, {"x": X, "scale": torch.tensor(2.0)}, {}, "one row or more"),
        (None, {"x": X, "scale": X[:1]}, {}, "dimension 0 is the rows"),
        (None, {"x": X[0]}, {}, r"give one sample as x\[None\]"),
        (None, {"x": X[:, :3]}, {}, r"(?s)x as float32 \[2, 3\].*line \d+: return self.result"),
        (None, {"x": X.double().numpy()}, {}, r"x as float64 \[2, 4\].*x.float\(\)"),
        (None, {"x": X.tolist()}, {}, "convert lists"),
        (None, {"x": np.array(["a"])}, {}, "encode it as numbers"),
        (None, {"x": X, "scale": {"by": X}}, {}, "is a dict of tensors"),
        (None, {"x": X}, {"dynamic": True}, "by number"),
        (None, {"x": X}, {"dynamic": {"z": 1}}, 'names "z"'),
        (None, {"x": X}, {"dynamic": {"x": 2}}, "dimension 2"),
        (None, {"x": X}, {"dynamic": 1}, r"(?s)fixes a size.*marked x.shape\[1\]"),
        (None, {"x": X}, {"outputs": ["logits"]}, "returned loss, h"),
        (lambda h: h, {"x": X}, {}, "a tensor that is no scalar; compute the loss in forward"),
        (lambda h: {"logits": h}, {"x": X}, {}, 'no "loss", only logits'),
        (lambda h: {"acc": (h > 0).float().mean()}, {"x": X}, {}, 'no "loss", only acc'),
        (lambda h: {"loss": h}, {"x": X}, {}, "return its mean"),
        (lambda h: {"loss": h.mean().item()}, {"x": X}, {}, "has no gradient"),
        (lambda h: h.mean().detach(), {"x": X}, {}, "has no gradient"),
        (lambda h: {"loss": h.mean(), "weight": h}, {"x": X}, {}, '"weight" is no scalar'),
        (lambda h: {"own": h.mean(), "h": h}, {"x": X}, {"outputs": ["h"]}, "losses; add own"),
        (lambda h: h.detach().numpy().sum(), {"x": X}, {}, "Compute with tensors"),
        (lambda h: h.view(1, 4).sum(), {"x": X[:1]}, {}, "for any number of rows"),
        (lambda h: h.sum() / len(h), {"x": X}, {}, r"x.shape\[0\] in place of len"),
        (lambda h: h.sum() if h.sum() > 0 else h.mean(), {"x": X}, {}, "(?s)torch.where.*if h.sum"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(tmp_path, result, batch, options, cause):
    model = Module(result) if result else Module()
    with pytest.raises(roundpen.ExportError, match=cause):
        roundpen.export(model, batch, tmp_path / "model.pt2", **options)
    assert model.training and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "cause"),
    [(Module, r"as Module\(\)"), ({}, "give a torch.nn.Module"), (nn.Module(), "has no forward")],
)
def test_what_is_no_model_is_explained(tmp_path, model, cause):
    with pytest.raises(roundpen.ExportError, match=cause):
        roundpen.export(model, {"x": X}, tmp_path / "model.pt2")


def test_a_path_that_cannot_be_written_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert roundpen.export(Module(), {"x": X}, "~/a.pt2") == tmp_path / "a.pt2"
    for path, cause in [(".", "name a file"), ("new/", "name a file"), ("a.pt2/b/c", "writable")]:
        with pytest.raises(roundpen.ExportError, match=cause):
            roundpen.export(Module(), {"x": X}, path)
    assert list(tmp_path.iterdir()) == [tmp_path / "a.pt2"]


def test_the_check_of_an_unusual_type_leaves_the_model_and_the_generator_alone(tmp_path):
    model = Module(lambda h: h.mean())
    model.layer = nn.Sequential(nn.Embedding(8, 4), nn.BatchNorm1d(4))
    state = torch.get_rng_state()
    roundpen.export(model, {"x": X.int()}, tmp_path / "model.pt2")
    assert model.layer[1].num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())


def test_inference_mode_and_one_row_change_nothing(tmp_path):
    outside = Module(lambda h: h.squeeze().mean(1).mean())
    with torch.inference_mode():
        for model in (outside, Module(outside.result)):
            path = roundpen.export(model, {"x": X[:1]}, tmp_path / "model.pt2")
            loss = graphs(path)["evaluation"]({"x": X})["loss"]
            torch.testing.assert_close(loss, outside.eval()(X))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("result", "caveat"),
    [
        (lambda h: Reversed.apply(h).mean(), "Reversed.backward is not exported"),
        (lambda h: h.sum() if h.shape[0] > 4 else h.mean(), r"x.shape\[0\] > 4"),
        (lambda h: h.sum() if h.shape[0] % 2 else h.mean(), r"x.shape\[0\] % 2"),
    ],
)
def test_what_a_trace_cannot_hold_is_a_warning(tmp_path, result, caveat):
    with pytest.warns(roundpen.ExportWarning, match=caveat):
        roundpen.export(Module(result), {"x": X.repeat(3, 1)}, tmp_path / "model.pt2")

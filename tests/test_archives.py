"""Files of torch.export.save, data that does not fit its model, and damaged archives."""

import json
import struct
import zipfile

import numpy as np
import pytest
import roundpen
import torch
from harness import BINARY, Run
from safetensors.numpy import save_file
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

# The binary itself needs a fraction of this; what the damaged headers claim is far above it.
CAPPED = ("bash", "-c", 'ulimit -d 1500000 && exec "$@"', "bash", BINARY)


class Net(nn.Module):
    """Takes the harness's default data, and returns a tuple or a dict."""

    def __init__(self, as_tuple=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))
        self.as_tuple = as_tuple

    def forward(self, x, y):
        logits = self.layers(x)
        loss = F.cross_entropy(logits, y)
        return (loss, logits) if self.as_tuple else {"loss": loss, "logits": logits}


def example(rows=12):
    return {"x": torch.randn(rows, 8), "y": torch.zeros(rows, dtype=torch.long)}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return roundpen.export(Net(), example(), tmp_path_factory.mktemp("archive") / "net.pt2")


def run_of(folder, file, **data):
    return Run(
        folder,
        model={"file": file},
        data={"shuffle": False, **data},
        optimizer={"kind": "sgd", "lr": 0.1},
    )


def assert_trains_as_eager(run):
    model, data = Net(), load_file(run.folder / "blobs-train.safetensors")
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for start in [0, 12, 24, 36] * 2:
        loss = model(**{name: t[start : start + 12] for name, t in data.items()})["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.values("train/loss") == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(load_file(run.out / "model.safetensors"), dict(model.state_dict()))


def refusal(run):
    stderr = run.train(status=2, deadline=60, program=CAPPED).stderr
    assert not run.out.exists()
    return stderr


@pytest.mark.parametrize("form", ["keywords", "tuple", "functional"])
def test_a_plain_export_trains_and_warns_of_its_one_mode(tmp_path, form):
    size = torch.export.Dim("rows", min=16)
    rows, batch = {"x": {0: size}, "y": {0: size}}, example(20)
    args, kwargs = ((), batch) if form == "keywords" else (tuple(batch.values()), {})
    program = torch.export.export(Net(form == "tuple"), args, kwargs, dynamic_shapes=rows)
    if form == "functional":
        program = program.run_decompositions({})
        assert program.graph_signature.buffers_to_mutate
    torch.export.save(program, tmp_path / "plain.pt2")
    run = run_of(tmp_path, "plain.pt2")
    assert run.train().stderr.count("exported in training mode") == 1
    # The statistics of batch norm are equal too, so validation left them alone.
    assert_trains_as_eager(run)


def test_a_plain_export_of_fixed_rows_takes_whole_batches_alone(tmp_path):
    torch.export.save(torch.export.export(Net().eval(), (), example()), tmp_path / "plain.pt2")
    run = run_of(tmp_path, "plain.pt2")
    assert "exactly 12 rows, but the set's 20 rows" in refusal(run)
    assert "exported in evaluation mode" in run.change(data={"val": None}).train().stderr
    assert run.values("train/loss")[-1] < run.values("train/loss")[0]


def test_data_is_converted_and_spare_tensors_are_ignored(tmp_path, archive):
    run = run_of(tmp_path, archive, train={"file": "other.safetensors"})
    data = {k: v.numpy() for k, v in load_file(tmp_path / "blobs-train.safetensors").items()}
    x, y = data["x"].astype(np.float64), data["y"].astype(np.uint8)[:, None]
    save_file({"x": x, "y": y, "id": np.arange(48)}, tmp_path / "other.safetensors")
    run.change(data={"val": None}).train()
    assert_trains_as_eager(run)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": np.zeros((4, 9), np.float32)}, "[any, 9] in the data, but the model takes [any, 8]"),
        ({"y": np.zeros(4, np.float32)}, '"y" is float32 in the data, but the model takes int64'),
        ({"y": None, "label": np.zeros(4, np.int64)}, 'the model takes "y"'),
    ],
)
def test_data_that_does_not_fit_is_refused_before_training(tmp_path, archive, change, cause):
    data = {"x": np.zeros((4, 8), np.float32), "y": np.zeros(4, np.int64), **change}
    save_file({k: v for k, v in data.items() if v is not None}, tmp_path / "bad.safetensors")
    stderr = refusal(run_of(tmp_path, archive, train={"file": "bad.safetensors"}, val=None))
    assert cause in stderr and "net.pt2" in stderr


@pytest.mark.parametrize(
    ("batch_size", "ranks", "fix"),
    [(47, 1, "drop_last"), (15, 2, "drop_last"), (3, 2, "data.batch_size to 4 or more")],
)
def test_batch_norm_over_one_sample_is_refused_at_the_start(
    tmp_path, archive, batch_size, ranks, fix
):
    run = run_of(tmp_path, archive, batch_size=batch_size).change(trainer={"ranks": ranks})
    stderr = refusal(run)
    assert "more than one value per channel" in stderr and fix in stderr
    assert "test_archives.py" in stderr and "logits = self.layers(x)" in stderr
    if fix == "drop_last":
        run.change(data={"drop_last": True}).train()


def test_batch_norm_over_one_value_that_no_size_foretells_fails_its_step(tmp_path):
    class Trimmed(Net):
        def forward(self, x, y):
            return super().forward(x[1:], y[1:])

    file = roundpen.export(Trimmed(), example(), tmp_path / "trimmed.pt2")
    stderr = run_of(tmp_path, file, batch_size=46).train(status=1).stderr
    assert "more than one value per channel" in stderr and "logits = self.layers(x)" in stderr


class Branching(nn.Linear):
    """Takes data of any width, and one path or another by its size."""

    def __init__(self, condition):
        super().__init__(1, 3)
        self.condition = condition

    def forward(self, x, y):
        pooled = x.mean(1, keepdim=True) if self.condition(x) else x.amax(1, keepdim=True)
        return F.cross_entropy(super().forward(pooled), y)


WIDE = {"x": torch.zeros(12, 21), "y": torch.zeros(12, dtype=torch.long)}
ANY = torch.export.Dim.DYNAMIC


@pytest.mark.parametrize(
    ("condition", "width", "status", "cause"),
    [
        (lambda x: x.shape[1] > 16, ANY, 2, "where x.shape[1] > 16, but x.shape[1] is 8"),
        (lambda x: x.shape[1] > 16, torch.export.Dim("w", min=17), 2, "where x.shape[1] >= 17"),
        (lambda x: x.shape[1] % 2 == 0, ANY, 2, "x.shape[1] % 2"),
        (lambda x: x.shape[0] > 10, ANY, 1, "where x.shape[0] > 10, but x.shape[0] is 8"),
        (lambda x: x.shape[1] > 4, ANY, 0, ""),
    ],
)
def test_a_plain_export_takes_no_size_for_which_python_takes_another_path(
    tmp_path, condition, width, status, cause
):
    sizes = {"x": {0: ANY, 1: width}, "y": {0: ANY}}
    program = torch.export.export(Branching(condition), (), WIDE, dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "plain.pt2")
    assert cause in run_of(tmp_path, "plain.pt2").train(status=status).stderr


def test_a_run_warns_when_it_leaves_the_sizes_that_export_warned_of(tmp_path):
    model = Branching(lambda x: x.shape[1] > 16)
    with pytest.warns(roundpen.ExportWarning, match=r"(?s)x.shape\[1\] > 16.*test_archives.py"):
        file = roundpen.export(model, WIDE, tmp_path / "model.pt2", dynamic={"x": 1})
    assert run_of(tmp_path, file).train().stderr.count("but x.shape[1] is 8") == 1


def test_an_operator_defined_in_python_is_refused_with_the_source_line(tmp_path):
    @torch.library.custom_op("tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halve.register_fake(torch.empty_like)

    class Custom(Net):
        def forward(self, x, y):
            return super().forward(halve(x), y)

    stderr = refusal(run_of(tmp_path, roundpen.export(Custom(), example(), tmp_path / "c.pt2")))
    assert "tests.halve.default" in stderr and "super().forward(halve(x), y)" in stderr


def rewritten(archive, path, change=lambda weight: None, compression=zipfile.ZIP_STORED):
    """A copy of the archive, with the description of its first weight changed."""
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("weights_config.json"):
                listing = json.loads(content)
                change(listing["config"]["layers.0.weight"])
                content = json.dumps(listing)
            new.writestr(name, content)


def resized(sizes, strides):
    meta = {"sizes": [{"as_int": n} for n in sizes], "strides": [{"as_int": n} for n in strides]}
    return lambda archive, path: rewritten(archive, path, lambda w: w["tensor_meta"].update(meta))


def flipped_bit(archive, path):
    content = bytearray(archive.read_bytes())
    content[content.index(Net().layers[0].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)


def absurd_entry(archive, path):
    content = bytearray(archive.read_bytes())
    # The sizes in the central directory's record, which ends 46 bytes before the entry's name.
    record = content.rindex(b"model/models/training.json") - 46
    struct.pack_into("<II", content, record + 20, 4_000_000_000, 4_000_000_000)
    path.write_bytes(content)


DAMAGE = {
    "cut short": lambda archive, path: path.write_bytes(archive.read_bytes()[:-100]),
    "no torch.export archive": lambda _, path: path.write_bytes(b""),
    "torch.save file": lambda _, path: torch.save(Net().state_dict(), path),
    "is damaged": flipped_bit,
    "claims 4000000000 bytes": absurd_entry,
    "is compressed": lambda a, path: rewritten(a, path, compression=zipfile.ZIP_DEFLATED),
    "nothing is unpickled": lambda a, path: rewritten(a, path, lambda w: w.update(use_pickle=True)),
    "needs more than the 192 bytes": resized([100_000, 100_000], [100_000, 1]),
    "far more than a file": resized([100_000, 100_000], [0, 0]),
    "absurdly large": resized([2**62, 2**62], [1, 1]),
    "but the graph takes": resized([8, 6], [6, 1]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_archive_is_refused_under_a_memory_cap(tmp_path, archive, cause):
    DAMAGE[cause](archive, tmp_path / "bad.pt2")
    stderr = refusal(run_of(tmp_path, "bad.pt2"))
    assert cause in stderr and "bad.pt2" in stderr

"""The host does not wait for the GPU in a step that is not logged."""

import pytest
import roundpen
import torch
from torch import nn
from torch.nn import functional as F

BATCH_SIZE, FEW_STEPS, MANY_STEPS = 8, 10, 30
SYNC_WARNING = "called a synchronizing CUDA operation"


class Masking(nn.Module):
    """Tempts a trainer to wait: it assigns a scalar through a mask, has buffers of two types, and
    returns a weight that only the GPU knows."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 3)
        )

    def forward(self, x, mask, y):
        x = x.clone()
        x[mask] = 0.0
        return {"loss": F.cross_entropy(self.layers(x), y), "weight": (y >= 0).sum()}


@pytest.fixture(scope="module")
def masking(tmp_path_factory):
    torch.manual_seed(0)
    # One epoch outlasts every run, since the last step of an epoch is read.
    x = torch.randn(BATCH_SIZE * (MANY_STEPS + 1), 8)
    data = {"x": x, "mask": torch.rand_like(x) < 0.2, "y": x[:, :3].argmax(1)}
    file = roundpen.export(Masking(), data, tmp_path_factory.mktemp("masking") / "model.pt2")
    # Narrowing these integers to the model's booleans needs a check of their range.
    return file, {**data, "mask": data["mask"].long()}


@pytest.mark.parametrize(
    ("placement", "precision"), [("one-rank", "32"), ("nccl-group-of-one", "bf16-mixed")]
)
def test_more_unlogged_steps_make_no_more_syncs(machine, new_run, masking, placement, precision):
    file, data = masking
    trainer = {"warn_on_sync": True, "gradient_clip_val": 1.0, "precision": precision}

    def syncs(steps, save_every):
        length = {"max_steps": steps, "log_every_n_steps": 1000}
        run = new_run(
            f"{steps}-{save_every}",
            checkpoint={"every_n_steps": save_every},
            model={"file": file},
            trainer={**trainer, **length, **machine.ranks(placement)},
        )
        run.change(data={"batch_size": BATCH_SIZE, "train": run.dataset("masked", **data)})
        said = run.train().stderr
        assert run.summary()["step"] == steps
        return said.count(SYNC_WARNING)

    few, many, saved = syncs(FEW_STEPS, 1000), syncs(MANY_STEPS, 1000), syncs(MANY_STEPS, 1)
    machine.skip_the_rest_without_a_gpu("when the host waits")
    # The last step is saved in both runs.
    assert saved - many >= MANY_STEPS - 1, "checkpoints wait, so the count must show them"
    assert many <= few, f"{(many - few) / (MANY_STEPS - FEW_STEPS)} syncs in each unlogged step"

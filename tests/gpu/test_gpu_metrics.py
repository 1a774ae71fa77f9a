"""`[[metric]]` gives the same scores on the GPU as on the CPU."""

import pytest
import roundpen
import torch
from gpu_runs import GpuRun
from torch import nn
from torch.nn import functional as F

CLASSES = 5
SCORES = ["accuracy", "top2", "precision", "recall", "f1", "auc", "perplexity"]
METRICS = [{"kind": "top-k", "k": 2}, {"kind": "confusion"}]
METRICS += [{"kind": kind} for kind in SCORES if kind != "top2"]


class Identity(nn.Module):
    """Gives its input as the logits, in the type that autocast chooses."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.eye(CLASSES))

    def forward(self, x, y):
        logits = F.linear(x, self.matrix)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), y.flatten()), "logits": logits}


@pytest.fixture(scope="module")
def on_the_cpu(machine, tmp_path_factory):
    torch.manual_seed(0)
    y = torch.randint(CLASSES, (50, 7))
    # Halves are exact in every precision, and they make many ties.
    x = (torch.randint(-4, 5, (50, 7, CLASSES)) + 3 * F.one_hot(y, CLASSES)) / 2
    y[:, 1:][torch.rand(50, 6) < 0.2] = -100
    run = GpuRun(tmp_path_factory.mktemp("metrics"), machine, metric=METRICS, optimizer={"lr": 0})
    file = roundpen.export(Identity(), {"x": x, "y": y}, run.folder / "model.pt2")
    dataset = run.dataset("scores", x=x, y=y)
    run.change(model={"file": file}, data={"train": dataset, "val": dataset}).train_on_the_cpu()
    accuracy = (x.argmax(-1) == y)[y >= 0].double().mean().item()
    assert run.values("val/accuracy")[-1] == pytest.approx(accuracy)
    return run


def confusion(run):
    return [record["rows"] for record in run.journal() if record["kind"] == "table"][-1]


@pytest.mark.parametrize(
    ("precision", "placement"),
    [("32", "one-rank"), ("bf16-mixed", "one-rank"), ("16-mixed", "shared-gpu")],
)
def test_scores_equal_the_cpus(machine, new_run, on_the_cpu, precision, placement):
    tables = {name: on_the_cpu.settings[name] for name in ["model", "data", "metric", "optimizer"]}
    run = new_run(**tables, trainer={"precision": precision, **machine.ranks(placement)})
    run.train()
    scores, expected = (
        {name: one.values(f"val/{name}")[-1] for name in SCORES} for one in [run, on_the_cpu]
    )
    assert scores == pytest.approx(expected, rel=1e-5)
    assert confusion(run) == confusion(on_the_cpu)

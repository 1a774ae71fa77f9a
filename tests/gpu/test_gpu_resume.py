"""With `deterministic = true`, a resumed run equals one that never stopped, bit for bit."""

import pytest
import torch
from gpu_runs import PRECISIONS


def assert_identical(resumed, straight):
    torch.testing.assert_close(resumed.weights(), straight.weights(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("placement", "precision"),
    [(placement, p) for placement in ["one-rank", "several-gpus"] for p in PRECISIONS]
    + [("nccl-group-of-one", "bf16-mixed"), ("shared-gpu", "16-mixed")],
)
def test_each_precision_learns_and_resumes_with_dropout(
    machine, new_run, exported, placement, precision
):
    trainer = {"precision": precision, "deterministic": True, **machine.ranks(placement)}
    trainer |= {"max_epochs": 5, "gradient_clip_val": 1.0}
    tables = exported("tagger", dropout=0.2).tables()
    straight, resumed = (new_run(name, **tables, trainer=trainer) for name in ["a", "b"])
    straight.train()
    resumed.train("--set", "trainer.max_steps=7")
    resumed.train("--resume")
    assert_identical(resumed, straight)
    losses = straight.values("val/loss")
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("name", ["cnn", "attention", "rnn"])
def test_each_model_resumes_from_a_checkpoint_saved_during_training(new_run, exported, name):
    """Later steps run while this checkpoint is written. cuDNN and attention draw their own masks."""
    tables = exported(name, dropout=0.2).tables()
    tables["trainer"] = {"precision": "bf16-mixed", "deterministic": True, "log_every_n_steps": 100}
    tables["checkpoint"] = {"every_n_steps": 3, "keep": -1}
    straight, resumed = new_run("straight", **tables), new_run("resumed", **tables)
    straight.train()
    resumed.train("--resume-from", straight.out / "checkpoints" / "step-00000003")
    assert "step-00000003" not in resumed.checkpoints(), "it started from the beginning"
    assert_identical(resumed, straight)

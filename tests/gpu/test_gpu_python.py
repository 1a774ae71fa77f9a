"""A model that lives in Python trains on the GPU as it does there in eager PyTorch."""

import importlib.util
import json
import sys

import pytest
import torch
from harness import ROOT, roundpen
from safetensors.torch import load_file

# The bundle cannot bring NumPy, which has a build for each version of Python.
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("numpy"), reason="numpy is not installed; run: pip install numpy"
)


@pytest.mark.parametrize(
    ("optimizer", "strategy"), [("native", "ddp"), ("python", "ddp"), ("native", "fsdp")]
)
def test_it_equals_eager_pytorch_and_resumes_exactly(machine, ranks, tmp_path, optimizer, strategy):
    trainer = {"device": machine.device, "deterministic": True, "strategy": strategy, **ranks}
    trainer = json.dumps(trainer)
    script = ROOT / "tests" / "portable_script.py"
    roundpen(script, trainer, optimizer, program=[sys.executable], cwd=tmp_path, deadline=300)
    straight, resumed = (
        load_file(tmp_path / n / "model.safetensors") for n in ["straight", "resumed"]
    )
    torch.testing.assert_close(resumed, straight, atol=0, rtol=0)
    torch.testing.assert_close(straight, torch.load(tmp_path / "eager.pt"), atol=1e-4, rtol=0)

"""Fixtures of the GPU tests. Without a GPU they fail, unless `--device cpu` lets the CPU stand in."""

import sys

import pytest
import torch
from harness import ROOT

# The tests write their data with the benchmark's code.
sys.path.insert(0, str(ROOT))

from gpu_runs import GpuRun, Machine


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses the GPU tests on a machine without a GPU",
    )


@pytest.fixture(scope="session")
def machine(request):
    # The models are so small that more threads would only wait for each other.
    torch.set_num_threads(1)
    if request.config.getoption("--device") == "cpu":
        return Machine("cpu", gpus=0)
    assert torch.cuda.is_available(), (
        f"these tests need a GPU, and Python's torch {torch.__version__} finds none; "
        "--device cpu rehearses them without one"
    )
    return Machine("cuda", gpus=torch.cuda.device_count())


@pytest.fixture
def new_run(machine, tmp_path):
    """Makes a run on the machine's device, in a folder of the given name."""
    return lambda name="run", **tables: GpuRun(tmp_path / name, machine, **tables)


@pytest.fixture(params=["one-rank", "nccl-group-of-one", "shared-gpu", "several-gpus"])
def ranks(request, machine):
    """The `[trainer]` settings for each way to place ranks on GPUs."""
    return machine.ranks(request.param)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives a case of `gpu_models` with its files. Each is exported once, as that takes seconds."""
    from gpu_models import Case

    cases = {}

    def case_of(name, dropout=0.0):
        if (name, dropout) not in cases:
            cases[name, dropout] = Case.export(name, dropout, tmp_path_factory.mktemp(name))
        return cases[name, dropout]

    return case_of

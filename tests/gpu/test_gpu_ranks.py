"""However ranks are placed on GPUs, they train as one rank does on the CPU."""

import re

import eager
import pytest
import torch
from gpu_runs import DEADLINE, GpuRun
from harness import roundpen

SETTINGS = {
    "plain": {},
    "accumulating": {"log_every_n_steps": 5, "accumulate_grad_batches": 2},
    "sharded": {"shard_optimizer": True},
}


def test_doctor_finds_every_gpu_and_reduces_over_nccl(machine):
    report = roundpen("doctor", deadline=DEADLINE).stdout
    assert re.search(r"all-reduce, gloo +ok", report), report
    if machine.is_stand_in:
        pytest.skip("doctor ran, but only a GPU can show that NCCL works")
    assert f"GPUs: {machine.gpus}" in report
    assert re.search(r"all-reduce, nccl +ok", report), report


def tagging(exported, settings, **ranks):
    trainer = {"max_epochs": 5, "gradient_clip_val": 1.0, **settings, **ranks}
    return {**exported("tagger").tables(shuffle=False), "trainer": trainer}


@pytest.fixture(scope="module", params=SETTINGS)
def settings(request):
    return SETTINGS[request.param]


@pytest.fixture(scope="module")
def on_the_cpu(machine, exported, tmp_path_factory, settings):
    run = GpuRun(tmp_path_factory.mktemp("cpu"), machine, **tagging(exported, settings))
    return run.train_on_the_cpu()


def test_losses_and_weights_are_the_cpus(machine, new_run, exported, on_the_cpu, settings, ranks):
    run = new_run(**tagging(exported, settings, **ranks))
    said = run.train().stderr
    for metric in ["train/loss", "val/loss"]:
        assert run.values(metric) == pytest.approx(on_the_cpu.values(metric), abs=1e-4)
    torch.testing.assert_close(run.weights(), on_the_cpu.weights(), atol=1e-3, rtol=0)
    if "backend" in ranks:
        assert f"backend {ranks['backend']}" in said
    if not machine.is_stand_in:
        assert "cuda (" in said
        assert run.values("perf/gpu_memory_mib")[-1] > 0


def test_a_channels_last_cnn_trains_through_nccl_as_in_eager_pytorch(machine, new_run, exported):
    """The Reducer's buckets must follow the gradients' layout, and buffers are broadcast."""
    case, ranks = exported("cnn"), machine.ranks("nccl-group-of-one")
    run = eager.same_run(new_run, case, "32", channels_last=True, **ranks)
    run.train()
    expected = eager.train(case, machine.device, "32")
    eager.assert_close_losses(run, expected)
    eager.assert_close_weights(run, expected)

"""A NaN, a signal, a killed rank or a full GPU ends the run, and the message says why."""

import signal
from contextlib import ExitStack

import pytest
import torch
from gpu_runs import DEADLINE
from harness import finish, free_port, is_gone, rank_processes, wait_for

# Far below `trainer.timeout`, which would end the survivors after ten minutes in any case.
SECONDS_TO_NOTICE = 45


def endless(new_run, ranks):
    return new_run(trainer={"max_epochs": -1, **ranks}, checkpoint={"every_n_steps": 10**9})


def wait_until_training(run, processes):
    def ended():
        return [process for process in processes if process.poll() is not None]

    wait_for(lambda: run.values("train/loss") or ended(), DEADLINE)
    assert not ended(), finish(ended()[0], status=None).stderr


def test_a_nan_in_a_step_that_nobody_reads_reaches_no_weight(new_run, ranks):
    x = torch.ones(48, 8)
    x[23] = torch.nan
    run = new_run(trainer={"log_every_n_steps": 4, **ranks})
    run.change(data={"train": run.dataset("nan", x=x, y=torch.arange(48) % 3), "shuffle": False})
    assert "NaN" in run.train(status=1).stderr
    assert all(weight.isfinite().all() for weight in run.weights("failed.safetensors").values())


def test_a_signal_saves_and_ends_all_ranks(new_run, ranks):
    run = endless(new_run, ranks)
    with run.start() as process:
        wait_until_training(run, [process])
        process.send_signal(signal.SIGTERM)
        finish(process, status=75, deadline=DEADLINE)
    assert run.checkpoints()


@pytest.mark.parametrize("ranks", ["shared-gpu", "several-gpus"], indirect=True)
def test_the_launcher_ends_all_ranks_when_one_is_killed(new_run, ranks):
    run = endless(new_run, ranks)
    with run.start() as launcher:
        wait_until_training(run, [launcher])
        processes = rank_processes(launcher)
        processes[1].kill()
        said = finish(launcher, status=1, deadline=SECONDS_TO_NOTICE).stderr
        assert all(map(is_gone, processes.values()))
    assert "rank 1 was killed by SIGKILL" in said
    assert run.summary()["status"] == "failed"


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("ranks", ["shared-gpu", "several-gpus"], indirect=True)
def test_ranks_without_a_launcher_name_the_one_that_was_killed(new_run, ranks, victim):
    run, count = endless(new_run, ranks), ranks["ranks"]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    with ExitStack() as stack:
        environments = ({**common, "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count))
        processes = [stack.enter_context(run.start(env=env)) for env in environments]
        wait_until_training(run, processes)
        processes.pop(victim).kill()
        for survivor in processes:
            said = finish(survivor, status=1, deadline=SECONDS_TO_NOTICE).stderr
            assert f"rank {victim} went missing" in said, said


def test_running_out_of_memory_names_the_settings_that_help(machine, new_run):
    # On a GPU the hidden layer's output takes 4 TiB. Linux might grant that, and then kill something.
    size = 64 if machine.is_stand_in else 1 << 20
    run = new_run(model={"mlp": {"hidden": [size]}})
    dataset = run.dataset("long", x=torch.randn(size, 1), y=torch.arange(size) % 2)
    run.change(data={"batch_size": size, "train": dataset})
    said = run.train(status=0 if machine.is_stand_in else 1).stderr
    machine.skip_the_rest_without_a_gpu("what running out of its memory says")
    assert "out of memory" in said and "data.batch_size" in said

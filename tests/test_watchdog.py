"""Ranks with no launcher above them notice by themselves that one of them is gone."""

import re
import signal
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from harness import Run, blobs, finish, free_port, roundpen, wait_for

TIMEOUT = 9


@contextmanager
def started_by_hand(run, ranks):
    port = free_port()
    common = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with ExitStack() as stack:
        environments = ({**common, "RANK": str(rank)} for rank in range(ranks))
        yield [stack.enter_context(run.start(env=env)) for env in environments]


@contextmanager
def training_by_hand(folder, ranks):
    run = Run(folder, trainer={"max_epochs": -1, "timeout": TIMEOUT})
    run.change(data={"val": None}, checkpoint={"every_n_steps": 10**9})
    with started_by_hand(run, ranks) as processes:
        wait_for(lambda: run.values("train/loss") or processes[0].poll() is not None)
        time.sleep(2)  # Lets each rank's heartbeat report that it is training.
        yield run, processes


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    ("blow", "finding"), [(signal.SIGSTOP, "frozen"), (signal.SIGKILL, "connection closed")]
)
def test_every_other_rank_names_the_missing_one_and_exits(tmp_path, victim, blow, finding):
    with training_by_hand(tmp_path, 3) as (run, processes):
        processes.pop(victim).send_signal(blow)
        for process in processes:
            # The margin is for a loaded machine.
            said = finish(process, status=1, deadline=TIMEOUT + 20).stderr
            account = (
                rf"rank {victim} went missing \(.*{finding}.*last seen in training at step \d+"
            )
            assert re.search(account, said), said
            assert not re.search(r"c10d|[Gg]loo\]|frame #|Exception raised", said), said
        if victim != 0:
            assert run.summary()["status"] == "failed"


def test_a_short_pause_is_no_failure(tmp_path):
    with training_by_hand(tmp_path, 2) as (_, processes):
        processes[0].send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        processes[0].send_signal(signal.SIGCONT)
        processes[1].send_signal(signal.SIGTERM)
        for process in processes:
            finish(process, status=75)


def test_cuda_without_a_gpu_is_an_error_and_auto_says_what_it_chose(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    run = Run(tmp_path, trainer={"device": "cuda"})
    assert "there is no usable GPU" in run.train(status=2, env=hidden).stderr
    assert not run.out.exists()
    assert "cpu (auto: no " in run.train("--set", "trainer.device=auto", env=hidden).stderr


def test_doctor_reports_versions_and_a_real_all_reduce():
    report = roundpen("doctor").stdout
    assert re.search(r"libtorch +2\.13\.\d+ \(/.*libtorch_cpu\.so\)", report)
    assert re.search(r"all-reduce, gloo +ok between 2 local ranks", report)
    assert re.search(r"Rust plugins +cargo 1\.", report)


def test_a_killed_rank_is_noticed_outside_any_collective(tmp_path):
    """As on a GPU, where the survivors wait in CUDA. Here they are in a validation of many minutes."""
    run = Run(
        tmp_path,
        model={"mlp": {"hidden": [2048, 2048]}},
        data={"batch_size": 2, "val": {"file": blobs(tmp_path / "long.safetensors", 10**6)}},
        trainer={"num_sanity_val_steps": -1, "timeout": 600},
    )
    with started_by_hand(run, 2) as (survivor, victim):
        wait_for(run.journal)
        # Processor time, unlike the clock, shows on a loaded machine too that start-up is over.
        cpu_times = psutil.Process(victim.pid).cpu_times
        began = cpu_times().user
        wait_for(lambda: cpu_times().user > began + 3)
        victim.kill()
        said = finish(survivor, status=1, deadline=60).stderr
    assert "rank 1 went missing (its connection closed); it was last seen in validation" in said

"""Ranks that torchrun, mpirun, mpiexec, srun or several launchers of ours start."""

import os
import shutil
import signal
import sys
import time
from contextlib import ExitStack

import pytest
from cues import cue, scripted, wait_at_gate
from harness import (
    BINARY,
    Run,
    assert_same_weights,
    blobs,
    contents,
    finish,
    free_port,
    rank_processes,
    wait_for,
)
from launchers import MPIEXEC, SCRIPT, assert_script_trained
from python_runs import run_script, script_started

TABLES = {
    "model": {"mlp": {"hidden": [16], "dropout": 0.3}},
    "scheduler": {"use": "torch-lr", "config": {"kind": "ExponentialLR", "gamma": 0.9}},
    "checkpoint": {"every_n_steps": 2},
}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The weights of two ranks under our own launcher."""
    run = Run(tmp_path_factory.mktemp("straight"), **TABLES)
    run.train("--ranks", 2)
    return run.weights()


def torchrun(*flags):
    rendezvous = [
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--local-addr=127.0.0.1",
    ]
    return (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *rendezvous,
        *flags,
        "--no-python",
        BINARY,
    )


def kill_rank_1_after_a_checkpoint(run, launcher):
    release = wait_at_gate(run, 1)
    wait_for(lambda: "step-00000004" in run.checkpoints())
    rank_processes(launcher)[1].kill()
    release()


def test_torchrun_restarts_a_killed_rank(tmp_path, straight):
    run = Run(tmp_path, hook=scripted(cue("batch-end", "wait", step=5, rank=1)), **TABLES)
    with run.start(program=torchrun("--max-restarts=1")) as launcher:
        kill_rank_1_after_a_checkpoint(run, launcher)
        assert "at step 4" in finish(launcher).stderr
    assert_same_weights(run.weights(), straight)
    assert [step for step, _ in run.scalars("train/loss")] == list(range(1, 9))


def test_a_restart_by_torchrun_does_not_take_over_a_used_folder(tmp_path):
    run = Run(tmp_path)
    run.train()
    journal = run.journal()
    stderr = run.train(program=torchrun("--max-restarts=1"), status=1).stderr
    assert stderr.count("already holds a run") == 2 and run.journal() == journal


def test_our_launcher_restarts_a_killed_rank(tmp_path, straight):
    run = Run(tmp_path, hook=scripted(cue("batch-end", "wait", step=5, rank=1)), **TABLES)
    with run.start("--ranks", 2, "--max-restarts", 1) as launcher:
        kill_rank_1_after_a_checkpoint(run, launcher)
        assert "restart 1 of 1" in finish(launcher).stderr
    assert_same_weights(run.weights(), straight)


def test_restarts_are_counted(tmp_path):
    run = Run(tmp_path, hook=scripted(cue("batch-end", "fail", step=5)))
    assert run.train("--max-restarts", 2, status=1).stderr.count("the script says to fail") == 3


def test_mpirun(tmp_path, straight):
    mpirun = shutil.which("mpirun")
    assert mpirun, "Open MPI is missing"
    flags = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    run = Run(tmp_path, **TABLES)
    result = run.train(
        program=(mpirun, *flags, "--oversubscribe", "--host", "localhost:2", "-n", 2, BINARY)
    )
    assert result.stderr.count("2 ranks on cpu") == 1
    assert_same_weights(run.weights(), straight)


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        (["-n", 2], []),
        (["-n", 2, "-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2"], ["--master=127.0.0.1"]),
        (["-n", 1], ["--ranks", 2]),
    ],
)
def test_mpich(tmp_path, straight, flags, arguments):
    run = Run(tmp_path, **TABLES)
    stderr = run.train(*arguments, program=(*MPIEXEC, *flags, BINARY)).stderr
    assert stderr.count("2 ranks on cpu") == 1
    assert_same_weights(run.weights(), straight)


def test_mpich_starts_the_ranks_of_a_script(tmp_path):
    result = run_script(tmp_path, SCRIPT, program=(*MPIEXEC, "-n", 2, sys.executable))
    assert_script_trained(tmp_path, result.stdout, ranks=2)


def test_two_jobs_of_mpich_stay_apart_and_one_saves_at_a_signal(tmp_path, straight):
    program = (*MPIEXEC, "-n", 2, BINARY)
    first = Run(tmp_path / "first", **TABLES, trainer={"max_epochs": -1})
    second = Run(tmp_path / "second", **TABLES)
    with first.start(program=program) as launcher:
        wait_for(first.checkpoints)
        second.train(program=program)
        launcher.send_signal(signal.SIGTERM)
        finish(launcher, status=75)
    assert first.checkpoints()[-1] == f"step-{first.summary()['step']:08}"
    assert_same_weights(second.weights(), straight)


def test_bad_input_under_mpich_ends_every_rank(tmp_path):
    run = Run(tmp_path)
    cause = use_the_folder(run)
    stderr = run.train(program=(*MPIEXEC, "-n", 2, BINARY), status=2, deadline=90).stderr
    assert "rank 0 refused its input" in stderr and cause in stderr


def srun(nodes, tasks_a_node):
    """The variables of each task of a step. tests/slurm has the same cases on a real SLURM."""
    step = {
        "JOB_ID": time.monotonic_ns(),
        "STEP_ID": 0,
        "STEP_NUM_TASKS": nodes * tasks_a_node,
        "STEP_NODELIST": f"127.0.0.[1-{nodes}]",
        "STEP_TASKS_PER_NODE": f"{tasks_a_node}(x{nodes})",
    }
    tasks = [
        {**step, "PROCID": task, "NODEID": task // tasks_a_node, "LOCALID": task % tasks_a_node}
        for task in range(nodes * tasks_a_node)
    ]
    return [{f"SLURM_{name}": str(value) for name, value in task.items()} for task in tasks]


def run_tasks(starts, status=0):
    with ExitStack() as stack:
        return [finish(task, status) for task in list(map(stack.enter_context, starts))]


@pytest.mark.parametrize(
    ("layout", "exported", "flags"),
    [
        ((1, 2), {}, []),
        ((1, 2), {"WORLD_SIZE": "2"}, []),
        ((1, 2), {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}, []),
        ((1, 1), {"WORLD_SIZE": "2"}, ["--ranks", 2]),
        ((2, 1), {}, []),
        ((2, 1), {}, ["--nodes", 2, "--max-restarts", 1]),
    ],
)
def test_the_environment_that_srun_gives(tmp_path, straight, layout, exported, flags):
    run = Run(tmp_path, **TABLES)
    run_tasks(run.start(*flags, env=task | exported) for task in srun(*layout))
    assert_same_weights(run.weights(), straight)


def test_the_only_task_of_each_node_starts_its_ranks(tmp_path):
    expected, run = Run(tmp_path / "ours", **TABLES), Run(tmp_path / "srun", **TABLES)
    expected.train("--ranks", 4)
    run_tasks(run.start("--ranks", 4, env=task) for task in srun(2, 1))
    assert_same_weights(run.weights(), expected.weights())
    for result in run_tasks((run.start("--ranks", 4, env=task) for task in srun(2, 1)), status=2):
        assert "already holds a run" in result.stderr


@pytest.mark.slow
def test_a_script_that_is_its_nodes_only_task_starts_its_ranks(tmp_path):
    results = run_tasks([script_started(tmp_path, SCRIPT, 4, env=task) for task in srun(2, 1)])
    assert_script_trained(tmp_path, "".join(result.stdout for result in results), ranks=4)


def test_an_interactive_shell_of_srun_is_no_rank(tmp_path, straight):
    run = Run(tmp_path, **TABLES)
    run.train("--ranks", 2, env=srun(1, 4)[0] | {"SLURM_PTY_PORT": "1"}, deadline=90)
    assert_same_weights(run.weights(), straight)


@pytest.mark.parametrize(("rank", "what"), [(0, "ranks 1, 2 to join"), (2, "rank 0 to answer")])
def test_a_wait_says_what_it_is_for(tmp_path, rank, what):
    port = free_port()
    with Run(tmp_path).start(env=srun(1, 3)[rank] | {"MASTER_PORT": str(port)}) as task:
        said = task.stderr.readline()
    assert f"waiting for {what} at 127.0.0.1:{port}, since SLURM_STEP_NUM_TASKS=3" in said


def start_nodes(stack, runs, *flags):
    master = f"127.0.0.1:{free_port()}"
    common = ["--nodes", len(runs), "--master", master, *flags]
    return [
        stack.enter_context(run.start(*common, "--node-rank", node))
        for node, run in enumerate(runs)
    ]


def test_two_nodes_with_separate_folders_match_one_and_resume(tmp_path, straight):
    runs = [Run(tmp_path / f"node-{node}", **TABLES) for node in [0, 1]]
    for flags in [["--set", "trainer.max_steps=3"], ["--resume"]]:
        with ExitStack() as stack:
            for launcher in start_nodes(stack, runs, *flags):
                finish(launcher)
    assert_same_weights(runs[0].weights(), straight)
    assert runs[1].checkpoints() == [] and (runs[1].out / "logs" / "rank-1.log").exists()


@pytest.mark.parametrize(
    ("rows", "tables", "expected"),
    [
        (48, {"optimizer": {"lr": 0.5}}, "optimizer.0.lr is 0.5 there and 0.01"),
        (45, {}, "rows in data.train is 45 there and 48"),
    ],
)
def test_nodes_that_differ_are_told_how(tmp_path, rows, tables, expected):
    runs = [Run(tmp_path / "node-0"), Run(tmp_path / "node-1", **tables)]
    blobs(runs[1].folder / "blobs-train.safetensors", rows)
    with ExitStack() as stack:
        for launcher in start_nodes(stack, runs):
            stderr = finish(launcher, status=2).stderr
            assert "rank 1 differs from rank 0" in stderr and expected in stderr


def test_a_node_with_another_model_leaves_the_run_folder_alone(tmp_path):
    runs = [Run(tmp_path / f"node-{node}") for node in [0, 1]]
    runs[0].train()
    before = contents(runs[0].out)
    runs[1].change(model={"mlp": {"hidden": [8]}})
    with ExitStack() as stack:
        for launcher in start_nodes(stack, runs, "--resume"):
            assert "rank 1 differs from rank 0" in finish(launcher, status=2).stderr
    assert contents(runs[0].out) == before


def use_the_folder(run):
    (run.out / "checkpoints").mkdir(parents=True)
    return "already holds a run"


def lose_the_data(run):
    (run.folder / "blobs-val.safetensors").unlink()
    return "blobs-val.safetensors, which does not exist"


def misspell_a_key(run):
    run.change(trainer={"max_epoch": 1})
    return 'did you mean "max_epochs"'


@pytest.mark.parametrize(
    ("node", "spoil"), [(0, use_the_folder), (1, lose_the_data), (0, misspell_a_key)]
)
def test_bad_input_on_one_node_ends_the_other_with_its_cause(tmp_path, node, spoil):
    runs = [Run(tmp_path / f"node-{node}") for node in [0, 1]]
    cause = spoil(runs[node])
    with ExitStack() as stack:
        launchers = start_nodes(stack, runs, "--ranks", 4)
        said = [finish(launcher, status=2, deadline=90).stderr for launcher in launchers]
    assert said[node].count(cause) == 1, said
    assert f"rank {2 * node} refused its input" in said[1 - node] and cause in said[1 - node], said


def test_a_refusal_waits_for_a_late_rank_that_has_no_launcher(tmp_path):
    run = Run(tmp_path)
    cause = use_the_folder(run)
    env = {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
    with run.start(env={**env, "RANK": "0"}) as main:
        assert cause in main.stderr.readline()
        assert cause in run.train(env={**env, "RANK": "1"}, status=2, deadline=90).stderr
        finish(main, status=2, deadline=30)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_is_named_within_the_timeout_and_ended_by_its_launcher(tmp_path, frozen):
    hook = scripted(cue("batch-end", "wait", step=2, rank=frozen))
    runs = [
        Run(tmp_path / f"node-{node}", hook=hook, trainer={"timeout": "15s"}) for node in [0, 1]
    ]
    with ExitStack() as stack:
        launchers = start_nodes(stack, runs)
        wait_at_gate(runs[frozen], frozen)
        # Lets a heartbeat, of which there are four a second, report the rank's step.
        time.sleep(3)
        rank_processes(launchers[frozen])[frozen].suspend()
        # The margin is for a loaded machine.
        stderr = finish(launchers[1 - frozen], status=1, deadline=15 + 20).stderr
        assert f"rank {frozen} was frozen for 15s" in finish(launchers[frozen], 1, 60).stderr
    assert f"rank {frozen}" in stderr and "training at step 2" in stderr, stderr

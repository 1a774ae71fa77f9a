"""The manual's batch script and other uses of `srun`, on a real SLURM."""

import re
import sys

import pytest
import slurm_cluster
from cues import cue, scripted
from harness import ROOT, Run, assert_same_weights, wait_for
from launchers import MPIEXEC, SCRIPT, assert_script_trained
from python_runs import write_script

pytestmark = pytest.mark.timeout(1200)

MODEL = {"mlp": {"hidden": [16], "dropout": 0.3}}
TRAIN = "roundpen train run.toml"


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster.running() as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The weights of four ranks under our own launcher."""
    run = Run(tmp_path_factory.mktemp("straight"), model=MODEL)
    run.train("--ranks", 4)
    return run.weights()


class BatchJob:
    """The manual's script, as it stands there, on a run that goes on until `finish` is called."""

    def __init__(self, slurm, run, *flags, command=None, env=None):
        script = re.search(
            r"```sh\n(#!/bin/bash\n.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL
        )[1]
        if command:
            script = script.replace(f"{TRAIN} --resume", command)
        (run.folder / "job.sh").write_text(script)
        self.slurm, self.run = slurm, run.change(trainer={"max_epochs": -1})
        self.number = slurm.submit("--output=job.log", *flags, "job.sh", cwd=run.folder, env=env)

    def log(self):
        return (self.run.folder / "job.log").read_text()

    def wait_for_state(self, state, restarts):
        def is_reached():
            job = self.slurm.job(self.number)
            assert job["JobState"] not in {"FAILED", "TIMEOUT"}, self.log()
            return (job["JobState"], job["Restarts"]) == (state, str(restarts))

        wait_for(is_reached, 300, pause=0.5)

    def wait_for_updates(self):
        before = len(self.run.scalars("train/loss"))
        wait_for(lambda: len(self.run.scalars("train/loss")) > before, 300, pause=0.5)

    def saved_step(self):
        summary = self.run.summary()
        assert summary["status"] == "interrupted", self.log()
        assert self.run.checkpoints()[-1] == f"step-{summary['step']:08}"
        return summary["step"]

    def near_the_time_limit(self):
        """Moves the limit to where SLURM's next look at it sends the script's signal."""
        minutes, seconds = map(int, self.slurm.job(self.number)["RunTime"].split(":")[1:])
        self.slurm.change(self.number, f"TimeLimit={minutes + 3}:{seconds}")

    def start_again(self):
        """SLURM would hold a requeued job for two minutes. A node refuses one that is back at once."""
        self.slurm.change(self.number, "TimeLimit=4:00:00")
        self.slurm.change(self.number, "StartTime=now+5")

    def finish(self, restarts):
        """Lets the requeued job end after three more updates, and gives their number in all."""
        steps = self.saved_step() + 3
        self.run.change(trainer={"max_steps": steps})
        self.start_again()
        self.wait_for_state("COMPLETED", restarts)
        assert self.run.summary()["status"] == "finished"
        assert [step for step, _ in self.run.scalars("train/loss")] == list(range(1, steps + 1))
        return steps


def slow_run(path):
    return Run(path, model=MODEL, hook=scripted(cue("batch-end", "sleep", seconds=0.5)))


def assert_equals_a_straight_run(run, steps, ranks):
    straight = Run(
        run.folder / "straight", model=MODEL, trainer={"max_epochs": -1, "max_steps": steps}
    )
    straight.train("--ranks", ranks)
    assert_same_weights(run.weights(), straight.weights())


def test_the_manuals_script_saves_before_each_time_limit_requeues_and_resumes(slurm, tmp_path):
    job = BatchJob(slurm, slow_run(tmp_path))
    for restarts in [1, 2]:
        job.wait_for_updates()
        job.near_the_time_limit()
        job.wait_for_state("PENDING", restarts)
        job.saved_step()
        if restarts == 1:
            job.start_again()
    steps = job.finish(restarts=2)
    assert job.log().count("8 ranks on cpu") == 3 and job.log().count("resuming from") == 2
    assert_equals_a_straight_run(job.run, steps, ranks=8)


def test_the_script_with_one_task_a_node_survives_preemption(slurm, tmp_path):
    run = slow_run(tmp_path).change(trainer={"ranks": 4})
    job = BatchJob(slurm, run, "--ntasks-per-node=1")
    job.wait_for_updates()
    slurm.run("srun", "--partition=urgent", "--ntasks=8", "true")
    job.wait_for_state("PENDING", restarts=1)
    assert "DUE TO PREEMPTION" in job.log()
    assert_equals_a_straight_run(run, job.finish(restarts=1), ranks=4)


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tmp_path):
    job = BatchJob(slurm, slow_run(tmp_path), "--ntasks-per-node=1")
    job.wait_for_updates()
    slurm.run("scancel", job.number)
    wait_for(slurm.is_idle, pause=0.5)
    job.wait_for_state("CANCELLED", restarts=0)
    assert job.saved_step() > 0


def test_bad_input_fails_the_job_and_does_not_requeue_it(slurm, tmp_path):
    run = Run(tmp_path)
    (tmp_path / "blobs-val.safetensors").unlink()
    job = BatchJob(slurm, run, "--ntasks-per-node=2")
    wait_for(lambda: slurm.job(job.number)["JobState"] == "FAILED", pause=0.5)
    assert slurm.job(job.number)["ExitCode"] == "2:0" and "does not exist" in job.log()


def test_a_job_of_an_array_requeues_only_itself(slurm, tmp_path):
    # The last job to start keeps the number of the array.
    command = "sh -c '[ $SLURM_ARRAY_TASK_ID = 1 ] && exit 75; sleep 600'"
    flags = ["--array=0-1", "--ntasks-per-node=1", "--gpus-per-node=1"]
    array = BatchJob(slurm, Run(tmp_path), *flags, command=command).number
    wait_for(lambda: slurm.job(f"{array}_1")["Restarts"] == "1", pause=0.5)
    other = slurm.job(f"{array}_0")
    assert (other["JobState"], other["Restarts"]) == ("RUNNING", "0")


def test_a_python_script_with_workers_saves_requeues_and_resumes(slurm, tmp_path):
    code = """
        model, data = Noisy(), Augmented(eager_loop.points(48))
        model.register_forward_hook(lambda *_: time.sleep(float(sys.argv[2])))
        roundpen.Trainer(sys.argv[1]).fit(model, data, resume=True)
    """
    env = write_script(tmp_path, code)
    run = Run(tmp_path, model={}, data={"train": None, "val": None, "num_workers": 1})
    command = f"{sys.executable} script.py run.toml 0.5"
    job = BatchJob(slurm, run, "--ntasks-per-node=1", command=command, env=env)
    job.wait_for_updates()
    job.near_the_time_limit()
    job.wait_for_state("PENDING", restarts=1)
    job.finish(restarts=1)
    resumed = run.weights()
    run.change(out="straight", trainer={"ranks": 2})
    slurm.run(sys.executable, "script.py", "run.toml", 0, cwd=tmp_path, env=env)
    assert_same_weights(resumed, run.weights("../straight/model.safetensors"))


@pytest.mark.parametrize(
    ("allocation", "script"),
    [
        ("--nodes=2 --ntasks=4", f"srun {TRAIN}"),
        ("--nodes=2 --ntasks=4", f"srun --mpi=pmi2 {TRAIN}"),
        ("--nodes=2 --ntasks=4", f"srun --distribution=cyclic {TRAIN}"),
        (
            "--nodes=2 --ntasks=4",
            f"export WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=2222; srun {TRAIN}",
        ),
        ("--nodes=2 --ntasks=4", f"export WORLD_SIZE=4 RANK=$SLURM_PROCID; srun {TRAIN}"),
        ("--nodes=2 --ntasks=4", f"{MPIEXEC[0]} {TRAIN} --master node1"),
        ("--nodes=2 --ntasks-per-node=1", f"srun {TRAIN} --ranks 4"),
        ("--nodes=2 --ntasks-per-node=1", f"srun {TRAIN} --ranks 4 --nodes 2 --max-restarts 1"),
        ("--nodes=2 --ntasks-per-node=1", f"export WORLD_SIZE=4; srun {TRAIN}"),
        ("--nodes=1 --ntasks=4", f"export WORLD_SIZE=4; {TRAIN} --ranks 4"),
    ],
)
def test_ways_to_write_a_batch_script(slurm, tmp_path, straight, allocation, script):
    run = Run(tmp_path, model=MODEL)
    flags = [*allocation.split(), "--wait", "--output=job.log", f"--wrap={script}"]
    result = slurm.run("sbatch", *flags, cwd=tmp_path, status=None)
    assert result.returncode == 0, (tmp_path / "job.log").read_text()
    assert_same_weights(run.weights(), straight)


@pytest.mark.parametrize(("tasks", "arguments"), [(4, []), (2, [4])])
def test_srun_starts_a_python_script(slurm, tmp_path, tasks, arguments):
    env = write_script(tmp_path, SCRIPT) | {"WORLD_SIZE": "4"}
    command = ["srun", "--nodes=2", f"--ntasks={tasks}", sys.executable, "script.py", *arguments]
    assert_script_trained(tmp_path, slurm.run(*command, cwd=tmp_path, env=env).stdout, ranks=4)


# Its keyboard stays open, since srun ends its step once that is gone.
TERMINAL = """
import os, pty, sys
keyboard, keys = os.pipe()
os.write(keys, sys.argv[1].encode())
os.dup2(keyboard, 0)
sys.exit(pty.spawn(sys.argv[2:]) != 0)
"""


def at_a_terminal(slurm, path, command, typed=None, env=None):
    """Runs `command` on a terminal, types a line into it, and gives what the screen showed."""
    arguments = [f"{typed}; exit\n" if typed else "", *command.split()]
    # salloc starts the shell that this variable names.
    env = {"SHELL": "/bin/bash", **(env or {})}
    result = slurm.run(sys.executable, "-c", TERMINAL, *arguments, cwd=path, env=env, status=None)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize(
    ("command", "typed"),
    [
        ("srun -n 4 --pty bash --norc", f"{TRAIN} --ranks 4"),
        ("srun -N 2 --pty bash --norc", f"{TRAIN} --ranks 4"),
        ("srun -n 4 --pty bash --norc", f"srun --overlap {TRAIN}"),
        ("salloc -n 4", f"srun sh -c 'timeout 300 {TRAIN}; exit $?'"),
        (f"srun -n 4 --pty {TRAIN}", None),
    ],
)
def test_interactive_jobs(slurm, tmp_path, straight, command, typed):
    run = Run(tmp_path, model=MODEL)
    assert "4 ranks on cpu" in at_a_terminal(slurm, tmp_path, command, typed)
    assert_same_weights(run.weights(), straight)


def test_a_python_script_in_an_interactive_shell_starts_its_own_ranks(slurm, tmp_path):
    env, typed = write_script(tmp_path, SCRIPT), f"{sys.executable} script.py 2"
    screen = at_a_terminal(slurm, tmp_path, "srun -n 4 --pty bash --norc", typed, env)
    assert_script_trained(tmp_path, screen, ranks=2)


def test_a_task_that_waits_for_the_others_says_so(slurm, tmp_path):
    Run(tmp_path)
    only_the_first = f'[ "$SLURM_PROCID" != 0 ] || exec {TRAIN}'
    with slurm.start("srun", "-N2", "-n4", "sh", "-c", only_the_first, cwd=tmp_path) as step:
        said = next(line for line in step.stderr if not line.startswith("srun:"))
    assert "waiting for ranks 1, 2, 3 to join at node1:" in said

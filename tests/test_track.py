"""`roundpen.track` in a loop of the user's own: the handle, ranks, resume and crashes."""

import argparse
import dataclasses
import json
import math
import os
import pickle
import re
import shutil
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from components import component, kit
from harness import ROOT, Run, contents, finish, roundpen, started, wait_for
from PIL import Image
from roundpen import SettingsError, track
from tracked import board, csv_points, journal, of_kind, points, statuses, steps, summary

MANUAL = (ROOT / "docs/tracking.md").read_text()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def script(folder, code, **env):
    """A running script that has imported roundpen."""
    code = f"import os, signal, sys, time\nimport roundpen\n{textwrap.dedent(code)}"
    return started("-c", code, program=[sys.executable], cwd=folder, env=env)


def run_script(folder, code, status=0, **env):
    with script(folder, code, **env) as process:
        return finish(process, status)


def log_losses(out, numbers, value=1.0, **options):
    with track(out, ["csv", "tensorboard"], **options) as run:
        for step in numbers:
            run.log_scalars({"loss": value / (step + 1)}, step=step)
    return run


def test_it_neither_imports_nor_loads_torch_and_compiles_a_plugins_file(tmp_path, out):
    shutil.copy(component("replaying-tracker"), tmp_path / "own.wasm")
    code = """
        import numpy as np
        with roundpen.track("out", [{"use": "own.wasm"}, {"use": "csv"}], {"lr": 0.1}) as run:
            run.log_scalars({"loss": np.float32(0.5)}, step=12)
            run.log_image("noise", np.zeros((4, 4)))
        roundpen.current().trackers.log_text("nowhere", "x")
        assert "torch" not in sys.modules and "torch" not in open("/proc/self/maps").read()
    """
    said = run_script(tmp_path, code, ROUNDPEN_CACHE=str(tmp_path / "cache")).stderr
    assert f"compiling plugin {tmp_path}/own.wasm" in said
    assert csv_points(out, "loss") == [(12, 0.5)]
    assert [(own["name"], own["undelivered"]) for own in summary(out)["trackers"]] == [
        ("own", 0),
        ("csv", 0),
    ]


def test_the_whole_handle_takes_arrays_tensors_and_images(tmp_path, out):
    import torch

    @dataclasses.dataclass
    class Optimizer:
        lr: float = np.float32(0.5)

    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10
    tensor = torch.tensor(pixels).permute(2, 0, 1)
    images = [
        pixels,
        pixels / 255,
        tensor,
        (tensor / 255).requires_grad_(),
        Image.fromarray(pixels),
    ]
    scalars = {"a": torch.ones(1, requires_grad=True), "b": torch.tensor(2).bfloat16(), "c": 3}
    scalars |= {"d": np.array([[4.0]]), "e": np.int8(5), "f": -math.inf, "g": True}
    (tmp_path / "notes.txt").write_text("größe")
    config = argparse.Namespace(optimizer=Optimizer(), data=tmp_path, clip=math.inf, ids={1: (2,)})
    with track(out, ["csv", {"use": "tensorboard"}], config, name="all kinds") as run:
        assert (run.names, run.is_active) == (["csv", "tensorboard"], True)
        run.log_scalars(scalars, step=torch.tensor(3), epoch=np.int64(1))
        for step, image in enumerate(images, 3):
            run.log_image("picture", image, step)
        run.log_image("deep", Image.fromarray(np.array([[0, 257, 65535]], np.uint16)))
        run.log_histogram("weights", torch.tensor([0.0, 1.0, 4.0, math.nan]), bins=2)
        run.log_table("words", ["word", "count"], [["a", np.int64(1)], [None, math.nan]])
        run.log_artifact("notes/first.txt", tmp_path / "notes.txt")
        run.named("csv").log_text("private", "for one", step=8)

    start, config, *_, last = journal(out)
    assert (start["name"], start["run_id"], last["status"]) == ("all kinds", run.run_id, "finished")
    assert config["values"] == {
        "optimizer": {"lr": 0.5},
        "data": str(tmp_path),
        "clip": "Infinity",
        "ids": {"1": [2]},
    }
    expected = {"a": 1, "b": 2, "c": 3, "d": 4, "e": 5, "f": -math.inf, "g": 1}
    assert {name: csv_points(out, name) for name in scalars} == {
        name: [(3, value)] for name, value in expected.items()
    }
    assert (run.summary["metrics"], run.summary["step"], run.summary["epoch"]) == (expected, 8, 1)
    *pictures, deep = (np.asarray(Image.open(out / r["file"])) for r in of_kind(out, "image"))
    assert np.array_equal(pictures, [pixels] * 5) and deep.tolist() == [[0, 1, 255]]
    assert [event.step for event in board(out).Images("picture")] == [3, 4, 5, 6, 7]
    [histogram], [table] = of_kind(out, "histogram"), of_kind(out, "table")
    assert (histogram["edges"], histogram["counts"], histogram["step"]) == ([0, 2, 4], [2, 1], 7)
    assert table["rows"] == [["a", 1], [None, "NaN"]]
    assert (out / of_kind(out, "artifact")[0]["file"]).read_text() == "größe"
    assert of_kind(out, "text")[0]["tracker"] == "csv"


def test_without_steps_no_value_lands_on_another(out):
    for _ in range(2):
        with track(out, "csv", resume=True) as run:
            for value in (1.0, 2.0):
                run.log_scalars({"loss": value})
                run.log_scalars({"accuracy": value})
    expected = [(0, 1.0), (1, 2.0), (2, 1.0), (3, 2.0)]
    assert csv_points(out, "loss") == csv_points(out, "accuracy") == expected


MISTAKES = [
    (lambda run: run.log_scalars({"loss": "0.5"}), 'scalar "loss" is a str'),
    (lambda run: run.log_scalars({"loss": None}), 'scalar "loss" is a NoneType'),
    (lambda run: run.log_scalars({"loss": np.zeros(3)}), 'scalar "loss" has shape (3,)'),
    (lambda run: run.log_scalars({"loss": np.complex64(1j)}), "holds no real numbers"),
    (lambda run: run.log_scalars(0.5), "scalars are a dict"),
    (lambda run: run.log_scalars({"": 1}), "name is empty"),
    (lambda run: run.log_scalars({"loss": 1}, step=-1), "step is -1; give a whole number"),
    (lambda run: run.log_scalars({"loss": 1}, step=2**64), "give a whole number"),
    (lambda run: run.log_text("a", "b", epoch=0.5), "epoch is 0.5"),
    (lambda run: run.log_image("a", np.zeros((2, 3, 8, 8))), "give 2 or 3 dimensions"),
    (lambda run: run.log_image("a", np.zeros((8, 8, 2))), "give 1, 3 or 4 channels"),
    (lambda run: run.log_image("a", np.zeros((0, 8))), "has no pixels"),
    (lambda run: run.log_image("a", "cat.png"), 'image "a" is a str'),
    (lambda run: run.log_table("a", ["x"], [[1, 2]]), "row 1 has 2 cells"),
    (lambda run: run.log_artifact("../a", __file__), "must be a relative path"),
    (lambda run: run.log_artifact("a", ROOT / "missing"), "cannot read"),
    (lambda run: run.log_artifact("a", ROOT), "is a folder"),
    (lambda run: run.log_config([1]), "give a dict"),
    (lambda run: run.named("cvs"), 'no tracker "cvs"; known: csv'),
    (lambda run: run.finish("done"), "give one of finished"),
    (lambda run: run.finish() or run.log_text("a", "b"), "the run has finished"),
]


def test_a_mistake_is_the_same_error_on_every_rank(out):
    other, main = (track(out, "csv", rank=rank, ranks=2) for rank in (1, 0))
    assert (main.is_active, other.is_active, other.run_id) == (True, False, main.run_id)
    for mistake, expected in MISTAKES:
        messages = {str(pytest.raises(ValueError, mistake, run).value) for run in (main, other)}
        assert len(messages) == 1 and expected in messages.pop()
    assert [record["kind"] for record in journal(out)] == ["start", "finish"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"trackers": ["tensorbord"]}, 'did you mean "tensorboard"'),
        ({"trackers": [{"use": "csv", "confg": {}}]}, "trackers.0.confg is an unknown key; did"),
        ({"trackers": [{"name": "csv"}]}, "trackers.0.use is missing"),
        ({"trackers": ["csv", "csv"]}, 'trackers.1.name "csv" is taken'),
        ({"trackers": [{"use": "report", "config": {"every_second": 1}}]}, "every_second"),
        ({"trackers": ["early-stopping"]}, "is a hook, not a tracker"),
        ({"trackers": ["missing.wasm"]}, "cannot read"),
        ({"trackers": [object()]}, "trackers.0.use is <object"),
        ({"tracker_wait": "soon"}, 'tracker_wait is wrong: "soon" is no duration'),
        ({"config": {"": 1}}, "name is empty"),
        ({"resume": "last"}, "resume is 'last'"),
    ],
)
def test_bad_settings_are_refused_on_every_rank_and_leave_nothing(out, arguments, expected):
    for rank in (0, 1):
        with pytest.raises(SettingsError, match=re.escape(expected)):
            track(out, rank=rank, ranks=2, **arguments)
    assert not out.exists()


def test_a_used_folder_is_refused_on_every_rank_and_stays_as_it_is(tmp_path):
    for first_ranks in [(0,), (0, 1), (1, 0)]:
        out = tmp_path / str(first_ranks)
        for rank in first_ranks:
            log_losses(out, range(3), rank=rank, ranks=len(first_ranks))
        before = contents(out)
        for rank in (1, 0):
            with pytest.raises(SettingsError, match="already holds a run; pass resume=True"):
                track(out, rank=rank, ranks=2)
        assert contents(out) == before

    trained = Run(tmp_path / "trained")
    with pytest.raises(SettingsError, match="run.toml that roundpen.track did not write"):
        track(trained.folder, resume=True)
    with track(tmp_path / "busy"), pytest.raises(SettingsError, match="in use by another run"):
        track(tmp_path / "busy", resume=True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 SLURM_PROCID=1", (2, 4)),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 2)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=0", (3, 4)),
        ("PMI_RANK=1 PMI_SIZE=3", (1, 3)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=8 LOCAL_RANK=-1", (1, 2)),
        ("RANK=2 WORLD_SIZE=2", "cannot be rank 2 of 2"),
        ("RANK=one", "RANK=one in the environment"),
        ("WORLD_SIZE=2", "no RANK"),
    ],
)
def test_the_rank_comes_from_the_launchers_variables(out, monkeypatch, variables, expected):
    # Another test may have left a process group in this process.
    monkeypatch.delitem(sys.modules, "torch.distributed", raising=False)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    if isinstance(expected, str):
        assert expected in str(pytest.raises(SettingsError, track, out).value)
    else:
        with track(out) as run:
            assert (run.rank, run.ranks, run.is_active) == (*expected, expected[0] == 0)


LOOP = """
    with roundpen.track("out", ["csv", {"use": "csv", "name": "each", "all_ranks": True}]) as run:
        for step in range(3):
            run.log_scalars({"rank": run.rank}, step=step)
        print(run.run_id, flush=True)
        if os.environ.get("STOPS"):
            os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.mark.parametrize("first", [0, 1])
def test_ranks_share_an_id_and_none_waits_for_one_that_is_absent_or_stopped(tmp_path, out, first):
    with script(tmp_path, LOOP, RANK=str(first), WORLD_SIZE="3", STOPS="1") as stopped:
        run_id = stopped.stdout.readline()
        assert run_script(tmp_path, LOOP, RANK=str(1 - first), WORLD_SIZE="3").stdout == run_id
        wait_for(lambda: psutil.Process(stopped.pid).status() == psutil.STATUS_STOPPED)
        stopped.send_signal(signal.SIGCONT)
        finish(stopped)
    assert journal(out)[0]["run_id"] == run_id.strip()
    assert csv_points(out, "rank") == [(0, 0), (1, 0), (2, 0)]
    assert csv_points(out, "rank", "plugins/each/rank-1") == [(0, 1), (1, 1), (2, 1)]


def test_an_id_is_new_for_each_run_and_the_same_on_nodes_without_a_shared_folder(out, monkeypatch):
    def ids_of_two_nodes():
        found = set()
        for rank in (0, 1):
            with track(out, rank=rank, ranks=2) as run:
                found.add(run.run_id)
            shutil.rmtree(out)
        return found

    assert len(ids_of_two_nodes()) == 2
    jobs = []
    for variables in [
        "SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=7",
        "SLURM_JOB_ID=8",
        "ROUNDPEN_JOB_ID=a",
    ]:
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        jobs += ids_of_two_nodes()
    assert len(jobs) == len(set(jobs)) == 3


@pytest.mark.parametrize("resume", [True, 4])
def test_resuming_at_an_earlier_step_rewinds_the_trackers(out, resume):
    first = log_losses(out, range(9), config={"lr": 1, "seed": 2})
    second = log_losses(out, range(5, 7), 7.0, config={"lr": 3, "seed": 2}, resume=resume)
    expected = [(step, (1 if step < 5 else 7) / (step + 1)) for step in range(7)]
    assert points(out, "loss") == csv_points(out, "loss") == expected
    assert [event.step for event in board(out).Scalars("loss")] == list(range(7))
    assert [record["step"] for record in of_kind(out, "rewind")] == [4]
    assert [r["values"] for r in of_kind(out, "config")] == [{"lr": 1, "seed": 2}, {"lr": 3}]
    assert (second.run_id, statuses(out), summary(out)["step"]) == (first.run_id, ["finished"], 6)


def test_what_a_resumed_loop_logs_before_its_first_step_voids_nothing_and_is_kept(out):
    def attempt(epochs):
        with track(out, "csv", resume=True) as run:
            run.log_scalars({"parameters": 10}, step=0)
            run.log_text("began", f"at epoch {epochs[0]}")
            for epoch in epochs:
                for step in (epoch * 10 + 5, epoch * 10 + 10):
                    run.log_scalars({"loss": step}, step=step)
                run.log_scalars({"accuracy": epochs[0]}, step=epoch)

    attempt(range(4))
    attempt(range(2, 3))
    assert steps(out, "loss") == [5, 10, 15, 20, 25, 30]
    assert csv_points(out, "accuracy") == [(0, 0), (1, 0), (2, 2)]
    assert [record["text"] for record in of_kind(out, "text")] == ["at epoch 0", "at epoch 2"]
    assert len(of_kind(out, "rewind")) == 1


def test_a_resume_that_repeats_nothing_keeps_everything(out):
    log_losses(out, range(3), resume=True)
    before = (out / "journal.jsonl").read_bytes()
    with pytest.raises(ZeroDivisionError), track(out, "csv", {"a": 1}, resume=True):
        raise ZeroDivisionError
    assert (out / "journal.jsonl").read_bytes() == before
    with track(out, "csv", resume=True) as run:
        run.log_scalars({"test": 1.0}, step=0)
    log_losses(out, range(3, 5), resume=True)
    assert (steps(out, "loss"), steps(out, "test")) == ([0, 1, 2, 3, 4], [0])


def test_a_loop_can_go_back_while_it_runs(out):
    with track(out, "csv") as run:
        for step in range(6):
            run.log_scalars({"loss": 99 if step > 2 else 1}, step=step)
        wait_for((out / "plugins/csv/metrics.csv").exists)
        run.rewind(2)
        run.log_scalars({"loss": 1}, step=3)
    assert csv_points(out, "loss") == [(step, 1) for step in range(4)]


@pytest.mark.parametrize(
    ("ending", "exit_status", "status"),
    [
        ("with run: 1 / 0", 1, "failed"),
        ("with run: raise KeyboardInterrupt", -signal.SIGINT, "interrupted"),
        ("with run: sys.exit(0)", 0, "finished"),
        ("1 / 0", 1, "failed"),
        ("del run", 0, "finished"),
    ],
)
def test_however_the_script_ends_the_trackers_hear_of_it(
    tmp_path, out, ending, exit_status, status
):
    code = f'run = roundpen.track("out", "csv")\nrun.log_scalars({{"loss": 1}}, step=1)\n{ending}'
    run_script(tmp_path, code, exit_status)
    assert (statuses(out), summary(out)["status"]) == ([status], status)
    assert status in (out / "plugins/csv/run.csv").read_text()


def test_after_a_kill_replay_finishes_the_run(tmp_path, out):
    code = """
        with roundpen.track("out", ["csv", "tensorboard"]) as run:
            for step in range(5000):
                run.log_scalars({"loss": step}, step=step)
            print(flush=True)
            time.sleep(600)
    """
    with script(tmp_path, code) as process:
        process.stdout.readline()
        kit("replay", out)
        # Its trackers would rename files during the copy.
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        copy = shutil.copytree(out, tmp_path / "copy")
        kit("replay", copy)
        assert statuses(out) == statuses(copy) == [], "the run is still going on"
    kit("replay", out, "--follow")
    assert csv_points(out, "loss") == [(step, step) for step in range(5000)]
    assert statuses(out) == ["failed"] and "failed" in (out / "plugins/csv/run.csv").read_text()
    assert (summary(out)["status"], summary(out)["metrics"]) == ("failed", {"loss": 4999})
    log_losses(out, [4000], resume=True)
    assert (steps(out, "loss"), statuses(out)) == (list(range(4001)), ["finished"])


def test_forked_workers_write_nothing_and_keep_no_lock(tmp_path, out):
    code = """
        import multiprocessing
        def work(run, has_logged):
            run.log_scalars({"loss": 99}, step=1)
            run.finish()
            has_logged.set()
            time.sleep(600)
        forking = multiprocessing.get_context("fork")
        for step in (1, 2):
            with roundpen.track("out", "csv", resume=True) as run:
                run.log_scalars({"loss": 1}, step=step)
                while not os.path.exists("out/trackers/csv.json"):
                    time.sleep(0.01)
                has_logged = forking.Event()
                forking.Process(target=work, args=(run, has_logged), daemon=True).start()
                has_logged.wait()
    """
    assert "warning:" not in run_script(tmp_path, code).stderr
    assert csv_points(out, "loss") == points(out, "loss") == [(1, 1), (2, 1)]


def test_a_trap_is_caught_although_the_program_has_reset_its_signal_handlers(tmp_path, out):
    code = f"""
        acts = ["trap", "recurse", {{"leak": 5000}}]
        plugin = {str(component("unruly-tracker"))!r}
        trackers = [
            {{"use": plugin, "name": str(n), "config": {{"act": act, "from": 1}}}}
            for n, act in enumerate(acts)
        ]
        with roundpen.track("out", trackers, tracker_wait=120) as run:
            for number in (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE):
                signal.signal(number, signal.SIG_DFL)
            run.log_scalars({{"loss": 1}}, step=1)
    """
    run_script(tmp_path, code)
    assert [own["disabled"] for own in summary(out)["trackers"]] == [True] * 3


def test_threads_keep_their_own_steps_and_a_pickled_handle_does_nothing(out):
    with track(out) as run, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: run.log_scalars({"step": step}, step=step), range(2000)))
        pickle.loads(pickle.dumps(run)).log_scalars({"step": -1}, step=1)
    assert sorted(points(out, "step")) == [(step, step) for step in range(2000)]


def test_the_folder_keeps_the_trackers_for_replay_without_their_secrets(tmp_path, out, monkeypatch):
    shutil.copy(component("unruly-tracker"), tmp_path)
    monkeypatch.chdir(tmp_path)
    config = {"act": "trap", "upload": "http://me:s3cret@127.0.0.1/"}
    with track("out", {"use": "unruly-tracker.wasm", "config": config}) as run:
        run.log_scalars({"loss": 1})
    assert run.summary["trackers"][0]["undelivered"] == 3
    assert "s3cret" not in (out / "run.toml").read_text()
    mended = ["--tracker", "unruly-tracker", "--config", "act=behave"]
    assert "3 records delivered" in kit("replay", out, *mended, cwd=ROOT).stdout


def test_the_manuals_loop_runs_and_resumes(tmp_path):
    code = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    out = tmp_path / "runs/line"
    crashing = code.replace("        weight -= ", "        assert step < 130\n        weight -= ")
    run_script(tmp_path, crashing, status=1)
    run_script(tmp_path, code)
    assert [step for step, _ in csv_points(out, "loss")] == list(range(200))
    assert csv_points(out, "loss")[-1][1] < 1e-6
    assert json.loads((tmp_path / "checkpoint.json").read_text())["step"] == 200
    [command] = re.findall(
        r"^roundpen (replay runs/line --tracker .*?) *(?:#.*)?$", MANUAL, re.MULTILINE
    )
    roundpen(*command.split(), cwd=tmp_path)
    assert (out / "plugins/report/report.html").exists()

"""`roundpen.Trainer` as a guest in a Python process: ranks, signals, exceptions and kills."""

import gc
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import eager_loop
import numpy as np
import psutil
import pytest
import roundpen
import torch
from components import component
from cues import cue, scripted
from eager_loop import assert_close, points, settings
from harness import Run, finish, free_port, is_gone, wait_for
from harness import roundpen as command
from python_models import Noisy, Plain
from python_runs import TORCHRUN, run_script, script_started
from safetensors.torch import load_file


def test_importing_the_package_does_not_import_torch():
    command(
        "-c", "import roundpen, sys; assert 'torch' not in sys.modules", program=[sys.executable]
    )


def children():
    """Earlier tests in this process may have left some, such as the workers of torch.compile."""
    return set(psutil.Process().children())


def state_of_process():
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGCHLD]
    return {
        "handlers": [signal.getsignal(number) for number in numbers],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "generators": (
            random.getstate(),
            str(np.random.get_state()),
            torch.get_rng_state().tolist(),
        ),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()),
        "distributed": torch.distributed.is_initialized(),
        "excepthook": sys.excepthook,
        "variables": dict(os.environ),
    }


def test_many_runs_leave_the_process_as_it_was(tmp_path):
    def run(number, model):
        trainer = {"precision": ["32", "bf16-mixed"][number % 2], "deterministic": True}
        tables = {"trainer": trainer, "data": {"num_workers": 1}, "tracker": [{"use": "csv"}]}
        return roundpen.Trainer(settings(tmp_path / str(number), **tables)).fit(model, points())

    models = [Noisy() for _ in range(8)]
    run(0, models[0])
    gc.collect()
    before, earlier_children, own = state_of_process(), children(), psutil.Process()
    resources = own.num_fds(), own.num_threads()
    summaries = [run(number, models[number]) for number in range(1, 7)]
    gc.collect()
    assert state_of_process() == before and children() <= earlier_children
    wait_for(lambda: own.num_fds() <= resources[0] + 2 and own.num_threads() <= resources[1] + 2)
    assert len({summary["run_id"] for summary in summaries}) == 6
    assert_close(models[2].first, models[0].first, 0)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run, 7, models[7]).result(120)["status"] == "finished"


def test_settings_and_folders_are_refused_in_pythons_words(tmp_path):
    with pytest.raises(roundpen.SettingsError, match='settings: trainer.max_epoch .*"max_epochs"'):
        roundpen.Trainer({"trainer": {"max_epoch": 1}})
    with pytest.raises(roundpen.SettingsError, match="settings.optimizer.lr is nan"):
        roundpen.Trainer({"optimizer": {"lr": float("nan")}})
    trainer = roundpen.Trainer(settings(tmp_path))
    trainer.fit(Plain(), points())
    with pytest.raises(roundpen.SettingsError, match="pass resume=True"):
        trainer.fit(Plain(), points())


def test_plugins_compile_and_read_a_python_models_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDPEN_CACHE", str(tmp_path / "cache"))
    assert component("scripted").exists()
    hook = scripted(cue("batch-end", "request", what="stop", step=3))
    summary = roundpen.Trainer(settings(tmp_path / "out", hook=[hook])).fit(Plain(), points())
    assert (summary["status"], summary["step"]) == ("stopped", 3)
    assert list((tmp_path / "cache" / "plugins").iterdir())


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise ZeroDivisionError("in backward")


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        raise ZeroDivisionError("in the data")


@pytest.mark.parametrize("place", ["forward", "backward", "data", "worker"])
def test_an_exception_comes_back_with_its_traceback(tmp_path, place):
    class Failing(Plain):
        def features(self, x):
            return Faulty.apply(super().features(x)) * (1 / (place != "forward"))

    run, earlier_children = Run(tmp_path), children()
    trainer = roundpen.Trainer(settings(run.out, data={"num_workers": int(place == "worker")}))
    with pytest.raises(ZeroDivisionError) as raised:
        trainer.fit(Failing(), points() if place.endswith("ward") else Broken())
    function = {"forward": "features", "backward": "backward"}.get(place, "__getitem__")
    assert f"in {function}" in str(raised.getrepr(style="native"))
    assert run.summary()["status"] == "failed" and children() <= earlier_children


@pytest.mark.parametrize(
    ("number", "ending"), [("SIGINT", KeyboardInterrupt), ("SIGTERM", SystemExit)]
)
def test_a_signal_saves_and_the_same_process_resumes(tmp_path, number, ending):
    class Interrupting(Noisy):
        def features(self, x):
            if roundpen.current().step == 2:
                os.kill(os.getpid(), getattr(signal, number))
            return super().features(x)

    assert threading.current_thread() is threading.main_thread()
    trainer, straight, resumed = roundpen.Trainer(settings(tmp_path / "out")), Noisy(), Noisy()
    with pytest.raises(ending) as raised:
        trainer.fit(Interrupting(), points())
    assert ending is KeyboardInterrupt or raised.value.code == 75
    assert (tmp_path / "out/checkpoints/step-00000003").exists()
    trainer.fit(resumed, points(), resume=True)
    roundpen.Trainer(settings(tmp_path / "straight")).fit(straight, points())
    assert_close(resumed, straight, 0)


def test_a_second_ctrl_c_ends_a_model_that_is_stuck(tmp_path):
    class Stuck(Plain):
        def forward(self, x, y):
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.01)
            time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        roundpen.Trainer(settings(tmp_path)).fit(Stuck(), points())


def test_ctrl_c_reaches_a_run_that_never_calls_python(tmp_path):
    run = Run(
        tmp_path,
        trainer={"max_epochs": -1, "log_every_n_steps": 100},
        checkpoint={"every_n_steps": 10**9},
    )

    def interrupt():
        wait_for(lambda: run.scalars("train/loss"))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        roundpen.Trainer(run.file).fit()
    assert run.summary()["status"] == "interrupted" and run.checkpoints()


def test_ctrl_c_to_the_whole_job_saves_on_two_ranks_with_workers(tmp_path):
    code = """
        trainer = roundpen.Trainer(settings(trainer={"max_epochs": -1}, data={"num_workers": 1}))
        try:
            trainer.fit(Noisy(), Augmented(eager_loop.points(4000)))
        except KeyboardInterrupt:
            open(f"caught-on-{trainer.rank}", "x").close()
    """
    run = Run(tmp_path)
    with script_started(tmp_path, code, ranks=2) as process:
        wait_for(lambda: run.scalars("train/loss"))
        os.killpg(process.pid, signal.SIGINT)
        result = finish(process)
    assert sorted(p.name for p in tmp_path.glob("caught-*")) == ["caught-on-0", "caught-on-1"]
    assert "Traceback" not in result.stderr
    assert run.checkpoints()[-1] == f"step-{run.summary()['step']:08}"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "rank 1 went missing"),
    ],
)
def test_a_failure_on_one_rank_ends_all_even_inside_a_collective(tmp_path, fault, said):
    code = f"""
        class Failing(Standardized):
            def features(self, x):
                if (roundpen.current().rank, roundpen.current().step) == (1, 2):
                    {fault}
                return super().features(x)

        trainer = roundpen.Trainer(settings())
        try:
            trainer.fit(Failing(), eager_loop.points())
        except ZeroDivisionError:
            time.sleep(600)
    """
    stderr = run_script(tmp_path, code, ranks=2, status=1, deadline=90).stderr
    assert said in stderr.partition("roundpen._errors.RunError")[2]
    assert said in Run(tmp_path).summary()["error"]


def test_a_rank_that_fails_outside_a_run_fails_the_script(tmp_path):
    code = """
        trainer = roundpen.Trainer(settings(sys.argv[1]))
        assert (trainer.rank, sys.argv[1]) != (1, "before")
        trainer.fit(Plain(), eager_loop.points())
        assert trainer.rank == 0
    """
    for moment in ["before", "after"]:
        said = run_script(tmp_path, code, moment, ranks=2, status=1, deadline=90).stderr
        assert "rank 1 ended with status 1" in said


def test_torchrun_starts_the_ranks_and_a_refusal_leaves_them_together(tmp_path):
    code = """
        dist.init_process_group("gloo")
        trainer, model = roundpen.Trainer(settings(trainer={"ranks": None})), Standardized()
        try:
            trainer.fit(model, [] if trainer.rank else eager_loop.points())
        except roundpen.SettingsError as error:
            assert "has no rows" in str(error)
            trainer.fit(model, eager_loop.points())
        dist.destroy_process_group()
    """
    program = [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2]
    said = run_script(tmp_path, code, program=program, env={"GLOO_SOCKET_IFNAME": "lo"}).stderr
    assert "2 ranks on cpu" in said
    from python_models import Standardized

    expected = eager_loop.train(Standardized(), points())
    assert_close(load_file(tmp_path / "out/model.safetensors"), expected)


def test_a_trap_is_caught_although_the_handlers_were_reset_after_an_earlier_run(tmp_path):
    code = f"""
        import signal
        hook = {{"use": {str(component("unruly-hook"))!r}, "config": {{"act": "trap", "at": 1}}}}
        for out in ["first", "second"]:
            try:
                roundpen.Trainer(settings(out, hook=hook)).fit(Plain(), eager_loop.points())
            except roundpen.RunError as error:
                print(out, "unruly-hook" in str(error))
            for number in (signal.SIGILL, signal.SIGSEGV, signal.SIGFPE):
                signal.signal(number, signal.SIG_DFL)
    """
    assert run_script(tmp_path, code).stdout.splitlines() == ["first True", "second True"]


def test_a_notebook_trains_on_one_rank_and_is_told_of_several(tmp_path):
    cells = """
        sys.modules["ipykernel"] = sys
        try:
            roundpen.Trainer(settings(trainer={"ranks": 2}))
        except roundpen.SettingsError as error:
            print(error)
        print(roundpen.Trainer(settings()).fit(Plain(), eager_loop.points())["status"])
    """
    told, status = run_script(tmp_path, cells).stdout.splitlines()
    assert "this is a notebook" in told and status == "finished"


KILLED = """
    class Slow(Noisy):
        def features(self, x):
            time.sleep(float(sys.argv[2]))
            return super().features(x)

    data = Augmented(eager_loop.points(48))
    if sys.argv[1] == "stream":
        data = StatefulStream(data, divides=True)
    tables = {
        "trainer": {"max_epochs": -1, "max_steps": 400},
        "data": {"num_workers": 2, "shuffle": True, "drop_last": True},
        "checkpoint": {"every_n_steps": 3},
    }
    model = Slow()
    optimizer = torch.optim.NAdam(model.parameters())
    roundpen.Trainer(settings(optimizer=None, **tables)).fit(model, data, optimizer=optimizer, resume=True)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_end_although_their_rank_was_killed_as_they_started(tmp_path, method):
    code = f"""
        import functools, signal

        def kill_rank(pid, *_):
            os.kill(pid, signal.SIGKILL)
            time.sleep(1)

        if __name__ == "__main__":
            kill = functools.partial(kill_rank, os.getpid())
            # After a fork this comes before any code of the worker's.
            os.register_at_fork(after_in_child=kill)
            workers = dict(num_workers=2, multiprocessing_context="{method}", worker_init_fn=kill)
            loader = torch.utils.data.DataLoader(eager_loop.points(), 4, **workers)
            roundpen.Trainer(settings()).fit(Plain(), loader)
    """
    with script_started(tmp_path, code) as process:
        # The output stays open for as long as a worker lives.
        finish(process, -signal.SIGKILL, deadline=90)


def test_a_second_rank_ends_although_the_first_was_killed_as_it_started_it(tmp_path):
    code = """
        import signal

        def kill_first_rank(pid=os.getpid()):
            os.kill(pid, signal.SIGKILL)
            time.sleep(1)

        if "RANK" in os.environ:
            print("the second rank lives")
            sys.exit()
        os.register_at_fork(after_in_child=kill_first_rank)
        roundpen.Trainer(settings()).fit(Plain(), eager_loop.points())
    """
    assert run_script(tmp_path, code, ranks=2, status=-signal.SIGKILL).stdout == ""


def second_rank(main):
    for child in main.children():
        # The other children are workers, which end with each epoch.
        with suppress(psutil.Error):
            if child.environ().get("RANK") == "1":
                return child
    raise AssertionError("rank 1 is not running")


def kill_a_rank_or_a_worker(run, process, chance):
    """Gives all processes that the job had."""
    main = psutil.Process(process.pid)
    ranks, everyone = [main, second_rank(main)], [main, *main.children(recursive=True)]
    victim = chance.choice([*ranks, chance.choice(everyone)])
    with suppress(psutil.NoSuchProcess):
        victim.kill()
    if victim not in ranks:
        # A worker that has delivered its last batch is not missed, and the run goes on.
        next_epoch = run.journal()[-1]["epoch"] + 1
        wait_for(lambda: process.poll() is not None or run.journal()[-1]["epoch"] > next_epoch)
        process.kill()
    return everyone


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_random_kills_on_two_ranks_change_no_weight(tmp_path, kind, kills):
    run_script(tmp_path / "straight", KILLED, kind, 0, ranks=2)
    run, chance = Run(tmp_path / "killed"), random.Random(kind)
    for _ in range(kills):
        before = len(run.journal())
        with script_started(run.folder, KILLED, kind, 0.03, ranks=2) as process:
            wait_for(
                lambda before=before: any(
                    "lr" in r.get("values", {}) for r in run.journal()[before:]
                )
            )
            time.sleep(chance.uniform(0, 0.25))
            everyone = kill_a_rank_or_a_worker(run, process, chance)
            assert finish(process, None).returncode != 0
            wait_for(lambda everyone=everyone: all(map(is_gone, everyone)), 20)
    assert "resuming from" in run_script(run.folder, KILLED, kind, 0, ranks=2).stderr
    straight, killed = (
        load_file(tmp_path / n / "out/model.safetensors") for n in ["straight", "killed"]
    )
    assert_close(killed, straight, 0)

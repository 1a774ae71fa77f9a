"""The Lightning logger, the Accelerate tracker and the transformers callback, in the real frameworks."""

import json
import re
import sys

import numpy as np
import pytest
from components import component, kit
from harness import ROOT, roundpen
from PIL import Image
from python_runs import TORCHRUN
from test_mlflow import QUIET, Server
from tracked import board, csv_points, journal, of_kind, points, statuses, steps, summary

LOOPS = ROOT / "tests" / "loops"
ENV = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", **QUIET}
ON_TWO_RANKS = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
# How each is launched, and the steps that it logs.
FRAMEWORKS = {
    "accelerate": (ON_TWO_RANKS, list(range(1, 9))),
    "lightning": ([sys.executable], list(range(8))),
    "transformers": (ON_TWO_RANKS, list(range(1, 9))),
}
MANUAL = (ROOT / "docs/tracking.md").read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It is down until a test starts it."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        server = Server(tmp_path_factory.mktemp("mlflow"))
        yield server
        server.stop()
        server.reservation.close()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, server):
    """Each framework's run folder. Its script has found the weights equal to those without trackers."""
    unruly = str(component("unruly-tracker"))
    trackers = ["csv", "tensorboard", server.entry]
    trackers += [{"use": unruly, "name": "traps", "config": {"act": "trap"}}]
    trackers += [
        {
            "use": unruly,
            "name": "hangs",
            "config": {"act": {"sleep": 500}},
            "limits": {"call": "10min"},
        }
    ]
    found = {}
    for name, (program, _) in FRAMEWORKS.items():
        folder = tmp_path_factory.mktemp(name)
        script = [LOOPS / f"with_{name}.py", json.dumps(trackers)]
        roundpen(*script, program=program, cwd=folder, env=ENV, deadline=400)
        found[name] = folder / "out"
    return found


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_two_ranks_log_with_no_check_and_resume_and_there_is_one_copy_of_each(runs, name):
    out, expected = runs[name], FRAMEWORKS[name][1]
    # The last second of the run may not have been enough for them on a busy machine.
    kit("replay", out, "--tracker", "csv", "--tracker", "tensorboard")
    assert (
        [step for step, _ in csv_points(out, "train/loss")] == steps(out, "train/loss") == expected
    )
    assert points(out, "rank") == [(step, 0) for step in expected]
    assert [event.step for event in board(out).Images("picture")] == expected
    pictures = [r["file"] for r in of_kind(out, "image") if r["name"] == "picture"]
    assert [np.asarray(Image.open(out / file)).max() for file in pictures] == [100] * 8
    assert [r["values"]["width"] for r in of_kind(out, "config") if "width" in r["values"]] == [4]
    assert {(out.parent / f"id-{rank}").read_text() for rank in (0, 1)} == {summary(out)["run_id"]}
    assert (statuses(out), list(out.glob("journal.rank-*"))) == (["finished"], [])


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_backlog_arrives_after_a_trap_a_hang_and_an_outage(runs, server, name):
    out, count = runs[name], len(journal(runs[name]))
    missing = {own["name"]: own["undelivered"] for own in summary(out)["trackers"]}
    assert [missing[tracker] for tracker in ("mlflow", "traps", "hangs")] == [count] * 3
    for tracker in ("traps", "hangs"):
        said = kit("replay", out, "--tracker", tracker, "--config", "act=behave").stdout
        assert f"{count} records delivered" in said
    server.start()
    kit("replay", out, env=QUIET)
    [run] = server.runs(summary(out)["run_id"])
    assert server.scalars(run)["train/loss"] == points(out, "train/loss")
    assert run.info.status == "FINISHED"


def test_each_follows_its_frameworks_conventions(runs):
    out = runs["accelerate"]
    assert [record["name"] for record in of_kind(out, "image")][-2:] == ["batch/0", "batch/1"]
    assert of_kind(out, "table")[0]["rows"] == [["a", 2]]
    assert [(record["step"], record["text"]) for record in of_kind(out, "text")] == [(8, "done")]

    out = runs["lightning"]
    assert steps(out, "val/loss_epoch") == [3, 7]
    assert [r["epoch"] for r in of_kind(out, "scalars") if "rank" in r["values"]] == [0] * 4 + [
        1
    ] * 4
    assert (out / "out" / summary(out)["run_id"] / "checkpoints/last.ckpt").exists()

    out = runs["transformers"]
    assert (steps(out, "eval/loss"), steps(out, "test/loss")) == ([4, 8], [8])
    assert [r["epoch"] for r in of_kind(out, "scalars") if "eval/loss" in r["values"]] == [0, 1]
    assert of_kind(out, "config")[1]["values"]["learning_rate"] == 0.1


@pytest.fixture
def with_lightning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(LOOPS)
    monkeypatch.setattr(sys, "argv", ["", "[]"])
    import with_lightning

    return with_lightning


def test_lightning_takes_back_nothing_but_what_a_resumed_fit_repeats(tmp_path, with_lightning):
    from roundpen import SettingsError
    from roundpen.lightning import Logger

    out, model, (train, val) = tmp_path / "out", with_lightning.Module(), with_lightning.loaders()

    def trainer(max_steps=16, **options):
        return with_lightning.trainer_for(Logger(out, **options), max_steps=max_steps)

    trainer().fit(model, train, val)
    [checkpoint] = out.rglob("*.ckpt")
    trainer().validate(model, val, ckpt_path=checkpoint, verbose=False)
    assert (steps(out, "train/loss"), steps(out, "val/loss_epoch")) == (list(range(16)), [7, 15, 0])

    before = journal(out)
    with pytest.raises(SettingsError, match="holds a finished run"):
        trainer().fit(model, train, val)
    assert journal(out) == before

    # This fit first logs a validation batch, whose count has started anew.
    quiet = with_lightning.trainer_for(Logger(out), max_steps=24, log_every_n_steps=50)
    model.training_step = lambda x: with_lightning.loss_of(model.net, x)
    quiet.fit(model, train, val, ckpt_path=checkpoint)
    assert (steps(out, "train/loss"), len(steps(out, "val/loss_epoch"))) == (list(range(16)), 4)

    trainer(2, resume=True).fit(with_lightning.Module(), train)
    assert (steps(out, "train/loss"), statuses(out)) == ([0, 1], ["finished"])


def test_fabric_logs_to_it_too(tmp_path):
    from lightning import Fabric
    from roundpen.lightning import Logger

    fabric = Fabric(accelerator="cpu", loggers=Logger(tmp_path, "csv"))
    fabric.logger.log_hyperparams({"width": 4})
    for value in (1.0, 2.0):
        fabric.log("loss", value)
    fabric.logger.finalize("success")
    assert csv_points(tmp_path, "loss") == [(0, 1.0), (1, 2.0)]
    assert of_kind(tmp_path, "config")[0]["values"] == {"width": 4}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_lightning_may_start_its_ranks_with_multiprocessing(tmp_path, strategy):
    script = [LOOPS / "with_lightning.py", '["csv"]', strategy]
    roundpen(*script, program=[sys.executable], cwd=tmp_path, env=ENV)
    assert points(tmp_path / "out", "rank") == [(step, 0) for step in range(8)]
    assert statuses(tmp_path / "out") == ["finished"]


@pytest.mark.slow
def test_the_manuals_three_snippets_run(tmp_path):
    preludes = {
        "lightning": "from with_lightning import *\nmodel, loader = Module(), loaders()[0]",
        "accelerate": "import torch\nloss, step, images = 0.5, 1, torch.rand(2, 3, 4, 4)",
        "transformers": (
            "import torch, transformers as t\n"
            "model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1))\n"
            "data = [{'input_ids': [1, 2], 'labels': [1, 2]}]\n"
            "args = t.TrainingArguments('checkpoints', use_cpu=True, report_to='none')"
        ),
    }
    for name, prelude in preludes.items():
        [code] = re.findall(rf"```python\n([^`]*roundpen\.{name}\.[^`]*)```", MANUAL)
        path = f"import sys\nsys.path.append({str(LOOPS)!r})"
        (tmp_path / name).mkdir()
        script = ["-c", f"{path}\n{prelude}\nimport roundpen\n{code}", "[]"]
        roundpen(*script, program=[sys.executable], cwd=tmp_path / name, env=ENV)
        out = tmp_path / name / "runs/first"
        assert statuses(out) == ["finished"] and board(out).Tags()["scalars"]


@pytest.mark.slow
def test_each_trial_of_a_search_is_a_run_and_an_exception_fails_the_last(tmp_path):
    code = """
import roundpen, torch, transformers as t
def make_model(trial):
    return t.GPT2LMHeadModel(t.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1))
class Crashes(t.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        assert not (state.global_step == 2 and args.seed == 2)
data = [{"input_ids": [1, 2], "labels": [1, 2]}]
args = t.TrainingArguments("checkpoints", use_cpu=True, report_to="none", logging_steps=1)
callbacks = [roundpen.transformers.Callback("out"), Crashes()]
sets = {"train_dataset": data, "eval_dataset": data}
trainer = t.Trainer(model_init=make_model, args=args, callbacks=callbacks, **sets)
space = lambda trial: {"seed": trial.number}
trainer.hyperparameter_search(space, n_trials=3, backend="optuna")
"""
    roundpen("-c", code, program=[sys.executable], cwd=tmp_path, env=ENV, status=1)
    trials = [tmp_path / "out" / f"trial-{number}" for number in range(3)]
    assert [statuses(out) for out in trials] == [["finished"], ["finished"], ["failed"]]
    assert [steps(out, "train/loss") for out in trials] == [[1, 2, 3], [1, 2, 3], [1]]

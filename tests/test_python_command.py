"""Run files that name Python code."""

import json
import signal

import eager_loop
import pytest
import roundpen
import torch
from eager_loop import assert_close, points
from harness import ROOT, Run, finish, wait_for
from harness import roundpen as command
from python_models import Plain, Standardized
from safetensors.torch import load_file, save_file

NET = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
import eager_loop, python_models

def make_model(kind):
    return python_models.MODELS[kind]()

def make_data(samples=14):
    return eager_loop.points(samples)

def make_stream():
    return python_models.Stream(make_data())
"""
DATA = {"python": "net.py:make_data"}


def python_run(folder, kind="Plain", **tables):
    run = Run(folder)
    (run.folder / "net.py").write_text(NET)
    del run.settings["data"]["val"]
    run.change(
        model={"python": "net.py:make_model", "args": {"kind": kind}},
        data={"batch_size": 4, "shuffle": False, "train": DATA},
        optimizer={"kind": "sgd", "lr": eager_loop.LR},
    )
    return run.change(**tables)


def trained(run):
    return load_file(run.out / "model.safetensors")


def test_the_command_trains_evaluates_and_predicts_on_two_ranks(tmp_path):
    run = python_run(tmp_path, "Standardized", data={"val": {**DATA, "args": {"samples": 4}}})
    assert "2 ranks on cpu" in run.train("--ranks", 2).stderr
    expected = eager_loop.train(Standardized(), points())
    assert_close(trained(run), expected)
    outputs = expected(*points(4).tensors)
    printed = command("eval", run.file, "--checkpoint", run.out, "--json").stdout
    assert json.loads(printed) == pytest.approx({"val/loss": outputs["loss"].item()}, abs=1e-5)
    command("predict", run.file, "--checkpoint", run.out, "--output", tmp_path / "p.safetensors")
    assert_close(load_file(tmp_path / "p.safetensors"), {"logits": outputs["logits"]})


def test_each_kind_of_model_takes_each_kind_of_data(tmp_path):
    x, y = points().tensors
    save_file({"x": x, "y": y}, tmp_path / "points.safetensors")
    exported = {"file": roundpen.export(Plain(), {"x": x, "y": y}, tmp_path / "model.pt2")}
    for name, tables in {
        "file": {"data": {"train": {"file": tmp_path / "points.safetensors"}, "val": DATA}},
        "exported": {"model": exported, "data": {"val": {"file": tmp_path / "points.safetensors"}}},
        "stream": {"model": exported, "data": {"train": {"python": "net.py:make_stream"}}},
    }.items():
        run = python_run(tmp_path / name, **tables)
        roundpen.Trainer(run.file).fit()
        assert_close(trained(run), eager_loop.train(Plain(), points()))
    run = python_run(tmp_path / "built-in", model={"mlp": {"hidden": [8]}})
    run.train()
    assert run.summary()["step"] == 8 and any(
        torch.Size([8, 4]) == w.shape for w in trained(run).values()
    )


def test_a_signal_saves_and_exits_75(tmp_path):
    run = python_run(tmp_path, trainer={"max_epochs": -1})
    with run.start() as process:
        wait_for(lambda: run.scalars("train/loss"))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in finish(process, 75).stderr
    assert run.checkpoints()[-1] == f"step-{run.summary()['step']:08}"


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ({"python": "net.py"}, 'write it as "net.py:make_model"'),
        ({"python": "nets.py:make_model"}, "nets.py, which does not exist"),
        ({"python": "net.py:make_modle"}, "it defines make_model, make_data"),
        ({"python": "net.py:make_model", "args": {"kind": "None"}}, "line 7, in make_model"),
        ({"mlp": {}, "compile": True}, "model.compile is for models in Python"),
        ({"mlp": {}, "args": {}}, "model.args has no effect without python"),
    ],
)
def test_a_mistake_is_bad_input(tmp_path, model, said):
    run = python_run(tmp_path, model=model)
    assert said in run.train(status=2).stderr and not run.out.exists()

"""Bad input exits 2 with its cause, once, before any rank starts, and leaves `out` alone."""

import pytest
from cues import cue, scripted, wait_at_gate
from harness import BINARY, Run, finish, roundpen

CASES = {
    "unknown key": (
        {"trainer": {"max_epoch": 3}},
        ["run.toml:5", "trainer.max_epoch", 'did you mean "max_epochs"'],
    ),
    "unknown table": ({"trackers": {"use": "csv"}}, ['did you mean "tracker"']),
    "bad value": ({"trainer": {"max_steps": -2}}, ["trainer.max_steps is -2", "-1 for no limit"]),
    "bad type": ({"data": {"batch_size": "many"}}, ["data.batch_size", "a whole number"]),
    "missing data": (
        {"data": {"train": {"file": "gone.safetensors"}}},
        ["data.train.file", "gone.safetensors"],
    ),
    "missing plugin": (
        {"hook": {"use": "gone.wasm"}},
        ["hook.0.use", "gone.wasm", "does not exist"],
    ),
    "unknown plugin": ({"tracker": {"use": "tensorbord"}}, ["tensorbord", "tensorboard"]),
    "no component": ({"tracker": {"use": "text.wasm"}}, ["text.wasm", "component"]),
    "wrong kind": ({"hook": {"use": "csv"}}, ["csv", "tracker", "hook"]),
    "bad plugin config": (
        {"hook": {"use": "early-stopping", "config": {"patiense": 1}}},
        ["patiense", "patience"],
    ),
    "no batch left": (
        {"trainer": {"limit_train_batches": 0.1}},
        ["limit_train_batches", "4 batches"],
    ),
    "interval too long": (
        {"trainer": {"val_check_interval": 5}},
        ["val_check_interval = 5", "4 batches"],
    ),
    "no gpu": ({"trainer": {"device": "cuda"}}, ["no usable GPU"]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bad_run_file(tmp_path, case):
    tables, expected = CASES[case]
    (tmp_path / "text.wasm").write_text("not WebAssembly")
    run = Run(tmp_path, **tables)
    stderr = run.train("--ranks", 2, status=2, env={"CUDA_VISIBLE_DEVICES": ""}).stderr
    assert stderr.count("error:") == 1 and "[rank" not in stderr, stderr
    assert all(part in stderr for part in expected), stderr
    assert not run.out.exists()


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        (["--set", "trainer.max_step=3"], {}, ["--set trainer.max_step", '"max_steps"']),
        (["--log-level", "loud"], {}, ["--log-level", "loud"]),
        (["--resume-from", "nowhere"], {}, ["nowhere is no checkpoint"]),
        (
            ["--ranks", 3, "--nodes", 2, "--node-rank", 0, "--master", "127.0.0.1"],
            {},
            ["do not divide"],
        ),
        (
            ["--ranks", 3],
            {"WORLD_SIZE": "2", "RANK": "0"},
            ["ranks = 3", "WORLD_SIZE=2", "cannot change", "--ranks 2"],
        ),
        (
            ["--nodes", 2],
            {"WORLD_SIZE": "2", "RANK": "0"},
            ["--nodes 2", "node 0 of 1", "cannot change"],
        ),
    ],
)
def test_bad_flags(tmp_path, flags, env, expected):
    run = Run(tmp_path)
    stderr = run.train(*flags, env=env, status=2).stderr
    assert all(part in stderr for part in expected), stderr
    assert not run.out.exists()


@pytest.mark.parametrize(
    ("padding", "flags", "expected"),
    [
        (0, ["--set", "model.mlp.hidden=[60000, 60000]"], "the limit is 1000000000"),
        (0, ["--set", "model.mlp.hidden=[200000000]"], "the limit is 1000000000"),
        (0, ["--set", "model.mlp.hidden=[31000, 31000]"], "no memory for a layer"),
        (0, ["--set", "a." * 50_000 + "a=1"], "the limit is 64"),
        (0, ["--ranks", 1000], "the limit of 128"),
        (40_000_000, [], "limit of 4.0 MiB"),
    ],
    ids=["wide", "wide input", "no memory", "dots", "ranks", "large file"],
)
def test_input_past_a_limit_is_refused_briefly_within_4_gib(tmp_path, padding, flags, expected):
    run = Run(tmp_path)
    run.file.write_text(run.file.read_text() + "#" * padding)
    stderr = run.train(*flags, status=2, program=("prlimit", f"--as={4 << 30}", BINARY)).stderr
    assert expected in stderr and len(stderr) < 1000, stderr[:2000]
    assert not run.out.exists()


def test_a_missing_run_file(tmp_path):
    assert "gone.toml" in roundpen("train", tmp_path / "gone.toml", status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_run_file_as_windows_saves_it(tmp_path, encoding):
    run = Run(tmp_path, name="café")
    run.file.write_text(run.file.read_text(), encoding=encoding, newline="\r\n")
    run.train()
    assert run.journal()[0]["name"] == "café"


def test_a_folder_in_use_or_used_is_refused(tmp_path):
    run = Run(tmp_path, hook=scripted(cue("batch-end", "wait", step=1)))
    with run.start() as first:
        release = wait_at_gate(run)
        assert "in use by another run" in run.train("--resume", status=2).stderr
        release()
        finish(first)
    journal = run.journal()
    assert "--resume" in run.train(status=2).stderr
    assert run.journal() == journal


def test_the_users_own_files_are_not_overwritten(tmp_path):
    run = Run(tmp_path, out=".")
    before = run.file.read_text()
    assert "no run folder" in run.train("--resume", status=2).stderr
    assert run.file.read_text() == before

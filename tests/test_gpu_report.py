"""The GPU bundle's runner when a part fails or hangs, which a clean rehearsal never shows."""

import json
import os
import sys
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from harness import ROOT, is_gone, wait_for

sys.path += [str(ROOT), str(ROOT / "tools")]

from gpu_report.command import Report
from gpu_report.parts import run_part
from gpu_report.privacy import Redactor

from bench.gpu.results import Results, Round, TrainerResult

BUILD = {"Commit": "abc"}
TESTS = """
import os, pathlib, subprocess, time, pytest

def test_passes():
    assert True

def test_fails():
    raise ValueError(f"{os.environ['SERVICE_TOKEN']} in {__file__}")

def test_skips():
    pytest.skip("run: pip install it")

def test_hangs():
    rank = subprocess.Popen(["sleep", "100"], start_new_session=True)
    pathlib.Path("pid").write_text(str(rank.pid))
    pathlib.Path("hangs").touch()
    time.sleep(100)

def test_comes_too_late():
    assert True
"""


def open_report(folder, build=BUILD):
    report = Report(folder / "out", build, "cuda", Redactor({folder: "<bundle>"}))
    report.content |= {"machine": {}, "doctor": ""}
    return report


def test_a_part_that_hangs_is_killed_and_its_finished_tests_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "not-for-the-report")
    (tmp_path / "test_some.py").write_text(TESTS)
    file, report = tmp_path / "outcomes.json", open_report(tmp_path)
    command = [sys.executable, "-m", "pytest", "-p", "gpu_report.recorder", f"--outcomes={file}"]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tools"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # The part's time is up once a test hangs, however long pytest takes to get there.
    clock = SimpleNamespace(monotonic=lambda: 15 * (tmp_path / "hangs").exists())
    monkeypatch.setattr("gpu_report.parts.time", clock)
    report.set_part("models", run_part(command, file, 15, lambda _: None, cwd=tmp_path, env=env))

    pid = int((tmp_path / "pid").read_text())
    with suppress(psutil.NoSuchProcess):
        rank = psutil.Process(pid)
        wait_for(lambda: is_gone(rank), deadline=60)
    saved, page = ((report.folder / name).read_text() for name in ["report.json", "report.md"])
    part = json.loads(saved)["parts"]["models"]
    assert part["status"] == "timed out"
    outcomes = [test["outcome"] for test in part["results"].values()]
    assert outcomes == ["passed", "failed", "skipped", "unfinished", "not reached"]
    assert "Did not pass: models." in page and "Not run: training, bench-gpt2" in page
    assert "<secret> in <bundle>/test_some.py" in page and "run: pip install it" in page
    assert "not-for-the-report" not in saved and str(tmp_path) not in saved


def test_a_later_command_adds_to_the_report_of_the_same_bundle_only(tmp_path):
    open_report(tmp_path).set_part("models", {"status": "failed", "results": None})
    open_report(tmp_path).set_part("training", {"status": "passed", "results": None})
    parts = open_report(tmp_path).content["parts"]
    assert [part["status"] for part in parts.values()][:3] == ["failed", "passed", "not run"]
    with pytest.raises(SystemExit, match="another bundle"):
        open_report(tmp_path, {"Commit": "def"})


def test_a_user_name_is_replaced_as_a_whole_word_and_in_free_text_only(monkeypatch):
    monkeypatch.setenv("LOGNAME", "fail")
    redacted = Redactor({}).report({"status": "fail", "detail": "/data/fail/x failed"})
    assert redacted == {"status": "fail", "detail": "/data/<user>/x failed"}


def test_the_benchmark_names_peers_that_gave_no_figure_and_losses_that_differ():
    trainers = {
        "Roundpen": TrainerResult([Round(30, 2.0), Round(10, 2.0), Round(20, 2.0)], "measured"),
        "Lightning": TrainerResult([], "not installed", "run: pip install lightning"),
        "Plain loop": TrainerResult([Round(8, 2.5)], "measured"),
        "torch.compile": TrainerResult([], "failed", "no C compiler"),
    }
    page = Results("MLP", "cuda", trainers).markdown()
    assert "| Plain loop | 8.0 | 8.0 to 8.0 | 2.50x |" in page
    assert "not installed; run: pip install lightning" in page and "no C compiler" in page
    assert "The losses differ" in page

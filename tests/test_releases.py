"""The run folder and the plugins of each version in tests/fixtures still resume, replay and load."""

import csv
import json
import shutil

import pytest
from harness import ROOT, roundpen
from safetensors.numpy import load_file

RELEASES = sorted(path.name for path in (ROOT / "tests" / "fixtures").iterdir())


@pytest.fixture(params=RELEASES)
def project(request, tmp_path):
    """A run of 5 steps of 10 with a compiled plugin of each kind, and the weights after all 10."""
    return shutil.copytree(ROOT / "tests" / "fixtures" / request.param, tmp_path / "project")


def logged_steps(file):
    with file.open() as rows:
        return [int(row["step"]) for row in csv.DictReader(rows) if row["train/loss"]]


def test_its_run_resumes_with_its_plugins(project):
    run_id = json.loads((project / "out" / "summary.json").read_text())["run_id"]
    result = roundpen("train", project / "run.toml", "--resume", "--set", "trainer.max_steps=10")
    assert "at step 5" in result.stderr
    assert json.loads((project / "out" / "summary.json").read_text())["run_id"] == run_id
    assert logged_steps(project / "out/plugins/tracker/metrics.csv") == list(range(1, 11))
    events = (project / "out/plugins/hook/events.txt").read_text()
    assert events.count("optimizer-step") == 10
    # Another processor may round differently.
    expected, found = (
        load_file(project / "expected.safetensors"),
        load_file(project / "out/model.safetensors"),
    )
    assert found.keys() == expected.keys()
    assert all(found[name] == pytest.approx(expected[name], abs=1e-5) for name in expected)


def test_its_journal_replays(project):
    roundpen("replay", project / "out", "--tracker", "csv")
    assert logged_steps(project / "out/plugins/csv/metrics.csv") == list(range(1, 6))


@pytest.mark.parametrize("kind", ["tracker", "hook", "scheduler"])
def test_its_plugins_load(project, kind):
    assert kind in roundpen("plugin", "inspect", project / f"{kind}.wasm").stdout

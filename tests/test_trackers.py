"""Each file tracker's output, read back by its vendor's package and compared with the journal."""

import csv
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT, Run, finish, roundpen, started, wait_for
from journals import (
    ARTIFACT,
    CONFIG,
    FLAT_CONFIG,
    HISTOGRAM,
    MARKUP,
    RUN_ID,
    TABLE,
    Journal,
    picture,
    release,
    resumed_run,
    scalars_of,
    scribe,
    series,
    wait_until_held,
)

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DVC_NO_ANALYTICS": "1",
    "DO_NOT_TRACK": "1",
}


def python(*args, cwd, **env):
    env = {**os.environ, **OFFLINE, "HOME": str(cwd), **env}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=240, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def dropped(printed):
    lines = [line for line in printed.splitlines() if "has no place for" in line]
    return sorted(line.split("has no place for ")[1].split()[0] for line in lines)


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, strict=True))


def csv_scalars(folder):
    header, *body = rows(folder / "metrics.csv")
    assert header[:3] == ["step", "epoch", "time"]
    assert len({row[0] for row in body}) == len(body)
    cells = ((n, r[0], v) for r in body for n, v in zip(header[3:], r[3:], strict=True))
    return series(cell for cell in cells if cell[2])


def board(folder):
    from tensorboard.backend.event_processing.event_accumulator import (
        STORE_EVERYTHING_SIZE_GUIDANCE,
        EventAccumulator,
    )

    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def board_scalars(reader):
    return series((t, e.step, e.value) for t in reader.Tags()["scalars"] for e in reader.Scalars(t))


def test_csv_equals_the_journal_and_keeps_formulas_as_text(tmp_path):
    journal, printed = resumed_run(tmp_path, "csv")
    folder = journal.folder("csv")
    assert csv_scalars(folder) == scalars_of(journal.records)
    assert rows(folder / "text.csv") == [["step", "name", "text"], ["3", "notes", f"'{MARKUP}"]]
    table = [TABLE["columns"], [f"'{MARKUP}", "-2"], ["b", "0.5"]]
    assert rows(folder / "tables/counts-step-3.csv") == table
    config = dict(rows(folder / "config.csv"))
    assert (config["optimizer.0.lr"], config["added"], config["note"]) == (
        "0.01",
        "1",
        f"'{MARKUP}",
    )
    assert rows(folder / "run.csv")[1] == [RUN_ID, "sample", "finished"]
    assert dropped(printed) == ["artifact", "histogram", "image"]


def test_csv_takes_late_columns_before_and_after_a_resume(tmp_path):
    hook = scribe(scalars={"1": {"a": 1}, "2": {"a": 2, "b": 3}, "4": {"c": 4}})
    run = Run(tmp_path, tracker={"use": "csv"}, hook=hook, trainer={"max_steps": 2})
    run.train()
    run.change(trainer={"max_steps": 5}).train("--resume")
    found = csv_scalars(run.out / "plugins/csv")
    assert (found["a"], found["b"], found["c"]) == ([(1, 1), (2, 2)], [(2, 3)], [(4, 4)])
    assert found == scalars_of(run.journal())


def test_csv_is_valid_after_a_kill_while_its_header_changes(tmp_path):
    journal = Journal(tmp_path)
    wide = {f"metric-{i}": 1 / 3 for i in range(10)}
    for step in range(1, 10_001):
        journal.add("scalars", step, values=wide)
    journal.replay("csv")
    folder = journal.folder("csv")
    # The new file is named .draft until it is whole, so one that is left shows a kill in time.
    for step in range(10_001, 10_021):
        before = csv_scalars(folder)
        journal.add("scalars", step, values={f"late-{step}": 1.0}).save()
        with started("replay", tmp_path, "--tracker", "csv") as process:
            while process.poll() is None and not (folder / ".draft").exists():
                pass
            process.send_signal(signal.SIGSTOP)
        if (folder / ".draft").exists():
            break
    else:
        pytest.fail("no kill came while the header changed")
    assert csv_scalars(folder) == before
    journal.replay("csv")
    assert csv_scalars(folder) == scalars_of(journal.records)


def test_tensorboard_equals_the_journal(tmp_path):
    from tensorboard.plugins.hparams import api_pb2, metadata

    journal, printed = resumed_run(tmp_path, "tensorboard")
    reader = board(journal.folder("tensorboard"))
    assert board_scalars(reader) == scalars_of(journal.records, np.float32)
    assert reader.Tags()["images"] == ["val/picture"]
    [image] = reader.Images("val/picture")
    assert (image.encoded_image_string, image.width, image.height) == (picture(), 4, 2)
    histogram = reader.Histograms("grad")[0].histogram_value
    assert [histogram.min, *histogram.bucket_limit] == HISTOGRAM["edges"]
    assert (histogram.bucket, histogram.num, histogram.sum) == ([3, 1], 4, 2)

    def texts(tag):
        assert reader.SummaryMetadata(tag).plugin_data.plugin_name == "text"
        return [[s.decode() for s in e.tensor_proto.string_val] for e in reader.Tensors(tag)]

    assert (texts("notes"), texts("run/status")) == ([[MARKUP]], [["finished"]])
    assert texts("counts") == [["label", "count", MARKUP, "-2", "b", "0.5"]]
    content = reader.PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    hparams = {key: getattr(v, v.WhichOneof("kind")) for key, v in start.hparams.items()}
    assert hparams == {**FLAT_CONFIG, "on": True}
    end = metadata.parse_session_end_info_plugin_data(content[metadata.SESSION_END_INFO_TAG])
    assert end.status == api_pb2.STATUS_SUCCESS
    assert dropped(printed) == ["artifact"]


def test_a_running_tensorboard_forgets_the_steps_after_the_checkpoint(tmp_path):
    from tensorboard.backend.event_processing import plugin_event_accumulator

    journal = Journal(tmp_path)
    for step in (1, 2, 3):
        journal.add("scalars", step, values={"a": step})
    journal.replay("tensorboard")
    folder = journal.folder("tensorboard")
    old, new = board(folder), plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    journal.rewind(2).add("scalars", 2, values={"a": 20}).replay("tensorboard")
    assert board_scalars(old.Reload()) == {"a": [(1, 1), (2, 20)]}
    points = [(e.step, e.tensor_proto.float_val[0]) for e in new.Reload().Tensors("a")]
    assert points == [(1, 1), (2, 20)]


def test_a_killed_run_has_each_step_once_with_its_image_text_and_histogram(tmp_path):
    tensors = {"grant": {"tensors": True}}
    run = Run(
        tmp_path,
        trainer={"max_steps": 10, "max_epochs": None, "ranks": 2},
        checkpoint={"every_n_steps": 5},
        tracker=[{"use": "csv"}, {"use": "tensorboard"}],
        hook=[
            scribe(text="hello", wait_after=[8]),
            {"use": "sample-images", "config": {"shape": [2, 4]}, **tensors},
            {"use": "grad-stats", "config": {"every_n_steps": 2}, **tensors},
        ],
    )
    sheet = run.out / "plugins/csv/metrics.csv"
    with run.start():
        wait_until_held(run, 8)
        wait_for(lambda: sheet.exists() and "\n8," in sheet.read_text() and run.checkpoints())
    release(run, 8)
    (run.out / "plugins/scribe/rank-1").mkdir(exist_ok=True)
    (run.out / "plugins/scribe/rank-1/go-8").touch()
    with run.start("--resume") as process:
        finish(process)

    records, reader = run.journal(), board(run.out / "plugins/tensorboard")
    assert [r["step"] for r in records if r["kind"] == "rewind"] == [5]
    assert [step for step, _ in run.scalars("train/loss")] == list(range(1, 11))
    assert csv_scalars(sheet.parent) == scalars_of(records)
    assert board_scalars(reader) == scalars_of(records, np.float32)
    images = [(r["step"], (run.out / r["file"]).read_bytes()) for r in records if "width" in r]
    assert [step for step, _ in images] == [1, 5, 9]
    assert [(e.step, e.encoded_image_string) for e in reader.Images("samples/x")] == images
    assert [e.tensor_proto.string_val for e in reader.Tensors("note")] == [[b"hello"]]
    histograms = [r for r in records if r["kind"] == "histogram"]
    name = histograms[0]["name"]
    expected = [(r["step"], r["counts"]) for r in histograms if r["name"] == name]
    assert [(e.step, e.histogram_value.bucket) for e in reader.Histograms(name)] == expected
    assert [step for step, _ in expected] == [2, 4, 6, 8, 10]


def test_wandb_equals_the_journal(tmp_path):
    journal, printed = resumed_run(tmp_path / "out", "wandb", "--config", "project=trials")
    # Records that span the file's blocks, and enough small ones to meet a block's end anywhere.
    journal.rewind(journal.seq - 1).add("text", 6, name="long", text="x" * 100_000)
    for step in range(7, 3000):
        journal.add("scalars", step, values={"lr": step / 7})
    journal.add("finish", 2999, status="finished").replay("wandb", "--config", "project=trials")
    [file] = journal.folder("wandb").glob(f"wandb/offline-run-*-{RUN_ID}/run-{RUN_ID}.wandb")
    inspect = ["-m", "wandb", "leet", "inspect", "--json"]
    records = [json.loads(line) for line in python(*inspect, file, cwd=tmp_path).splitlines()]
    kinds = [record["type"] for record in records]
    assert (kinds[0], kinds[-1], kinds.count("exit")) == ("run", "exit", 1)
    history = [record["history"]["item"] for record in records if "history" in record]
    steps = [row.pop("_step") for row in history]
    assert steps == [row.pop("trainer/global_step") for row in history] == list(range(1, 3000))
    rich = {name: history[2].pop(name) for name in ("notes", "grad", "counts", "val/picture")}
    assert (rich["notes"], history[5].pop("long")) == (MARKUP, "x" * 100_000)
    points = ((k, s, v) for s, row in zip(steps, history, strict=True) for k, v in row.items())
    assert series(p for p in points if not p[0].startswith("_")) == scalars_of(journal.records)
    assert rich["grad"] == {"_type": "histogram", "bins": HISTOGRAM["edges"], "values": [3, 1]}

    folder = file.with_name("files")
    stored = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    assert {r["files"]["files"][0]["path"] for r in records if "files" in r} == set(stored)
    assert json.loads(stored.pop(rich["counts"]["path"]))["data"] == TABLE["rows"]
    assert stored == {rich["val/picture"]["path"]: picture(), "plots/all.bin": ARTIFACT}
    run = json.loads(python(*inspect, "--summary", file, cwd=tmp_path))
    assert (run["run_id"], run["project"], run["state"]) == (RUN_ID, "trials", "finished")
    assert (run["config"], run["summary"]["train/loss"]) == ({**CONFIG, "added": 1}, 1 / 6)
    assert dropped(printed) == []


def test_dvclive_equals_the_journal(tmp_path):
    journal, printed = resumed_run(tmp_path / "out", "dvclive")
    folder = journal.folder("dvclive")
    script = """
import json, types
from dvc.repo import Repo
from dvclive.utils import parse_metrics
history, latest = parse_metrics(types.SimpleNamespace(plots_dir="plots", metrics_file="metrics.json"))
repo = Repo.init(".", no_scm=True)
shown = [list(repo.params.show()[""]["data"].values()), list(repo.metrics.show()[""]["data"].values())]
plots = sorted(repo.plots.show()["workspace"]["sources"]["data"])
artifacts = {name: a.path for name, a in repo.artifacts.read()["dvc.yaml"].items()}
print(json.dumps([history, latest, shown, plots, artifacts]))
"""
    output = python("-c", script, cwd=folder, DVC_SITE_CACHE_DIR=str(tmp_path / "site"))
    history, latest, shown, plots, artifacts = json.loads(output.splitlines()[-1])
    names = {path: path.removeprefix("plots/metrics/").removesuffix(".tsv") for path in history}
    points = ((n, r["step"], r[n.split("/")[-1]]) for p, n in names.items() for r in history[p])
    assert series(points) == scalars_of(journal.records)
    assert (latest["step"], latest["status"], latest["train"]) == (6, "finished", {"loss": 1 / 6})
    assert shown[0] == [{"data": {**CONFIG, "added": 1}}]
    assert shown[1][0]["data"]["test"] == {"loss": 0.5}
    image, table = "plots/images/val/picture/3.png", "plots/custom/counts.json"
    assert plots == sorted([*history, image, table])
    assert (folder / image).read_bytes() == picture()
    assert json.loads((folder / table).read_text())[0] == {"label": MARKUP, "count": -2}
    assert (folder / artifacts["plots-all-bin"]).read_bytes() == ARTIFACT
    assert dropped(printed) == ["histogram", "text"]


def test_trackio_equals_the_journal(tmp_path):
    journal, printed = resumed_run(tmp_path / "out", "trackio", "--config", "name=first")
    kept = journal.seq - 1
    journal.add("config", 6, values={"void": 1}).replay("trackio", "--config", "name=first")
    journal.rewind(kept).add("finish", 6, status="finished")
    journal.replay("trackio", "--config", "name=first")
    folder = journal.folder("trackio")
    script = """
import json
from trackio import fragments
from trackio.sqlite_storage import SQLiteStorage as db
fragments.import_inbox_dir()
print(json.dumps([db.get_runs("sample"), db.get_logs("sample", "first"), db.get_run_config("sample", "first")]))
"""
    runs, logs, config = json.loads(python("-c", script, cwd=tmp_path, TRACKIO_DIR=str(folder)))
    assert (runs, config) == (["first"], {**CONFIG, "added": 1, "run_status": "finished"})
    own = ("step", "timestamp")
    logged = [(k, log["step"], v) for log in logs for k, v in log.items() if k not in own]
    assert series(p for p in logged if not isinstance(p[2], dict)) == scalars_of(journal.records)
    media = {name: value for name, _, value in logged if isinstance(value, dict)}
    assert (folder / "media" / media.pop("val/picture")["file_path"]).read_bytes() == picture()
    cells = [dict(zip(TABLE["columns"], row, strict=True)) for row in TABLE["rows"]]
    assert media == {
        "notes": {"_type": "trackio.markdown", "_value": MARKUP},
        "counts": {"_type": "trackio.table", "_value": cells},
        "grad": {"_type": "trackio.histogram", "bins": HISTOGRAM["edges"], "values": [3, 1]},
    }
    assert dropped(printed) == ["artifact"]


@pytest.mark.parametrize("tracker", ["mlflow", "wandb", "comet", "clearml", "swanlab"])
def test_inspect_lists_the_variables_that_a_tracker_reads(tracker):
    sources = (ROOT / "plugins/trackers" / tracker).glob("src/*.rs")
    code = "".join(path.read_text() for path in sources)
    read = set(re.findall(r'(?:env_if_granted|variable)\("(\w+)"\)', code))
    grants = json.loads(roundpen("plugin", "inspect", tracker, "--json").stdout)["grants"]
    assert read and set(grants["env"]) == read
    assert grants["http"]

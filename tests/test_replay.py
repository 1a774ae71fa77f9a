"""`roundpen replay`. Its use with a server that was down is in test_mlflow.py."""

import shutil

from components import kit
from harness import Run, contents, finish, roundpen, started, wait_for
from journals import Journal, release, scribe, wait_until_held


def test_a_tracker_added_later_gets_what_one_in_the_run_got_and_repeating_is_safe(tmp_path):
    run = Run(tmp_path, tracker={"use": "csv", "all_ranks": True}, trainer={"ranks": 2})
    run.train()
    moved = shutil.move(run.out, tmp_path / "moved")
    first = contents(moved / "plugins")
    assert moved / "plugins/csv/rank-1/metrics.csv" in first
    assert roundpen("replay", moved).stdout == "csv: up to date\n"
    assert "csv, rank 1: " in roundpen("replay", moved, "--tracker", "csv", "--fresh").stdout
    assert contents(moved / "plugins") == first

    again = ["replay", moved, "--tracker", "csv", "--name", "later"]
    assert "records delivered" in roundpen(*again).stdout
    second = contents(moved / "plugins")
    assert second[moved / "plugins/later/metrics.csv"] == first[moved / "plugins/csv/metrics.csv"]
    assert "up to date" in roundpen(*again).stdout
    assert contents(moved / "plugins") == second


def test_the_binary_without_libtorch_replays_in_the_same_way(tmp_path):
    Journal(tmp_path).add("scalars", 1, values={"a": 0.5}).add_image(1).save()
    result = kit("replay", tmp_path, "--tracker", "csv")
    assert "csv: 3 records delivered" in result.stdout
    assert "has no place for image" in result.stderr
    sheet = (tmp_path / "plugins/csv/metrics.csv").read_text()
    assert sheet == "step,epoch,time,a\n1,0,1790000002.25,0.5\n"
    quiet = kit("replay", tmp_path, "--tracker", "csv", "--fresh", "--log-level", "warn")
    assert (quiet.stdout, quiet.stderr) == (result.stdout, "")
    assert "has no journal.jsonl" in kit("replay", tmp_path / "media", status=2).stderr
    helps = [command("replay", "--help").stdout for command in (kit, roundpen)]
    assert helps[0].replace("roundpen-plugin", "roundpen") == helps[1]


def test_a_running_journal_is_replayed_and_followed(tmp_path):
    run = Run(tmp_path, tracker={"use": "tensorboard"}, hook=scribe(wait_after=[3]))

    def steps():
        lines = (run.out / "plugins/csv/metrics.csv").read_text().splitlines()
        return [int(line.split(",")[0]) for line in lines[1:]]

    with run.start() as training:
        wait_until_held(run, 3)
        roundpen("replay", run.out, "--tracker", "csv")
        assert steps() == [1, 2, 3]
        # The run's own tracker is left to the run.
        wait_for((run.out / "trackers/tensorboard.json").exists)
        assert "up to date" in roundpen("replay", run.out).stdout
        refused = roundpen("replay", run.out, "--tracker", "tensorboard", "--fresh", status=2)
        assert "another process" in refused.stderr
        with started("replay", run.out, "--tracker", "csv", "--follow") as following:
            release(run, 3)
            finish(training)
            finish(following)
    assert steps() == list(range(1, 9))


def test_damaged_lines_unknown_kinds_and_a_deleted_image_are_passed_over(tmp_path):
    journal = Journal(tmp_path).add("scalars", 1, values={"a": 1}).add("sound", 1).add_image(1)
    journal.add("scalars", 2, values={"a": 2}).add("scalars", 3, values={"a": 3}).save()
    shutil.rmtree(tmp_path / "media")
    path = tmp_path / "journal.jsonl"
    path.write_text(path.read_text().replace('"a": 2}', "\0\0") + '{"seq": 7, "ki')
    printed = roundpen("replay", tmp_path, "--tracker", "dvclive").stderr
    assert printed.count("damaged or from a newer roundpen") == 1
    assert "val/picture/1.png is left out" in printed
    rows = (tmp_path / "plugins/dvclive/plots/metrics/a.tsv").read_text().splitlines()
    assert [row.split("\t")[1:] for row in rows[1:]] == [["1", "1.0"], ["3", "3.0"]]


def test_bad_input_exits_2_and_writes_nothing(tmp_path):
    assert "has no journal.jsonl" in roundpen("replay", tmp_path, status=2).stderr
    Journal(tmp_path).save()
    before = contents(tmp_path)
    for flags, words in [
        (["--tracker", "cvs"], "csv"),
        (["--tracker", "early-stopping"], "hook"),
        (["--tracker", "wandb", "--config", "projet=a"], "project"),
        (["--tracker", "csv", "--tracker", "wandb", "--config", "a=1"], "one tracker"),
        (["--tracker", "csv", "--tracker", "csv"], "--name"),
        (["--tracker", "csv", "--name", "../up"], "cannot name a folder"),
        (["--tracker", "csv", "--wait", "soon"], "duration"),
    ]:
        assert words in roundpen("replay", tmp_path, *flags, status=2).stderr
    assert contents(tmp_path) == before

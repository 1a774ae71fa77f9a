"""Reads what `roundpen.track` and the adapters on it leave in a run folder."""

import csv
import json


def journal(out, name="journal.jsonl"):
    return [json.loads(line) for line in (out / name).read_bytes().split(b"\n")[:-1]]


def of_kind(out, kind):
    return [record for record in journal(out) if record["kind"] == kind]


def points(out, name):
    """Each (step, value) of one scalar."""
    return [(r["step"], r["values"][name]) for r in of_kind(out, "scalars") if name in r["values"]]


def steps(out, name):
    return [step for step, _ in points(out, name)]


def statuses(out):
    return [record["status"] for record in of_kind(out, "finish")]


def summary(out):
    return json.loads((out / "summary.json").read_text())


def csv_points(out, name, folder="plugins/csv"):
    with open(out / folder / "metrics.csv", newline="") as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def board(out):
    """What TensorBoard's own reader finds."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(out / "plugins/tensorboard"), {"scalars": 0, "images": 0}).Reload()

"""Made-up journals, and what every tracker's tests ask of one."""

import io
import json
import math

from components import component
from harness import roundpen, wait_for
from PIL import Image

RUN_ID = "0123456789abcdef0123456789abcdef"
MARKUP = '=1+1 </script><img src=x onerror=alert(1)> größe\n"two", lines'
CONFIG = {"seed": 3, "optimizer": [{"kind": "adamw", "lr": 0.01}], "note": MARKUP, "on": True}
FLAT_CONFIG = {"seed": 3, "optimizer.0.kind": "adamw", "optimizer.0.lr": 0.01, "note": MARKUP}
HISTOGRAM = {"edges": [0.0, 0.5, 2.0], "counts": [3, 1], "sum": 2.0, "sum_of_squares": 1.5}
TABLE = {"columns": ["label", "count"], "rows": [[MARKUP, -2], ["b", 0.5]]}
ARTIFACT = bytes(range(256)) * 5000


def picture():
    file = io.BytesIO()
    Image.frombytes("RGB", (4, 2), bytes(range(0, 240, 10))).save(file, "PNG")
    return file.getvalue()


class Journal:
    """A run folder that holds a journal and nothing else."""

    def __init__(self, out, run_id=RUN_ID):
        self.out, self.records, self.seq = out, [], 0
        (out / "media").mkdir(parents=True)
        self.add("start", 0, format=1, run_id=run_id, name="sample")

    def add(self, kind, step, **fields):
        self.seq += 1
        head = {"seq": self.seq, "kind": kind, "step": step, "epoch": 0}
        self.records.append({**head, "time": 1_790_000_000.25 + self.seq, **fields})
        return self

    def add_file(self, kind, step, content, **fields):
        (self.out / f"media/{self.seq}").write_bytes(content)
        return self.add(kind, step, file=f"media/{self.seq}", **fields)

    def add_image(self, step, name="val/picture"):
        return self.add_file("image", step, picture(), name=name, width=4, height=2, channels=3)

    def rewind(self, kept_seq):
        self.records = [record for record in self.records if record["seq"] <= kept_seq]
        return self.add("rewind", self.records[-1]["step"], kept_seq=kept_seq)

    def save(self):
        lines = (json.dumps(record) + "\n" for record in self.records)
        (self.out / "journal.jsonl").write_text("".join(lines))
        return self

    def replay(self, tracker, *flags, **options):
        return roundpen("replay", self.save().out, "--tracker", tracker, *flags, **options)

    def folder(self, tracker):
        return self.out / "plugins" / tracker


def resumed_run(out, tracker, *flags, **options):
    """Every kind of record, from a run that failed at step 5 and resumed from step 3.

    The tracker takes each attempt as it ends. What the resume voids has the value 99 or the name
    `void`. Gives the journal, and all that was printed.
    """
    journal = Journal(out, options.pop("run_id", RUN_ID)).add("config", 0, values=CONFIG)
    for step in (1, 2, 3):
        journal.add("scalars", step, values={"train/loss": 1 / step, "lr": 1e-7 * step})
    journal.add("scalars", 3, values={"val/loss": 0.75, "odd": "NaN"}).add_image(3)
    journal.add("text", 3, name="notes", text=MARKUP).add("table", 3, name="counts", **TABLE)
    journal.add("histogram", 3, name="grad", **HISTOGRAM)
    journal.add_file("artifact", 3, ARTIFACT, name="plots/all.bin", size=len(ARTIFACT))
    checkpoint = journal.seq
    journal.add("scalars", 3, values={"test/loss": 99.0})
    for step in (4, 5):
        journal.add("scalars", step, values={"train/loss": 99.0})
    journal.add_image(5, "void").add("finish", 5, status="failed")
    printed = journal.replay(tracker, *flags, **options).stderr

    journal.rewind(checkpoint).add("config", 3, values={"added": 1})
    for step in (4, 5, 6):
        journal.add("scalars", step, values={"train/loss": 1 / step})
    journal.add("scalars", 6, values={"test/loss": 0.5, "odd": "-Infinity"})
    journal.add("finish", 6, status="finished")
    return journal, printed + journal.replay(tracker, *flags, **options).stderr


def comparable(value):
    """A number in a form in which NaN equals NaN."""
    return "NaN" if math.isnan(float(value)) else float(value)


def series(points):
    """From (name, step, value) to each name's list of (step, value)."""
    found = {}
    for name, step, value in points:
        found.setdefault(name, []).append((int(step), comparable(value)))
    return found


def scalars_of(records, convert=float):
    scalars = [record for record in records if record["kind"] == "scalars"]
    return series((n, r["step"], convert(v)) for r in scalars for n, v in r["values"].items())


def scribe(**config):
    """The run-file entry of the hook in tests/plugins/scribe."""
    return {"use": component("scribe"), "config": config, "limits": {"call": "5min"}}


def wait_until_held(run, step):
    wait_for((run.out / f"plugins/scribe/at-{step}").exists)


def release(run, step):
    (run.out / f"plugins/scribe/go-{step}").touch()

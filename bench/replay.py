"""Replays journals of a tenth of a million steps and of a million, to compare time and memory.

    ./x build && ./x python bench/replay.py [--steps N] [--tracker NAME]...

Exits 1 unless a step takes about as long, and the process about as much memory, at both lengths.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_TIME_RATIO = 1.5
MOST_MEMORY_RATIO = 1.15


def write_journal(out: Path, steps: int) -> None:
    """Three scalars a step, a validation every thousand, and a new column at the very end."""
    out.mkdir()
    seq = 0
    with (out / "journal.jsonl").open("w") as file:

        def add(kind: str, step: int, **fields: object) -> None:
            nonlocal seq
            seq += 1
            head = {"seq": seq, "kind": kind, "step": step, "epoch": step // 1000}
            print(json.dumps({**head, "time": 1.8e9 + step / 1000, **fields}), file=file)

        add("start", 0, format=1, run_id="0" * 32, name="bench")
        for step in range(1, steps + 1):
            loss = 1 / math.sqrt(step) + math.sin(step) ** 2 / 100
            add("scalars", step, values={"train/loss": loss, "train/acc": 1 - loss, "lr": 1 / step})
            if step % 1000 == 0:
                add("scalars", step, values={"val/loss": loss})
        add("scalars", steps, values={"test/loss": 0.1})
        add("finish", steps, status="finished")


def replay(out: Path, tracker: str) -> tuple[float, float]:
    """The seconds and the peak resident MiB of one replay from the first record."""
    command = [os.environ["ROUNDPEN_BIN"], "replay", str(out), "--tracker", tracker, "--fresh"]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"the replay into {tracker} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description="Replays long journals into trackers.")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--tracker", action="append")
    arguments = parser.parse_args()
    lengths = (0, arguments.steps // 10, arguments.steps)
    holds = True
    with tempfile.TemporaryDirectory() as scratch:
        runs = [Path(scratch, str(steps)) for steps in lengths]
        for out, steps in zip(runs, lengths, strict=True):
            write_journal(out, steps)
        print("| Tracker | Steps | Seconds | µs a step | Peak MiB |\n|---|---|---|---|---|")
        for tracker in arguments.tracker or ["csv", "tensorboard"]:
            replay(runs[0], tracker)  # Compiles the plugin, if it is not cached.
            start_up, *results = (sorted(replay(out, tracker) for _ in range(3))[1] for out in runs)
            each = [(s - start_up[0]) / n for (s, _), n in zip(results, lengths[1:], strict=True)]
            for steps, (seconds, peak), step in zip(lengths[1:], results, each, strict=True):
                print(f"| {tracker} | {steps:,} | {seconds:.2f} | {step * 1e6:.1f} | {peak:.0f} |")
            slower, larger = each[1] / each[0], results[1][1] / results[0][1]
            print(f"| {tracker} | ratio | | {slower:.2f} | {larger:.2f} |")
            holds &= slower <= MOST_TIME_RATIO and larger <= MOST_MEMORY_RATIO
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times a call that logs three scalars to TensorBoard: Roundpen's, and Accelerate's with its own.

    ./x python bench/track.py [--calls N] [--rounds N]

Exits 1 unless `roundpen.track` takes at most a tenth of Accelerate's time.
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import roundpen
from accelerate import Accelerator
from roundpen.accelerate import Tracker
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MOST_RATIO = 0.1
TRACKERS = [{"use": "tensorboard"}]
Logging = tuple[Callable[..., None], Callable[[], None]]
"""A function that logs, and one that finishes."""


def through_accelerate(log_with: Any, folder: Path) -> Logging:
    accelerator = Accelerator(cpu=True, log_with=log_with, project_dir=folder)
    accelerator.init_trackers("bench")
    return accelerator.log, accelerator.end_training


def directly(folder: Path) -> Logging:
    run = roundpen.track(folder, TRACKERS)
    return run.log_scalars, run.finish


PEER, OURS = "Accelerate with its TensorBoard tracker", "`roundpen.track`"
WAYS: dict[str, Callable[[Path], Logging]] = {
    PEER: lambda folder: through_accelerate("tensorboard", folder),
    "Accelerate with Roundpen's": lambda folder: through_accelerate(
        Tracker(folder, TRACKERS), folder
    ),
    OURS: directly,
}


def measure(start: Callable[[Path], Logging], calls: int) -> tuple[float, float]:
    """The microseconds of a call: in the loop, and with its share of the wait for the files."""
    with tempfile.TemporaryDirectory() as scratch:
        values = [
            {"loss": 1 / n, "accuracy": math.tanh(n), "lr": n / 1e7} for n in range(1, calls + 1)
        ]
        log, finish = start(Path(scratch))
        began = time.perf_counter()
        for step, three in enumerate(values):
            log(three, step=step)
        logged = time.perf_counter()
        finish()
        finished = time.perf_counter()
        [events] = {file.parent for file in Path(scratch).rglob("events.out.tfevents.*")}
        found = len(EventAccumulator(str(events), {"scalars": 0}).Reload().Scalars("loss"))
    if found != calls:
        sys.exit(f"TensorBoard reads {found} points of {calls}")
    return (logged - began) / calls * 1e6, (finished - began) / calls * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description="Times a call that logs three scalars.")
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in WAYS}
    # The ways take turns, so that a change in the machine's load touches all alike.
    for _ in range(arguments.rounds):
        for name, start in WAYS.items():
            results[name].append(measure(start, arguments.calls))
    medians = {
        name: [statistics.median(times) for times in zip(*rounds, strict=True)]
        for name, rounds in results.items()
    }
    print("| Way | µs a call | Of Accelerate's | µs with the final wait |\n|---|---|---|---|")
    for name, (call, whole) in medians.items():
        print(f"| {name} | {call:.1f} | {call / medians[PEER][0]:.3f} | {whole:.1f} |")
    return 0 if medians[OURS][0] <= MOST_RATIO * medians[PEER][0] else 1


if __name__ == "__main__":
    sys.exit(main())

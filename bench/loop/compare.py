"""Roundpen against Lightning, Accelerate, a plain PyTorch loop and a bare tch loop.

Trainers take turns within each round, so that a machine's drift falls on all alike. Each has the
same model, weights, batches, fused AdamW and one thread a rank, and must reach the same loss.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trials import BINARY, HERE, Result, Work, trial

PEERS = ["roundpen", "lightning", "accelerate", "plain"]
UNITS = {
    "seconds": ("µs a step", 1e6),
    "whole": ("s", 1),
    "pss": ("MiB PSS", 1),
    "private": ("MiB private", 1),
}
Results = dict[str, list[Result]]


class Bench:
    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch, self.rounds = scratch, rounds

    def work(self, model: str, rows_of_data: int, steps: int, warm_up: int, rows: int) -> Work:
        folder = self.scratch / f"{model}-{rows_of_data}"
        if not folder.exists():
            # In a process of its own, so that this one shares no library's pages with the trials.
            call = f"works.prepare({model!r}, {rows_of_data}, works.Path({str(folder)!r}))"
            subprocess.run([sys.executable, "-c", f"import works; {call}"], cwd=HERE, check=True)
        return Work(model, folder, steps, warm_up, rows)

    def run(
        self, title: str, trials: dict[str, tuple[str, Work]], *figures: str, rounds: int = 0
    ) -> Results:
        results: Results = {name: [] for name in trials}
        for _ in range(rounds or self.rounds):
            for name, (trainer, work) in trials.items():
                results[name].append(trial(trainer, work, self.scratch))
        print(f"\n{title}")
        for figure in figures:
            unit, scale = UNITS[figure]
            medians = {
                name: statistics.median(getattr(r, figure) for r in own)
                for name, own in results.items()
            }
            for name, own in results.items():
                values = [getattr(result, figure) * scale for result in own]
                ratio = medians[name] / next(iter(medians.values()))
                spread = f"({min(values):.2f} to {max(values):.2f})"
                print(
                    f"  {name:<14}{medians[name] * scale:>12.2f} {unit:<12}{spread:<28}{ratio:>6.2f}x  loss {own[0].loss:.5f}",
                    flush=True,
                )
        return results

    def compare(
        self, title: str, trainers: list[str], work: Work, *figures: str, rounds: int = 0
    ) -> None:
        results = self.run(
            title, {name: (name, work) for name in trainers}, *figures, rounds=rounds
        )
        losses = [result.loss for own in results.values() for result in own]
        if not math.isclose(min(losses), max(losses), rel_tol=2e-3):
            sys.exit(f"the trainers did not do the same work: their losses are {losses}")

    def mlp(self) -> Work:
        return self.work("mlp", 32_768, steps=2200, warm_up=200, rows=64)


def one_rank(bench: Bench) -> None:
    bench.compare("MLP 784-128-10, 64 rows, 1 rank", [*PEERS, "bare"], bench.mlp(), "seconds")


def two_ranks(bench: Bench) -> None:
    work = replace(bench.mlp(), ranks=2, steps=900, warm_up=100)
    bench.compare("MLP 784-128-10, 64 rows a rank, 2 ranks", PEERS, work, "seconds")


def python_model(bench: Bench) -> None:
    trainers, title = ["python", "lightning", "plain"], "The MLP as a Python model"
    bench.compare(f"{title}, on tensors in memory", [*trainers, "roundpen"], bench.mlp(), "seconds")
    by_sample = replace(bench.mlp(), by_sample=True)
    bench.compare(f"{title}, on a dataset read sample by sample", trainers, by_sample, "seconds")


def real_model(bench: Bench, title: str, work: Work) -> None:
    bench.compare(title, ["roundpen", "plain"], work, "seconds")
    short = replace(work, steps=3, warm_up=1, watches_memory=True)
    bench.compare(f"{title}: memory", ["roundpen", "plain"], short, "pss", rounds=1)


def cnn(bench: Bench) -> None:
    real_model(
        bench, "A small CNN, 64 rows", bench.work("cnn", 4096, steps=110, warm_up=10, rows=64)
    )


def distilgpt2(bench: Bench) -> None:
    real_model(
        bench,
        "distilgpt2, 2 rows of 64 tokens",
        bench.work("distilgpt2", 64, steps=8, warm_up=2, rows=2),
    )


def start_up(bench: Bench) -> None:
    work = bench.work("mlp", 64, steps=1, warm_up=0, rows=64)
    bench.compare("The whole process for one step", ["roundpen", "lightning"], work, "whole")
    bench.compare(
        "The same: memory",
        ["roundpen", "lightning"],
        replace(work, watches_memory=True),
        "pss",
        rounds=1,
    )


def slow_tracker(bench: Bench) -> None:
    work = replace(bench.mlp(), steps=4200)
    trials = {"without": ("roundpen", work), "with": ("roundpen", replace(work, slow_tracker=True))}
    bench.run("A tracker that takes 200 ms a call", trials, "seconds")


def growth(bench: Bench) -> None:
    small = bench.work("mlp", 16_384, steps=2200, warm_up=200, rows=64)
    works = {"as it is": small, "10x the steps": replace(small, steps=20_200)}
    works["10x the data"] = bench.work("mlp", 163_840, steps=2200, warm_up=200, rows=64)
    bench.run(
        "Ten times the steps, or the data",
        {name: ("roundpen", work) for name, work in works.items()},
        "seconds",
    )
    watched = {
        name: ("roundpen", replace(work, watches_memory=True)) for name, work in works.items()
    }
    bench.run("The same: memory", watched, "private", rounds=1)


def against_baseline(bench: Bench, binary: Path) -> None:
    for work in [bench.mlp(), replace(bench.mlp(), ranks=2, steps=900, warm_up=100)]:
        works = {"baseline": replace(work, binary=binary), "this build": work}
        trials = {name: ("roundpen", own) for name, own in works.items()}
        bench.run(f"MLP 784-128-10, ranks: {work.ranks}", trials, "seconds")


SUITES: dict[str, Callable[[Bench], None]] = {
    suite.__name__.replace("_", "-"): suite
    for suite in [
        one_rank,
        two_ranks,
        python_model,
        cnn,
        distilgpt2,
        start_up,
        slow_tracker,
        growth,
    ]
}


def build_tools(folder: Path) -> None:
    prefix = Path(os.environ["LIBTORCH"])
    compiler = [os.environ["CXX"], "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{prefix}/include"]
    subprocess.run(
        [*compiler, str(HERE / "fused_adamw.cpp"), "-o", str(folder / "fused_adamw.so")], check=True
    )
    env = {**os.environ, "CARGO_TARGET_DIR": str(BINARY.parent.parent / "plugins")}
    for name in ["scripted", "unruly-tracker"]:
        source = HERE.parent.parent / "tests" / "plugins" / name
        build = [
            str(BINARY),
            "plugin",
            "build",
            str(source),
            "--output",
            str(folder / f"{name}.wasm"),
        ]
        subprocess.run(build, check=True, env=env, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="BINARY",
        help="compare the small step with another roundpen; other suites then run only if named",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; there are {', '.join(SUITES)}")
    with tempfile.TemporaryDirectory() as scratch:
        build_tools(Path(scratch))
        bench = Bench(Path(scratch), arguments.rounds)
        # Fills the cache of compiled plugins.
        trial(
            "roundpen", replace(bench.work("mlp", 64, 1, 0, 64), slow_tracker=True), bench.scratch
        )
        print("Medians, with the range over the rounds, and as multiples of the first row.")
        if arguments.baseline:
            against_baseline(bench, arguments.baseline.resolve())
        for name in arguments.suites or ([] if arguments.baseline else SUITES):
            SUITES[name](bench)


if __name__ == "__main__":
    main()

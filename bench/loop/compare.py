"""Roundpen against Lightning, Accelerate, the transformers Trainer, `torch.compile` and plain loops.

Each has the same model, weights, batches, fused AdamW, allocator settings and one thread a rank,
and must reach the same loss. docs/performance.md has the method.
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

from trials import BINARY, HERE, Result, Work, side_by_side

UNITS = {
    "step": ("ms a step", 1e3),
    "stall": ("s held up", 1),
    "whole": ("s in all", 1),
    "rss": ("MiB peak RSS", 1),
    "private": ("MiB private", 1),
}
Entries = dict[str, tuple[str, Work]]
"""Each row's trainer and work."""


class Bench:
    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch, self.rounds = scratch, rounds

    def work(self, model: str, samples: int, steps: int, warm_up: int, batch_size: int) -> Work:
        folder = self.scratch / f"{model}-{samples}"
        if not folder.exists():
            # In a process of its own, since a child's peak memory starts at its parent's.
            call = f"works.prepare({model!r}, {samples}, works.Path({str(folder)!r}))"
            subprocess.run([sys.executable, "-c", f"import works; {call}"], cwd=HERE, check=True)
        return Work(model, folder, steps, warm_up, batch_size)

    def mlp(self, ranks: int = 1) -> Work:
        work = self.work("mlp", 32_768, steps=4200 // ranks**2, warm_up=200, batch_size=64)
        return replace(work, ranks=ranks)

    def run(
        self, title: str, entries: Entries, *figures: str, in_turns: bool = True
    ) -> list[dict[str, Result]]:
        groups = [entries] if in_turns else [{name: entry} for name, entry in entries.items()]
        rounds = [
            {name: r for group in groups for name, r in side_by_side(group, self.scratch).items()}
            for _ in range(self.rounds)
        ]
        print(f"\n{title}")
        for figure in figures:
            print_figure(figure, rounds)
        return rounds

    def compare(
        self, title: str, trainers: list[str], work: Work, *figures: str, in_turns: bool = True
    ) -> None:
        entries = {name: (name, work) for name in trainers}
        rounds = self.run(title, entries, *figures, in_turns=in_turns)
        losses = [result.loss for results in rounds for result in results.values()]
        if not math.isclose(min(losses), max(losses), rel_tol=2e-3):
            sys.exit(f"the trainers did not do the same work: their losses are {losses}")


def print_figure(figure: str, rounds: list[dict[str, Result]]) -> None:
    unit, scale = UNITS[figure]
    first = [getattr(next(iter(results.values())), figure) for results in rounds]
    for name in rounds[0]:
        values = [getattr(results[name], figure) for results in rounds]
        ratios = [value / base for value, base in zip(values, first, strict=True)]
        print(
            f"  {name:<17}{statistics.median(values) * scale:>10.3f} {unit:<14}"
            f"{statistics.median(ratios):>7.3f}x ({min(ratios):.3f} to {max(ratios):.3f})",
            flush=True,
        )


def one_rank(bench: Bench) -> None:
    trainers = ["lightning", "accelerate", "plain", "compiled", "bare", "python", "exported"]
    bench.compare("MLP 784-128-10, batches of 64", trainers, bench.mlp(), "step")


def two_ranks(bench: Bench) -> None:
    trainers = ["lightning", "accelerate", "plain", "python", "exported"]
    bench.compare("The MLP on 2 ranks, 64 samples each", trainers, bench.mlp(ranks=2), "step")


def python_dataset(bench: Bench) -> None:
    title, work = "The MLP on a dataset read sample by sample", replace(bench.mlp(), by_sample=True)
    bench.compare(title, ["lightning", "plain", "python"], work, "step")


def real_model(bench: Bench, title: str, work: Work) -> None:
    trainers = ["plain", "compiled", "python-compiled", "python", "exported"]
    bench.compare(title, trainers, work, "step", "rss")


def cnn(bench: Bench) -> None:
    work = bench.work("cnn", 4096, steps=160, warm_up=10, batch_size=64)
    real_model(bench, "A small CNN, batches of 64", work)


def llama(bench: Bench) -> None:
    work = bench.work("llama", 256, steps=45, warm_up=5, batch_size=4)
    real_model(bench, "A Llama of 4M parameters, 4 samples of 64 tokens", work)


def lora(bench: Bench) -> None:
    title = "LoRA on SmolLM2-135M, 2 samples of 64 tokens from a Python dataset"
    work = bench.work("lora", 64, steps=10, warm_up=2, batch_size=2)
    bench.compare(title, ["transformers", "python"], work, "step", "rss")


def checkpoint(bench: Bench) -> None:
    title = "A checkpoint of distilgpt2 in mid-run"
    work = replace(bench.work("distilgpt2", 16, 11, warm_up=2, batch_size=1), checkpoint_step=6)
    trainers = ["lightning", "lightning-async", "python", "exported"]
    # The disk would go on writing for a trainer that waits for its turn.
    bench.compare(title, trainers, work, "stall", "step", "rss", in_turns=False)


def start_up(bench: Bench) -> None:
    title, work = "The whole process for two steps", bench.work("mlp", 128, 2, 1, 64)
    bench.compare(title, ["lightning", "python", "exported"], work, "whole", "rss", in_turns=False)


def slow_tracker(bench: Bench) -> None:
    works = {"without": bench.mlp(), "with": replace(bench.mlp(), slow_tracker=True)}
    entries = {name: ("exported", work) for name, work in works.items()}
    bench.run("A tracker that takes 200 ms a call", entries, "step")


def growth(bench: Bench) -> None:
    small = bench.work("mlp", 16_384, steps=2200, warm_up=200, batch_size=64)
    works = {"as it is": small, "10x the steps": replace(small, steps=20_200)}
    works["10x the data"] = bench.work("mlp", 163_840, steps=2200, warm_up=200, batch_size=64)
    entries = {name: ("exported", work) for name, work in works.items()}
    bench.run("Ten times the steps, or the data", entries, "step", "private")


def against_baseline(bench: Bench, binary: Path) -> None:
    for work in [bench.mlp(), bench.mlp(ranks=2)]:
        works = {"baseline": replace(work, binary=binary), "this build": work}
        entries = {name: ("exported", own) for name, own in works.items()}
        bench.run(f"MLP 784-128-10, ranks: {work.ranks}", entries, "step")


SUITES: dict[str, Callable[[Bench], None]] = {
    suite.__name__.replace("_", "-"): suite
    for suite in [
        one_rank,
        two_ranks,
        python_dataset,
        cnn,
        llama,
        lora,
        checkpoint,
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
    parser.add_argument("--rounds", type=int, default=3)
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
        work = replace(bench.work("mlp", 128, 2, 1, 64), slow_tracker=True)
        side_by_side({"cache": ("exported", work)}, bench.scratch)
        print("Medians over the rounds, and multiples of the first row in the same round.")
        if arguments.baseline:
            against_baseline(bench, arguments.baseline.resolve())
        for name in arguments.suites or ([] if arguments.baseline else SUITES):
            SUITES[name](bench)


if __name__ == "__main__":
    main()

"""Opens datasets of one size and of ten times that, in rows, columns or shards, to compare the time.

    ./x build && ./x python bench/opening.py [--rounds N]

Each trial is a run of one step with an empty data cache. Exits 1 if the time grows faster than the data.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

MOST_RATIO = 20
"""Ten times, and room for noise and cache misses. A cost that grows with the square would give a hundred."""


@dataclass(frozen=True)
class Size:
    rows: int = 8
    """In each shard."""
    columns: int = 4
    shards: int = 1


SMALLER = {"rows": Size(rows=200_000), "columns": Size(columns=30_000), "shards": Size(shards=2000)}
WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "csv": lambda table, file: table.to_csv(file, index=False),
    "jsonl": lambda table, file: table.to_json(file, orient="records", lines=True),
    "parquet": lambda table, file: table.to_parquet(file),
    "npz": lambda table, file: np.savez(file, x=table.drop(columns="y"), y=table["y"]),
}


def write_run(folder: Path, suffix: str, size: Size) -> Path:
    """Writes the shards, and gives the run file that trains on them."""
    folder.mkdir()
    values = np.random.default_rng(0).random((size.rows, size.columns), np.float32)
    table = pd.DataFrame(values).add_prefix("c").assign(y=np.arange(size.rows) % 2)
    first = folder / f"part-0.{suffix}"
    WRITERS[suffix](table, first)
    for number in range(1, size.shards):
        shutil.copyfile(first, folder / f"part-{number}.{suffix}")
    files = f"file = {json.dumps(f'part-*.{suffix}')}"
    source = files if suffix == "npz" else f'csv = {{ {files}, target = "y" }}'
    file = folder / "run.toml"
    file.write_text(
        f"[model]\nmlp = {{ hidden = [2] }}\n[trainer]\nmax_steps = 1\n[data.train]\n{source}\n"
    )
    return file


def seconds(run_file: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.rmtree(Path(os.environ["ROUNDPEN_CACHE"], "data"), ignore_errors=True)
        command = [os.environ["ROUNDPEN_BIN"], "train", str(run_file), "--out", f"{scratch}/out"]
        began = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stderr)
        return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description="Opens datasets of growing size.")
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    holds = True
    print("| Format | Grows in | From | Seconds | At ten times | Ratio |\n" + "|---" * 6 + "|")
    for suffix in WRITERS:
        for axis, smaller in SMALLER.items():
            if (suffix, axis) == ("npz", "columns"):
                continue  # An array has no named columns.
            count = getattr(smaller, axis)
            sizes = [Size(), smaller, replace(smaller, **{axis: 10 * count})]
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["ROUNDPEN_CACHE"] = f"{scratch}/cache"
                runs = [write_run(Path(scratch, str(n)), suffix, s) for n, s in enumerate(sizes)]
                seconds(runs[0])  # Compiles the plugins.
                trials = [[seconds(run) for run in runs] for _ in range(rounds)]
            start_up, *totals = map(statistics.median, zip(*trials, strict=True))
            small, large = (total - start_up for total in totals)
            print(
                f"| {suffix} | {axis} | {count:,} | {small:.2f} | {large:.2f} | {large / small:.1f} |"
            )
            holds &= large <= MOST_RATIO * small
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())

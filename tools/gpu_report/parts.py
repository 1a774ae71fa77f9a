"""The parts of the bundle, and how one is run under a deadline."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_MODEL_TESTS = [f"tests/gpu/test_gpu_{topic}.py" for topic in ["models", "settings", "metrics"]]
# The arguments of pytest. `training` has all the other files, so that a new one cannot be missed.
TEST_PARTS = {
    "models": _MODEL_TESTS,
    "training": ["tests/gpu", *(f"--ignore={file}" for file in _MODEL_TESTS)],
}
# The workloads of the benchmark.
BENCHMARK_PARTS = {"bench-gpt2": "gpt2", "bench-resnet50": "resnet50", "bench-mlp": "mlp"}
PARTS = [*TEST_PARTS, *BENCHMARK_PARTS]
# Of the output of a part that failed, in characters.
OUTPUT_KEPT = 4000

PartResult = dict[str, Any]


def environment(bundle: Path, scratch: Path) -> dict[str, str]:
    """The variables for the bundle's processes. It also writes the `roundpen` command."""
    command = scratch / "roundpen"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m roundpen_command "$@"\n')
    command.chmod(0o755)
    paths = [str(bundle / "packages"), str(bundle), os.environ.get("PYTHONPATH", "")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "ROUNDPEN_BIN": str(command),
        # A part that is killed cannot remove its own files, which take gigabytes.
        "TMPDIR": str(scratch),
        # The machine's own pytest plugins and options may not suit the bundle's pytest.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "HF_HUB_OFFLINE": "1",
        "NO_COLOR": "1",
    }


def command_of(part: str, device: str, selection: str, results: Path) -> list[str]:
    if part in BENCHMARK_PARTS:
        arguments = ["bench.gpu.compare", BENCHMARK_PARTS[part], f"--json={results}"]
    else:
        arguments = ["pytest", *TEST_PARTS[part], "--verbose", "--tb=short", "--no-header"]
        arguments += ["--show-capture=stderr", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
        arguments += ["-p", "gpu_report.recorder", f"--outcomes={results}", "-k", selection]
    return [sys.executable, "-m", *arguments, f"--device={device}"]


def run_part(
    command: list[str],
    results_file: Path,
    seconds: float,
    on_progress: Callable[[PartResult], None],
    *,
    cwd: Path,
    env: dict[str, str],
) -> PartResult:
    """Runs a command that keeps its results so far in a JSON file, and kills it after `seconds`."""
    started, log_file = time.monotonic(), results_file.with_suffix(".log")

    def result(status: str) -> PartResult:
        results = json.loads(results_file.read_text()) if results_file.exists() else None
        return {"status": status, "seconds": round(time.monotonic() - started), "results": results}

    with open(log_file, "w") as log, open(log_file, errors="replace") as reader:
        process = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            while process.poll() is None and time.monotonic() - started < seconds:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                print(reader.read(), end="", flush=True)
                # The report keeps this status if the runner itself is killed.
                on_progress(result("interrupted"))
            status = {None: "timed out", 0: "passed"}.get(process.poll(), "failed")
        finally:
            kill_with_descendants(process)
        print(reader.read(), end="", flush=True)
    output = "" if status == "passed" else log_file.read_text(errors="replace")
    # Whole lines only, since half a path or half a secret would escape redaction.
    if len(output) > OUTPUT_KEPT:
        output = output[-OUTPUT_KEPT:].partition("\n")[2]
    return {**result(status), "output": output}


def kill_with_descendants(process: "subprocess.Popen[bytes]") -> None:
    """The tests start each run in a process group of its own, so killing ours would miss them."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()

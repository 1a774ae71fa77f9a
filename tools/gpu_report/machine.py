"""Describes the hardware and the software that the bundle runs on."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil

# Seconds for each command. The first import of torch from a cold disk is slow.
DEADLINE = 120
_OPTIONAL_PACKAGES = ["triton", "transformers", "lightning", "numpy"]


def describe(env: dict[str, str]) -> dict[str, str]:
    facts = {
        "CPU": f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "System": platform.platform(),
        "Python": platform.python_version(),
    }
    # In another process, so that this one holds no GPU memory and survives a crash.
    said = output_of([sys.executable, "-W", "ignore", "-m", "gpu_report.machine"], env)
    found = re.search(r"^\{.*\}$", said, re.MULTILINE)
    facts |= json.loads(found[0]) if found else {"torch": f"failed: {said}"}
    return facts | {name: version_of(name) for name in _OPTIONAL_PACKAGES}


def doctor(env: dict[str, str]) -> str:
    return output_of([env["ROUNDPEN_BIN"], "doctor"], env)


def output_of(command: list[str], env: dict[str, str]) -> str:
    try:
        done = subprocess.run(
            command,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=DEADLINE,
            check=False,
        )
    except subprocess.TimeoutExpired as late:
        return f"{(late.stdout or b'').decode(errors='replace')}(killed after {DEADLINE} s)"
    ending = f"(exit status {done.returncode})" if done.returncode else ""
    return f"{done.stdout.decode(errors='replace')}{ending}".strip()


def cpu_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def torch_facts() -> dict[str, str]:
    import torch

    facts = {"torch": str(torch.__version__), "CUDA": torch.version.cuda or "none"}
    if not torch.cuda.is_available():
        return facts | {"GPUs": "none"}
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        facts[f"GPU {number}"] = f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {memory}"
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return facts | {"cuDNN": str(torch.backends.cudnn.version()), "NCCL": nccl}


if __name__ == "__main__":
    print(json.dumps(torch_facts()))

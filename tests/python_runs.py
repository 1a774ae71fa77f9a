"""Scripts that use `roundpen.Trainer` in a process of their own."""

import os
import sys
import textwrap

from harness import ROOT, finish, started

PRELUDE = """
import os, sys, time
import torch
import roundpen
import eager_loop
from python_models import *

def settings(out="out", **tables):
    tables["trainer"] = {"ranks": int(os.environ.get("RANKS", 1)), **tables.get("trainer", {})}
    return eager_loop.settings(out, **tables)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def write_script(folder, code):
    """Writes `script.py`, and gives the variables that it needs."""
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(PRELUDE + textwrap.dedent(code))
    return {"PYTHONPATH": f"{ROOT / 'tests'}:{os.environ['PYTHONPATH']}", "HF_HUB_OFFLINE": "1"}


def script_started(folder, code, *arguments, ranks=1, program=(sys.executable,), env=None):
    env = {**write_script(folder, code), "RANKS": str(ranks), **(env or {})}
    return started("script.py", *arguments, program=program, cwd=folder, env=env)


def run_script(folder, code, *arguments, status=0, deadline=300, **options):
    with script_started(folder, code, *arguments, **options) as process:
        return finish(process, status, deadline)

"""Runs an example by the commands in its README."""

import re
import shlex
import shutil
import sys
from pydoc_data.topics import topics

from harness import BINARY, ROOT, Run, roundpen

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class Example(Run):
    """A copy of one example, on which the commands of its README have been run."""

    def __init__(self, root, name, settings=(), replace=("", "")):
        self.folder = root / "examples" / name
        self.out = self.folder / "runs" / name
        made = shutil.ignore_patterns("data", "runs")
        shutil.copytree(ROOT / "examples" / name, self.folder, ignore=made)
        (root / "my.txt").write_text(topics["types"], encoding="utf-8")
        commands = re.search(
            r"```sh\n(.*?)```", (self.folder / "README.md").read_text(), re.DOTALL
        )[1]
        for command in commands.replace(*replace).splitlines():
            _, tool, *args = shlex.split(command)
            if tool == "roundpen":
                args += [f"--set={setting}" for setting in ["trainer.threads=1", *settings]]
            program = {"python": sys.executable, "roundpen": BINARY}[tool]
            self.printed = roundpen(
                *args, program=(program,), cwd=root, env=ONE_THREAD, deadline=1500
            ).stdout

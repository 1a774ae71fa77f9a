"""Runs Roundpen's GPU tests and benchmark, and writes report.md and report.json."""

import argparse
import json
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from . import machine, markdown
from .parts import PARTS, PartResult, command_of, environment, run_part
from .privacy import Redactor


class Report:
    """The two files in the output folder. It keeps the parts that earlier commands ran."""

    def __init__(self, folder: Path, build: dict[str, str], device: str, redactor: Redactor):
        self.folder, self.redactor = folder, redactor
        self.content: dict[str, Any] = {"build": build, "device": device}
        self.content["parts"] = {name: {"status": "not run"} for name in PARTS}
        file = folder / "report.json"
        if file.exists():
            self.content = json.loads(file.read_text())
            if (self.content.get("build"), self.content.get("device")) != (build, device):
                sys.exit(f"{file} is from another bundle or device; choose another --out")
        folder.mkdir(parents=True, exist_ok=True)

    def describe_machine(self, env: dict[str, str]) -> None:
        facts = self.redactor.report(machine.describe(env))
        if self.content.get("machine", facts) != facts and self.has_results():
            sys.exit(f"{self.folder} has results from other hardware or packages; change --out")
        self.content |= {"machine": facts, "doctor": self.redactor.text(machine.doctor(env))}
        self.save()

    def has_results(self) -> bool:
        return any(part["status"] != "not run" for part in self.content["parts"].values())

    def set_part(self, name: str, result: PartResult) -> None:
        self.content["parts"][name] = self.redactor.report(result)
        self.save()

    def save(self) -> None:
        texts = {"json": json.dumps(self.content, indent=1), "md": markdown.render(self.content)}
        for suffix, text in texts.items():
            temporary = self.folder / "report.new"
            temporary.write_text(text, encoding="utf-8")
            temporary.replace(self.folder / f"report.{suffix}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-report"), help="the report's folder (%(default)s)"
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU"
    )
    parser.add_argument(
        "--deadline",
        type=float,
        default=540,
        metavar="SECONDS",
        help="when a part is stopped (%(default)s)",
    )
    parser.add_argument(
        "-k", default="", metavar="EXPRESSION", help="only the tests that match, as in pytest"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"no part {', '.join(unknown)}; there are {', '.join(PARTS)}")
    return arguments


def main(bundle: Path) -> int:
    arguments = parse_arguments()
    names, device = list(dict.fromkeys(arguments.parts or PARTS)), arguments.device
    # Exiting this way also ends the running part's processes, and removes its files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Describing the machine counts towards the first part, so that one part bounds a command's time.
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="roundpen-") as folder:
        scratch, build = Path(folder), json.loads((bundle / "build.json").read_text())
        redactor = Redactor({bundle: "<bundle>", scratch: "<scratch>"})
        report, env = Report(arguments.out, build, device, redactor), environment(bundle, scratch)
        report.describe_machine(env)
        print(report.content["doctor"], flush=True)
        for name in names:
            print(f"\n== {name}", flush=True)
            file, save = scratch / f"{name}.json", partial(report.set_part, name)
            seconds = arguments.deadline - (time.monotonic() - started)
            command = command_of(name, device, arguments.k, file)
            save(run_part(command, file, seconds, save, cwd=bundle, env=env))
            started = time.monotonic()
    parts = report.content["parts"]
    print()
    for name in PARTS:
        status, _, counts = markdown.overview(name, parts[name])
        print(f"{name:<16}{status:<13}{counts}")
    print(f"The report is {arguments.out / 'report.md'}")
    return 0 if all(parts[name]["status"] == "passed" for name in names) else 1

"""Turns the report's JSON into a page for people."""

from collections import Counter
from typing import Any

from bench.gpu.results import Results

from .parts import BENCHMARK_PARTS, PARTS, TEST_PARTS, PartResult


def render(report: dict[str, Any]) -> str:
    parts = report["parts"]
    blocks = ["# Roundpen on a GPU", verdict(report)]
    rows = [[name, *overview(name, parts[name])] for name in PARTS]
    blocks.append(table(["Part", "Status", "Seconds", "Results"], rows))
    blocks += [
        "## Machine",
        table(["", ""], [*report["build"].items(), *report["machine"].items()]),
    ]
    blocks += ["`roundpen doctor`:", verbatim(report["doctor"])]
    for name in PARTS:
        part = parts[name]
        if part["status"] == "not run":
            continue
        blocks.append(f"## {name}: {part['status']}")
        if part["results"] and name in BENCHMARK_PARTS:
            blocks.append(Results.from_json(part["results"]).markdown())
        elif part["results"]:
            blocks += test_sections(part["results"])
        if part.get("output"):
            blocks += ["The end of its output:", verbatim(part["output"])]
    return "\n\n".join(blocks) + "\n"


def verdict(report: dict[str, Any]) -> str:
    statuses = {name: part["status"] for name, part in report["parts"].items()}
    failed = [name for name, status in statuses.items() if status not in ("passed", "not run")]
    not_run = [name for name, status in statuses.items() if status == "not run"]
    sentences = [f"**Did not pass: {', '.join(failed)}.**" if failed else "No part has failed."]
    if not_run:
        sentences.append(f"Not run: {', '.join(not_run)}.")
    if report["device"] == "cpu":
        sentences.append("**This is a rehearsal: the CPU stood in, and nothing ran on a GPU.**")
    return " ".join(sentences)


def overview(name: str, part: PartResult) -> list[str]:
    results = part.get("results")
    if not results:
        counts = ""
    elif name in TEST_PARTS:
        outcomes = Counter(test["outcome"] for test in results.values())
        counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    else:
        counts = ", ".join(f"{n} {one['status']}" for n, one in results["trainers"].items())
    return [part["status"], str(part.get("seconds", "")), counts]


def test_sections(tests: dict[str, dict[str, Any]]) -> list[str]:
    rows, failures = [], []
    for path, test in tests.items():
        name = f"`{path.removeprefix('tests/gpu/')}`"
        outcome = test["outcome"]
        if outcome == "skipped":
            outcome = f"not run to its end: {test['detail']}"
        elif outcome == "failed":
            failures += [f"{name} failed:", verbatim(test["detail"])]
        rows.append([name, outcome, f"{test['seconds']:.1f}"])
    return [table(["Test", "Outcome", "Seconds"], rows), *failures]


def table(header: list[str], rows: list[Any]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(" ".join(c.replace("|", r"\|").split()) for c in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def verbatim(text: str) -> str:
    return f"````text\n{text.strip()}\n````"

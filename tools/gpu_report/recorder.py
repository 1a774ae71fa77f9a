"""A pytest plugin that saves each test's outcome at once, so that it survives a killed run."""

import json
from pathlib import Path
from typing import Any

import pytest

# Of a failure's text, in characters. It is cut in the middle.
LONGEST_DETAIL = 8000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="the JSON file for the tests' outcomes")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("--outcomes")))


class Recorder:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.tests: dict[str, dict[str, Any]] = {}

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        for item in items:
            self.tests[item.nodeid] = {"outcome": "not selected", "seconds": 0.0, "detail": ""}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self.tests[item.nodeid] = {"outcome": "not reached", "seconds": 0.0, "detail": ""}
        self.save()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.tests[nodeid]["outcome"] = "unfinished"
        self.save()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = self.tests[report.nodeid]
        test["seconds"] = round(test["seconds"] + report.duration, 2)
        if report.failed:
            detail = f"{test['detail']}\n{report.longreprtext}\n\n{report.capstderr}"
            test.update(outcome="failed", detail=shortened(detail.strip()))
        elif report.skipped:
            _file, _line, reason = report.longrepr
            test.update(outcome="skipped", detail=reason.removeprefix("Skipped: "))
        elif report.when == "call":
            test["outcome"] = "passed"
        self.save()

    def save(self) -> None:
        temporary = self.file.with_suffix(".new")
        temporary.write_text(json.dumps(self.tests))
        temporary.replace(self.file)


def shortened(text: str) -> str:
    """Keeps whole lines only, since half a path or half a secret would escape redaction."""
    if len(text) <= LONGEST_DETAIL:
        return text
    half = LONGEST_DETAIL // 2
    start, end = text[:half].rpartition("\n")[0], text[-half:].partition("\n")[2]
    return f"{start}\n[...]\n{end}"

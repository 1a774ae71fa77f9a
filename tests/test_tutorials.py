"""The README's first example and the tutorials, followed block by block as a reader would.

test_plugin_scaffolds.py follows the plugin tutorial.
"""

import re
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from subprocess import CompletedProcess, Popen

import pytest
from harness import BINARY, ROOT, assert_same_weights, finish, started, wait_for
from readme_commands import ONE_THREAD
from safetensors.numpy import load_file
from tracked import board, csv_points, of_kind, points, statuses, steps, summary

PROGRAMS = {"python": sys.executable, "roundpen": BINARY}
DECIMAL = re.compile(r"\d+\.\d+")


class Page:
    """Each method takes the page's next code block, and does with it what a reader does."""

    def __init__(self, path: str, folder: Path) -> None:
        self.text = (ROOT / path).read_text()
        self.blocks = re.findall(r"```(\w+)\n(.*?)```", self.text, re.DOTALL)
        self.folder = folder

    def next_block(self, language: str) -> str:
        found, block = self.blocks.pop(0)
        assert found == language, block
        return block

    def mentioned(self, path: str) -> Path:
        assert f"`{path}`" in self.text
        return self.folder / path

    def save(self, name: str) -> None:
        self.mentioned(name).write_text(self.next_block("python"))

    def edit(self, name: str) -> None:
        source = (self.folder / name).read_text()
        for old, new in re.findall(r"^-(.*)\n\+(.*)$", self.next_block("diff"), re.MULTILINE):
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (self.folder / name).write_text(source)

    def start(self, command: str) -> AbstractContextManager[Popen[str]]:
        tool, *args = shlex.split(command)
        return started(*args, program=[PROGRAMS.get(tool, tool)], cwd=self.folder, env=ONE_THREAD)

    def run(self) -> CompletedProcess[str]:
        with self.start(self.next_block("sh")) as process:
            return finish(process)

    def run_and_press_ctrl_c(self, when: Callable[[], bool]) -> None:
        with self.start(self.next_block("sh")) as process:
            wait_for(lambda: when() or process.poll() is not None)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in finish(process, status=None).stderr

    def run_and_compare_output(self) -> None:
        """Decimals may differ a little, as they do between processors."""
        printed, promised = self.run().stdout, self.next_block("text")
        assert DECIMAL.sub("", printed) == DECIMAL.sub("", promised)
        for got, shown in zip(DECIMAL.findall(printed), DECIMAL.findall(promised), strict=True):
            assert float(got) == pytest.approx(float(shown), abs=0.025)


def has_logged(out: Path, name: str, step: int) -> bool:
    return (out / "journal.jsonl").exists() and max(steps(out, name), default=0) >= step


def test_the_readmes_first_example_learns_and_writes_a_report(tmp_path: Path) -> None:
    page, out = Page("README.md", tmp_path), tmp_path / "runs/first"
    (tmp_path / "first.py").write_text(page.next_block("python"))
    with page.start("python first.py") as process:
        finish(process)
    losses = [loss for _, loss in points(out, "train/loss_epoch")]
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)
    assert summary(out)["status"] == "finished"
    assert "train/loss" in (out / "plugins/report/report.html").read_text()


def test_the_training_tutorial(tmp_path: Path) -> None:
    page = Page("docs/tutorial-training.md", tmp_path)
    out, two_ranks = page.mentioned("runs/circle"), tmp_path / "runs/two-ranks"
    page.save("model.py")
    page.save("train.py")
    page.run_and_compare_output()

    assert "val/accuracy" in page.mentioned("runs/circle/plugins/report/report.html").read_text()
    losses = [loss for _, loss in points(out, "val/loss")]
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)
    assert points(out, "val/accuracy")[0][1] < points(out, "val/accuracy")[-1][1]

    page.edit("train.py")
    page.run_and_press_ctrl_c(when=lambda: has_logged(out, "val/loss", 400))
    interrupted = summary(out)
    assert interrupted["status"] == "interrupted"
    page.run_and_compare_output()
    assert [record["step"] for record in of_kind(out, "rewind")] == [200, interrupted["step"]]
    assert steps(out, "val/loss") == list(range(40, summary(out)["step"] + 1, 40))
    straight = (tmp_path / "train.py").read_text().replace("runs/circle", "runs/straight")
    (tmp_path / "straight.py").write_text(straight)
    with page.start("python straight.py") as process:
        finish(process)
    assert_same_weights(
        load_file(out / "model.safetensors"),
        load_file(tmp_path / "runs/straight/model.safetensors"),
    )

    page.edit("train.py")
    page.run_and_compare_output()
    assert (two_ranks / "logs/rank-1.log").exists()
    assert [loss for _, loss in points(two_ranks, "val/loss")] == pytest.approx(losses, abs=1e-4)
    page.run()
    assert "two-ranks" in page.mentioned("runs.html").read_text()

    page.save("predict.py")
    page.run_and_compare_output()
    assert not page.blocks


def test_the_tracking_tutorial(tmp_path: Path) -> None:
    page, out = Page("docs/tutorial-tracking.md", tmp_path), tmp_path / "runs/line"
    page.save("loop.py")

    page.run_and_press_ctrl_c(when=lambda: has_logged(out, "loss", 120))
    page.run_and_compare_output()
    assert statuses(out) == ["interrupted"] and 120 <= len(csv_points(out, "loss")) < 200

    page.run_and_compare_output()
    page.run_and_compare_output()
    every_step = list(range(1, 201))
    assert [step for step, _ in csv_points(out, "loss")] == every_step
    assert [event.step for event in board(out).Scalars("loss")] == every_step
    losses = [loss for _, loss in csv_points(out, "loss")]
    assert losses == sorted(losses, reverse=True)

    page.run()
    assert page.mentioned("runs/line/plugins/report/report.html").exists()
    assert not page.blocks

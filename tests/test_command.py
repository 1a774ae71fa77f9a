"""The command as a person meets it: help, completions, a terminal, and a first project."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
import tomllib
from contextlib import suppress

import pytest
from cues import cue, scripted
from harness import BINARY, ROOT, Run, roundpen

COLOUR = re.compile(r"\x1b\[[\d;]*m")
BAR = re.compile(r"\d/8 [\d.]+ steps/s, \w+ left; train/loss")


def on_a_terminal(*args, status=0, **env):
    """All that the command writes to a terminal that has colours."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, 160))
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    env = {**plain, "TERM": "xterm-256color", **env}
    command = [BINARY, *map(str, args)]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == status, screen
    return screen.decode()


def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(tmp_path):
    run = Run(tmp_path, hook=scripted(cue("batch-end", "sleep", seconds=0.06)))
    assert not re.search("[\r\x1b]", run.train().stderr)
    screen = on_a_terminal("train", run.file, "--out", tmp_path / "coloured")
    assert BAR.search(screen) and COLOUR.search(screen), screen
    screen = on_a_terminal("train", run.file, "--out", tmp_path / "plain", NO_COLOR="1")
    assert BAR.search(screen) and "finished at step 8" in screen, screen
    assert not COLOUR.search(screen), screen


@pytest.mark.parametrize(("args", "status"), [(["--help"], 0), (["train", "--rnaks"], 2)])
def test_no_color_holds_for_help_and_for_mistakes(args, status):
    assert COLOUR.search(on_a_terminal(*args, status=status))
    screen = on_a_terminal(*args, status=status, NO_COLOR="1")
    assert "Usage:" in screen and "\x1b" not in screen


def test_the_version_is_the_workspaces():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert roundpen("--version").stdout == f"roundpen {version}\n"


def test_the_help_of_every_command_has_an_example():
    listed = roundpen("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    commands = set(re.findall(r"^  ([\w-]+)", listed, re.MULTILINE)) - {"help"}
    assert {"train", "plugin", "completions"} <= commands
    for command in commands:
        assert f"\n  roundpen {command}" in roundpen(command, "--help").stdout


def test_bash_completes_a_flag_and_other_shells_get_a_script():
    script = roundpen("completions", "bash").stdout
    script += """
        COMP_WORDS=(roundpen train --resume-) COMP_CWORD=2
        _roundpen roundpen --resume- train
        echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output("bash", input=script, text=True, timeout=60) == "--resume-from\n"
    for shell in ["zsh", "fish"]:
        assert "resume-from" in roundpen("completions", shell).stdout


def test_a_reader_that_leaves_early_causes_no_crash(tmp_path):
    run = Run(tmp_path)
    run.train()
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        subprocess.run([BINARY, "replay", run.out], stdout=closed, check=True, timeout=60)


@pytest.mark.parametrize("python", [sys.executable, "false"], ids=["exported", "built-in"])
def test_init_writes_a_project_that_trains_at_once(tmp_path, python):
    roundpen("init", cwd=tmp_path, env={"ROUNDPEN_PYTHON": python})
    model = tomllib.loads((tmp_path / "run.toml").read_text())["model"]
    assert list(model) == ["mlp" if python == "false" else "file"]
    roundpen("train", "run.toml", "--ranks", 2, cwd=tmp_path)
    summary = json.loads((tmp_path / "runs/spirals/summary.json").read_text())
    assert summary["metrics"]["val/acc"] > 0.9
    assert "exists" in roundpen("init", cwd=tmp_path, status=2).stderr

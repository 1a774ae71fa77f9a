"""What is wrong with a plugin is found before `out` exists; compiled code is cached."""

import hashlib
import json
import os
import signal

import psutil
import pytest
from components import component, kit
from harness import Run, finish, is_gone, wait_for

CORE_MODULE = b"\0asm\1\0\0\0"
EMPTY_COMPONENT = b"\0asm\x0d\0\1\0"


def newer_wasi(wasm):
    assert b"@0.2.10" in wasm
    return wasm.replace(b"@0.2.10", b"@0.2.99")


def number(value):
    """In LEB128."""
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + number(value // 128)


def sized(content):
    return number(len(content)) + content


def module(body, count):
    """A component's section that holds a core module with `count` functions of that body."""
    sections = {
        1: b"\1\x60\0\0",
        3: number(count) + b"\0" * count,
        10: number(count) + sized(body) * count,
    }
    content = b"".join(bytes([kind]) + sized(section) for kind, section in sections.items())
    return b"\1" + sized(CORE_MODULE + content)


@pytest.fixture
def laborious(tmp_path):
    """A sound tracker, with 500,000 functions of 50,000 locals each, which are slow to compile."""
    body = b"\1" + number(50_000) + b"\x7f\x0b"
    path = tmp_path / "laborious.wasm"
    path.write_bytes(component("unruly-tracker").read_bytes() + module(body, 500_000))
    return path


def refusal(folder, **tables):
    run = Run(folder, trainer={"ranks": 2}, **tables)
    output = run.train(status=2).stderr
    assert not run.out.exists()
    return output


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _: b"", ["it is empty"]),
        (lambda _: CORE_MODULE, ["core module", "roundpen plugin build"]),
        (lambda _: EMPTY_COMPONENT, ["no Roundpen plugin"]),
        (lambda wasm: wasm[: len(wasm) // 2], ["not a valid WebAssembly component"]),
        (lambda wasm: wasm.replace(b"@0.1.1", b"@0.3.0"), ["API 0.3.0", "offers 0.1.1", "Upgrade"]),
        (lambda wasm: wasm.replace(b"wasi:random", b"wasi:camera"), ["wasi:camera", "not offer"]),
        (
            lambda wasm: newer_wasi(wasm).replace(b"get-random-u64", b"get-random-u96"),
            ["wasi:random/random@0.2.99", "get-random-u96", "upgrade roundpen"],
        ),
        (lambda wasm: wasm + module(b"\0\x6a\x0b", 1), ["not a valid", "type mismatch"]),
    ],
    ids=["empty", "core", "foreign", "truncated", "newer", "imports", "newer-wasi", "bad-code"],
)
def test_a_file_that_cannot_run_is_refused_by_name(tmp_path, change, words):
    (tmp_path / "mine.wasm").write_bytes(change(component("unruly-tracker").read_bytes()))
    output = refusal(tmp_path, tracker={"use": "mine.wasm"})
    assert all(word in output for word in ['tracker "mine"', "mine.wasm", *words]), output


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"sha256": "0" * 64}, ["pins " + "0" * 64]),
        ({"config": {"balast": 1}}, ['did you mean "ballast"']),
        ({"config": {"early": "fail"}}, ["it was told to fail"]),
        ({"config": {"early": "spin"}, "limits": {"start": "500ms"}}, ["start limit of 500ms"]),
        ({"config": {"early": {"write": "a"}}}, ["before start"]),
        ({"limits": {"memory": "64KiB"}}, ["limits.memory"]),
        ({"grant": {"http": ["http://127.0.0.1:1/api"]}}, ['write "http://127.0.0.1:1"']),
        ({"grant": {"env": ["MLFLOW_*"]}}, ["no pattern"]),
    ],
    ids=["pin", "key", "config", "start-up", "files", "memory", "origin", "variable"],
)
def test_bad_settings_are_refused_by_name(tmp_path, keys, words):
    output = refusal(tmp_path, tracker={"use": component("unruly-tracker"), "name": "it", **keys})
    assert all(output.count(word) == 1 for word in ['tracker "it"', *words]), output


def test_a_plugin_built_for_a_newer_wasi_runs_if_the_host_has_what_it_imports(tmp_path):
    (tmp_path / "mine.wasm").write_bytes(newer_wasi(component("unruly-hook").read_bytes()))
    run = Run(tmp_path, hook={"use": "mine.wasm", "config": {"act": "look-around", "at": 1}})
    run.train()
    world = json.loads((run.out / "plugins/mine/world.json").read_text())
    assert abs(world["wasi_time"] - world["time"]) < 9


@pytest.mark.parametrize(("key", "limit"), [("compile", "1s"), ("compile_memory", "16MiB")])
def test_compiling_ends_at_its_limits(tmp_path, laborious, key, limit):
    in_a_run = refusal(tmp_path, tracker={"use": laborious, "limits": {key: limit}})
    in_a_check = kit("check", laborious, "--limit", f"{key}={limit}", status=2).stderr
    for output in [in_a_run, in_a_check]:
        assert f"compiling {laborious} took" in output and f"raise limits.{key}\n" in output


def test_a_killed_compiler_is_an_error_and_none_outlives_its_run(tmp_path, laborious):
    run = Run(tmp_path, tracker={"use": laborious})

    def busy_compiler(process):
        children = psutil.Process(process.pid).children
        [compiler] = wait_for(lambda: [child for child in children() if child.num_threads() > 1])
        return compiler

    with run.start() as process:
        busy_compiler(process).send_signal(signal.SIGKILL)
        assert "the compiler ended with signal: 9" in finish(process, status=2).stderr
    with run.start() as process:
        compiler = busy_compiler(process)
        process.kill()
        wait_for(lambda: is_gone(compiler))


def test_a_plugin_is_compiled_once_for_all_ranks_and_again_if_the_cache_is_damaged(tmp_path):
    wasm = component("unruly-scheduler")
    pinned = {"use": wasm, "sha256": hashlib.sha256(wasm.read_bytes()).hexdigest().upper()}
    run = Run(tmp_path, trainer={"ranks": 2, "max_steps": 1}, scheduler=pinned)
    cache = tmp_path / "cache"
    (tmp_path / "temporary").mkdir()
    env = {"ROUNDPEN_CACHE": str(cache), "TMPDIR": str(tmp_path / "temporary")}
    outs = iter(range(9))

    def compilations():
        output = run.train("--out", tmp_path / f"out-{next(outs)}", env=env).stderr
        return output.count("compiling plugin")

    assert [compilations(), compilations()] == [1, 0]
    [entry] = (cache / "plugins").iterdir()
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    assert compilations() == 1

    # Native code is never taken from a folder that others can write to.
    os.chmod(cache / "plugins", 0o777)
    assert compilations() == 1

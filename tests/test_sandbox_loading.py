"""What is wrong with a plugin is found before `out` exists; compiled code is cached."""

import hashlib
import os

import pytest
from components import component
from harness import Run

CORE_MODULE = b"\0asm\1\0\0\0"
EMPTY_COMPONENT = b"\0asm\x0d\0\1\0"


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
        (lambda wasm: wasm.replace(b"@0.1.0", b"@0.3.0"), ["API 0.3.0", "offers 0.1.0", "Upgrade"]),
        (lambda wasm: wasm.replace(b"wasi:random", b"wasi:camera"), ["wasi:camera", "not offer"]),
    ],
    ids=["empty", "core", "foreign", "truncated", "newer", "imports"],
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

"""Plugins that misbehave meet their limits and the failure policy, on two ranks."""

import json
import time

import pytest
from components import component
from harness import Run, assert_same_weights, finish, wait_for

STEPS = 8
SECRET = 's3cret-"value"'
BRIEF = {"call": "1s"}


def unruly(kind, name, config, **keys):
    return {"use": component(f"unruly-{kind}"), "name": name, "config": config, **keys}


def two_ranks(folder, trainer=None, **tables):
    return Run(folder, trainer={"ranks": 2, **(trainer or {})}, **tables)


def lines_about(name, output):
    return [line for line in output.splitlines() if f'"{name}"' in line]


def deliveries(run):
    return {delivery["name"]: delivery for delivery in run.summary()["trackers"]}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A run without plugins, with a checkpoint after each update."""
    run = two_ranks(tmp_path_factory.mktemp("plain"), checkpoint={"every_n_steps": 1, "keep": 9})
    run.train()
    return run


# Each with its act, its limits, and what the message must say.
MISCHIEF = {
    "fails": ("fail", {}, "it was told to fail"),
    "panics": ("panic", {}, "mischief/src/lib.rs:"),
    "traps": ("trap", {}, "unreachable"),
    "spins": ("spin", BRIEF, "call limit of 1s"),
    "recurses": ("recurse", {}, "stack overflow"),
    "sleeps": ({"sleep": 3600}, BRIEF, "call limit of 1s"),
    "sleeps-in-wasi": ({"wasi-sleep": 3600}, BRIEF, "call limit of 1s"),
    "leaks": ({"leak": 64}, {"memory": "32MiB"}, "limits.memory"),
    "fills-disk": ("fill-disk", {"disk": "1MiB"}, "limits.disk"),
    "makes-files": ("make-empty-files", {"disk": "1MiB"}, "limits.disk"),
    "hands-over": ({"hand-over": 2}, {"transfer": "1MiB"}, "limits.transfer"),
    "climbs": ({"write": "../../escaped"}, {}, "leaves the plugin's folder"),
    "peeks": ({"read": "../../run.toml"}, {}, "leaves the plugin's folder"),
    "pries": ({"env": "UNSET_NAME"}, {}, 'grant = { env = ["UNSET_NAME"] }'),
}


def assert_files_within_limits(run, rank_folder=""):
    assert not list(run.folder.rglob("escaped")) + list(run.folder.rglob("copy"))
    assert 0 < (run.out / "plugins/fills-disk" / rank_folder / "flood").stat().st_size <= 1 << 20
    assert 0 < len(list((run.out / "plugins/makes-files" / rank_folder).iterdir())) <= 256


def test_misbehaving_trackers_are_restarted_then_disabled_and_change_no_weight(tmp_path, plain):
    cases = {
        **MISCHIEF,
        "absolute": ({"write": str(tmp_path / "escaped")}, {}, "leaves the plugin's folder"),
    }
    trackers = [
        unruly("tracker", name, {"act": act, "from": 1}, limits=limits)
        for name, (act, limits, _) in cases.items()
    ]
    trackers.append(unruly("tracker", "heavy", {"ballast": 2000}, limits={"state": 1000}))
    causes = {name: cause for name, (_, _, cause) in cases.items()} | {"heavy": "limits.state"}
    run = two_ranks(tmp_path, {"tracker_wait": 150}, tracker=[*trackers, {"use": "csv"}])
    output = run.train().stderr

    assert_same_weights(run.weights(), plain.weights())
    assert_files_within_limits(run)
    delivered = deliveries(run)
    assert delivered["csv"]["undelivered"] == 0
    for name, cause in causes.items():
        [warning] = [line for line in lines_about(name, output) if "disabled" in line]
        assert cause in warning and "rank 0" in warning and "step" in warning, warning
        delivery = delivered[name]
        assert delivery["disabled"] and delivery["restarts"] > 0 and delivery["undelivered"] > 0
        assert cause in delivery["cause"]


def test_stuck_trackers_hold_up_neither_a_step_nor_the_exit(tmp_path, plain):
    """The stuck calls never return, so the run could not end if anything waited for them."""
    patient = {"call": "1h"}
    trackers = [
        unruly("tracker", "slow", {"act": {"sleep": 1}}),
        unruly("tracker", "asleep", {"act": {"sleep": 3000}}, limits=patient),
        unruly("tracker", "asleep-in-wasi", {"act": {"wasi-sleep": 3000}}, limits=patient),
        unruly("tracker", "endless", {"act": "spin"}, limits=patient),
    ]
    run = two_ranks(tmp_path, {"tracker_wait": 4}, tracker=trackers)
    output = run.train().stderr

    assert_same_weights(run.weights(), plain.weights())
    for name in ["asleep", "asleep-in-wasi", "endless"]:
        [warning] = lines_about(name, output)
        assert "not delivered" in warning and "roundpen replay" in warning
        assert deliveries(run)[name]["undelivered"] == len(run.journal())


def test_a_tracker_that_leaks_goes_on_from_its_saved_position_until_it_is_disabled(tmp_path):
    """Each instance has room for one `write`."""
    leaky = unruly("tracker", "leaky", {"act": {"leak": 20}}, limits={"memory": "32MiB"})
    run = two_ranks(tmp_path, {"max_epochs": -1}, tracker=leaky)
    log = run.out / "logs/rank-0.log"
    with run.start("--log-level", "warn") as process:
        wait_for(lambda: process.poll() or (log.exists() and "disabled" in log.read_text()))
        process.terminate()
        finish(process, status=75)
    delivery = deliveries(run)["leaky"]
    assert delivery["restarts"] > 0 and "limits.memory" in delivery["cause"]
    assert delivery["undelivered_from_step"] > 0


def test_hooks_set_to_disable_warn_once_and_change_no_weight(tmp_path, plain):
    cases = {
        name: ({"act": act}, limits, cause) for name, (act, limits, cause) in MISCHIEF.items()
    } | {
        "hoards": ({"act": "hoard-handles"}, {}, "100000 handles"),
        "floods": ({"deeds": ["flood-journal"]}, {"journal": "50KiB"}, "limits.journal"),
        "oversteps": ({"deeds": ["stop-undeclared"]}, {}, "without declaring"),
        "ungranted": ({"deeds": [{"read-weight": "w"}]}, {}, "grant = { tensors = true }"),
    }
    hooks = [
        unruly("hook", name, {**config, "at": 3, "rank": 1}, limits=limits, on_error="disable")
        for name, (config, limits, _) in cases.items()
    ]
    run = two_ranks(tmp_path, hook=hooks)
    output = run.train().stderr

    assert_same_weights(run.weights(), plain.weights())
    assert_files_within_limits(run, "rank-1")
    for name, (_, _, cause) in cases.items():
        [warning] = lines_about(name, output)
        assert f'hook "{name}", rank 1, step 3: ' in warning and cause in warning, warning


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("hook", {"act": "spin", "rank": 1}, "rank 1, step 5: ran past the deadline"),
        ("hook", {"act": "panic", "rank": 0}, "rank 0, step 5: plugin panicked at"),
        ("scheduler", {"rate": "NaN"}, "NaN"),
        ("scheduler", {"act": {"wasi-sleep": 3600}}, "waited past the deadline during step"),
        ("scheduler", {"act": {"write": "file"}}, "a scheduler cannot use files"),
    ],
)
def test_a_failed_hook_or_scheduler_ends_the_run_with_its_weights_kept(
    tmp_path, plain, kind, config, cause
):
    limits = BRIEF if "deadline" in cause else {}
    plugin = unruly(kind, "culprit", {**config, "at": 5}, limits=limits)
    run = two_ranks(tmp_path, **{kind: plugin})
    output = run.train(status=1).stderr

    message = lines_about("culprit", output)[0]
    assert f'{kind} "culprit", rank' in message and "step 5" in message and cause in message
    assert run.summary()["status"] == "failed"
    assert run.checkpoints() == ["step-00000004"]
    at_failure = plain.weights("checkpoints/step-00000005/model.safetensors")
    assert_same_weights(run.weights("failed.safetensors"), at_failure)
    assert not (run.out / "model.safetensors").exists()

    if "rate" in config:
        run.change(scheduler={"config": {}}).train("--resume")
        assert_same_weights(run.weights(), plain.weights())


def test_a_flood_of_log_lines_is_cut_with_one_warning(tmp_path, plain):
    limits = {"log_rate": 2, "call": "60s"}
    hooks = [
        unruly("hook", "loud", {"act": {"shout": 20_000}, "at": 2}, limits=limits),
        unruly("hook", "printer", {"act": {"print": "one line\n\x1b[2Jno end"}, "at": 2}),
    ]
    run = two_ranks(tmp_path, hook=hooks)
    began = time.monotonic()
    output = run.train().stderr
    allowed = 2 * (5 + time.monotonic() - began)

    assert_same_weights(run.weights(), plain.weights())
    assert output.count("limits.log_rate") == 1
    for log in [output, (run.out / "logs/rank-1.log").read_text()]:
        assert 10 <= log.count("shouting") <= allowed
    assert "one line\n" in output and "\\u{1b}[2Jno end\n" in output and "\x1b[2J" not in output


def test_a_plugin_sees_only_what_is_granted(tmp_path, plain):
    weight = max(plain.weights().items(), key=lambda item: item[1].size)[0]
    deeds = [{"read-weight": weight}]
    hooks = [
        unruly("hook", "looks", {"act": "look-around", "at": 1}, grant={"env": ["GRANTED"]}),
        unruly("hook", "may", {"act": {"env": "GRANTED"}, "at": 1}, grant={"env": ["GRANTED"]}),
        unruly("hook", "reads", {"deeds": deeds, "at": STEPS}, grant={"tensors": True}),
    ]
    run = two_ranks(tmp_path / "run", hook=hooks)
    began = time.time()
    run.train(env={"GRANTED": "yes"})

    folder = run.out / "plugins"
    worlds = [json.loads((folder / f"looks/{r}world.json").read_text()) for r in ["", "rank-1/"]]
    for world in worlds:
        assert world["variables"] == [["GRANTED", "yes"]] and world["folders"] == 1
        assert began <= world["time"] <= time.time() and abs(world["wasi_time"] - world["time"]) < 9
    assert len({number for world in worlds for number in world["random"]}) == 4
    assert (folder / "may/variable").read_text() == "yes"
    read = json.loads((folder / "reads/rank-1/weight.json").read_text())
    assert read == run.weights()[weight].ravel().tolist()


def test_a_granted_secret_reaches_no_log_journal_or_checkpoint(tmp_path):
    grant = {"env": ["API_TOKEN"]}
    keeper = unruly("hook", "keeper", {"deeds": [{"spread": "API_TOKEN"}], "at": 2}, grant=grant)
    blurt = {"act": {"blurt": "API_TOKEN"}}
    run = two_ranks(
        tmp_path,
        {"max_steps": 4},
        hook=[keeper, unruly("hook", "blurts", blurt | {"at": 1}, grant=grant, on_error="disable")],
        tracker=[unruly("tracker", "tells", blurt, grant=grant), {"use": "csv"}],
    )
    result = run.train("--log-level", "trace", env={"API_TOKEN": SECRET})

    for verb in ["logged", "printed", "failed with"]:
        assert f"{verb} [API_TOKEN]" in result.stderr
    assert run.values("scalar [API_TOKEN]") and run.values("metric [API_TOKEN]")
    assert {"text", "table", "artifact"} <= {record["kind"] for record in run.journal()}
    assert "s3cret" not in result.stderr + result.stdout
    for path in run.out.rglob("*"):
        assert not path.is_file() or b"s3cret" not in path.read_bytes(), path

    # The state comes back whole, since the variable is still there.
    keeper["config"] = {"deeds": [{"recall": "API_TOKEN"}], "at": 6}
    run.change(hook=[keeper], tracker=[], trainer={"max_steps": 6})
    assert "API_TOKEN" in run.train("--resume", status=None).stderr
    run.train("--resume", env={"API_TOKEN": SECRET})
    assert (run.out / "plugins/keeper/rank-1/recalled").exists()


def test_a_schedulers_clock_and_randomness_agree_across_ranks_and_resume(tmp_path):
    gambler = unruly("scheduler", "gambler", {"gamble": True})
    straight = two_ranks(tmp_path / "straight", scheduler=gambler)
    straight.train()
    resumed = two_ranks(tmp_path / "resumed", {"max_steps": 3}, scheduler=gambler)
    resumed.train()
    resumed.change(trainer={"max_steps": None}).train("--resume")
    alone = Run(tmp_path / "alone", scheduler=gambler)
    alone.train()
    reseeded = Run(tmp_path / "reseeded", seed=1, scheduler=gambler)
    reseeded.train()

    assert len(set(straight.values("lr"))) == STEPS
    assert resumed.values("lr") == alone.values("lr") == straight.values("lr")
    assert reseeded.values("lr") != straight.values("lr")
    assert_same_weights(resumed.weights(), straight.weights())

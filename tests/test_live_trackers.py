"""The live trackers against recorders on loopback: resumes, outages, lost answers and files."""

import itertools
import json
import time

import pytest
from harness import Run, finish, roundpen, wait_for
from journals import (
    ARTIFACT,
    MARKUP,
    RUN_ID,
    Journal,
    picture,
    release,
    resumed_run,
    scalars_of,
    scribe,
    wait_until_held,
)
from services.clearml_service import Clearml
from services.comet_service import Comet
from services.recorder import LOST
from services.service import KEY, lines_of
from services.swanlab_service import Swanlab
from services.wandb_service import Wandb

SERVICES = [Wandb, Comet, Clearml, Swanlab]


@pytest.fixture(params=SERVICES)
def service(request):
    with request.param() as service:
        yield service


def only_run(service):
    # A live run's requests change the service's state meanwhile.
    with service.lock:
        [run_id] = service.run_ids()
        return service.run(run_id)


def send(service, journal, *flags, **options):
    flags = [*service.flags(**options.pop("grant", {})), *flags]
    return journal.replay(service.tracker, *flags, env=service.variables(), **options)


def short_run(out, steps=3):
    journal = Journal(out).add("config", 0, values={"seed": 3}).add_image(0)
    for step in range(1, steps + 1):
        journal.add("scalars", step, values={"train/loss": 1 / step})
    return journal.add("finish", steps, status="finished")


def store_of(service):
    """The recorder that takes files, and whether a request is an upload."""
    if service.tracker == "comet":
        return service, lambda request: request.path.endswith("/upload")
    return service.store, lambda _: True


def test_a_resumed_run_is_one_run_and_void_steps_go_as_the_manual_says(service, tmp_path):
    env = service.variables()
    journal, printed = resumed_run(tmp_path, service.tracker, *service.flags(), env=env)
    run = only_run(service)
    true = [(step, 1 / step) for step in range(1, 7)]
    void = [(4, 99.0), (5, 99.0)]
    assert run.scalars["train/loss"] == {
        "wandb": true,
        "clearml": true,
        "comet": true[:3] + void + true[3:],
        "swanlab": true[:3] + void + true[5:],
    }[service.tracker]  # fmt: skip
    assert (run.status, run.config["seed"] in (3, "3"), "added" in run.config) == (
        "finished",
        True,
        True,
    )
    assert ("val/picture", 3, picture()) in run.images and ("notes", 3, MARKUP) in run.texts
    assert run.files.get("plots/all.bin") == (None if service.tracker == "swanlab" else ARTIFACT)
    if service.tracker == "wandb":
        assert run.scalars == scalars_of(journal.records)
        assert json.loads(service.buckets[RUN_ID].summary)["test/loss"] == 0.5
        assert "void" not in service.buckets[RUN_ID].summary
    if service.tracker == "clearml":
        assert "odd" not in run.scalars and ("odd", 6, "-Infinity") in run.texts
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY not in printed and KEY.encode() not in stored


def test_without_rewinding_wandb_keeps_both_attempts_on_the_true_axis(tmp_path):
    with Wandb() as service:
        service.can_rewind = False
        _, printed = resumed_run(tmp_path, "wandb", *service.flags(), env=service.variables())
        steps = [step for step, _ in only_run(service).scalars["train/loss"]]
    assert steps == [1, 2, 3, 4, 5, 4, 5, 6]
    assert "two points" in printed


@pytest.mark.slow
def test_a_lost_answer_to_any_call_makes_no_second_run_and_loses_nothing(service, tmp_path):
    seen = set()

    def lose_the_first(request):
        # Three calls of W&B's share each path.
        turn = (
            request.path,
            request.headers["content-length"] if service.tracker == "wandb" else 0,
        )
        return None if turn in seen else seen.add(turn) or LOST

    service.fault = service.store.fault = lose_the_first
    journal = short_run(tmp_path)
    send(service, journal, "--wait", "60s")
    run = only_run(service)
    points = run.scalars["train/loss"]
    # These two services cannot recognise a repeated request, so they store its points twice.
    if service.tracker in ("comet", "swanlab"):
        points = sorted(set(points))
    assert points == scalars_of(journal.records)["train/loss"]
    assert (set(run.images), run.status) == ({("val/picture", 0, picture())}, "finished")


def test_a_lost_position_sends_nothing_twice(service, tmp_path):
    journal = short_run(tmp_path)
    send(service, journal)
    before = repr(only_run(service))
    (tmp_path / f"trackers/{service.tracker}.json").unlink()
    send(service, journal)
    assert repr(only_run(service)) == before


def test_a_store_that_is_down_holds_back_only_files_which_a_replay_delivers(service, tmp_path):
    store, is_upload = store_of(service)
    store.fault = lambda request: 503 if is_upload(request) else None
    journal = short_run(tmp_path)
    assert "cannot yet upload" in send(service, journal, "--wait", "0.3s", status=1).stderr
    run = only_run(service)
    assert (run.scalars, run.status) == (scalars_of(journal.records), "finished")

    store.fault = lambda _: None
    send(service, journal)
    run = only_run(service)
    assert (run.images, run.status) == ([("val/picture", 0, picture())], "finished")
    assert run.scalars == scalars_of(journal.records)


@pytest.mark.parametrize("kind", [Wandb, Swanlab, Clearml])
def test_a_store_is_reached_only_with_a_grant(kind, tmp_path):
    with kind() as service:
        journal = short_run(tmp_path / "denied")
        printed = send(service, journal, grant={"http": [service.url], "uploads": False}).stderr
        assert f'grant = {{ http = ["{service.store.url}"] }}' in printed
        assert ("uploads = true" in printed) == (kind is not Clearml)
        run = only_run(service)
        assert (run.scalars, run.status) == (scalars_of(journal.records), "finished")
        assert service.store.requests == []
    with kind() as service:
        exact = {"http": [service.url, service.store.url], "uploads": False}
        send(service, short_run(tmp_path / "granted"), grant=exact)
        assert only_run(service).images == [("val/picture", 0, picture())]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "retried", "refused"),
    [(Wandb, [405, 507], 409), (Comet, [500], 408), (Clearml, [509], 500), (Swanlab, [507], 408)],
)
def test_each_service_has_its_own_rules_of_what_to_retry(kind, retried, refused, tmp_path):
    with kind() as service:
        pause = {"Retry-After-Custom" if kind is Comet else "Retry-After": "1"}
        faults, times = iter([*retried, (429, pause)]), []

        def fault(request):
            if service.carries_scalars(request):
                times.append(time.monotonic())
                return next(faults, None)

        service.fault = fault
        journal = Journal(tmp_path / "retried").add("scalars", 1, values={"a": 1.0})
        journal.add("finish", 1, status="interrupted")
        assert "will be tried again" in send(service, journal).stderr
        assert only_run(service).scalars == {"a": [(1, 1.0)]}
        assert times[len(retried) + 1] - times[len(retried)] >= 1

        faults = itertools.repeat(refused)
        journal = Journal(tmp_path / "refused", "1" * 32).add("scalars", 1, values={"a": 1.0})
        journal.add("finish", 1, status="failed")
        printed = send(service, journal, status=1).stderr
        assert f"answered {refused}" in printed and "disabled" in printed


@pytest.mark.parametrize(
    ("kind", "most", "items"),
    [
        (Comet, 1000, lambda request: request.json["values"]),
        (Swanlab, 10_000, lambda request: request.json["metrics"]),
        (Clearml, 10_000, lines_of),
    ],
)
def test_a_request_stays_within_its_services_limit(kind, most, items, tmp_path):
    journal = Journal(tmp_path)
    for step in (1, 2, 3, 4):
        journal.add("scalars", step, values={f"m/{index}": step for index in range(3500)})
    with kind() as service:
        send(service, journal.add("finish", 4, status="finished"))
        assert max(len(items(r)) for r in service.requests if service.carries_scalars(r)) == most
        assert all(len(request.json["series"]) <= 3000 for request in service.sent_to("/series"))
        assert only_run(service).scalars == scalars_of(journal.records)


def test_wandb_splits_a_long_history_by_size(tmp_path):
    journal = Journal(tmp_path)
    for step in range(1, 13):
        journal.add("text", step, name="long", text='"' * 300_000)
    with Wandb() as service:
        send(service, journal.add("finish", 12, status="finished"))
        assert [step for _, step, _ in only_run(service).texts] == list(range(1, 13))
        assert max(len(request.body) for request in service.requests) < 10 << 20


def test_an_older_swanlab_project_gets_columns_and_an_old_session_is_renewed(tmp_path):
    with Swanlab() as service:
        service.project_version, expired = None, iter([401])
        service.fault = lambda r: next(expired, None) if service.carries_scalars(r) else None
        journal = short_run(tmp_path)
        send(service, journal)
        assert only_run(service).scalars == scalars_of(journal.records)
        assert len(service.sent_to("/columns")) > 0 and len(service.sent_to("/api_key")) == 2


def test_wandb_goes_on_after_the_history_of_a_run_that_it_is_given(tmp_path):
    with Wandb() as service:
        send(service, short_run(tmp_path / "first"))
        second = Journal(tmp_path / "second", "2" * 32).add("config", 0, values={"added": 1})
        second.add("scalars", 1, values={"test/loss": 0.5}).add("finish", 1, status="finished")
        send(service, second, "--config", f'run_id="{RUN_ID}"')
        run = only_run(service)
    assert (len(run.scalars["train/loss"]), run.scalars["test/loss"]) == (3, [(1, 0.5)])
    assert run.config == {"seed": 3, "added": 1}


def test_a_run_that_was_offline_goes_online_whole(tmp_path):
    journal = short_run(tmp_path)
    journal.replay("wandb")
    journal.rewind(journal.seq - 1).add("scalars", 4, values={"train/loss": 0.25})
    with Wandb() as service:
        send(service, journal.add("finish", 4, status="finished"))
        assert only_run(service).scalars == scalars_of(journal.records)


def test_a_live_run_shows_as_it_goes_and_is_kept_alive_while_nothing_is_logged(tmp_path):
    with Wandb() as wandb, Comet() as comet, Clearml() as clearml, Swanlab() as swanlab:
        services = [wandb, comet, clearml, swanlab]
        trackers = [service.entry() for service in services]
        run = Run(tmp_path, tracker=trackers, hook=scribe(wait_after=[3]))
        env = {name: value for own in services for name, value in own.variables().items()}
        with run.start(env=env) as process:
            wait_until_held(run, 3)
            for service in services:
                wait_for(lambda own=service: any(map(own.is_heartbeat, own.requests)))
                wait_for(lambda own=service: len(only_run(own).scalars.get("train/loss", [])) >= 2)
                assert only_run(service).status == "running"
            # Comet's recorder asks for one every second.
            wait_for(lambda: sum(map(comet.is_heartbeat, comet.requests)) >= 3)
            release(run, 3)
            assert "warn" not in finish(process).stderr.lower()
        for service in services:
            remote = only_run(service)
            assert (remote.scalars, remote.status) == (scalars_of(run.journal()), "finished")


def test_a_missing_key_or_grant_is_found_before_the_run(service, tmp_path):
    run = Run(tmp_path, tracker=service.entry())
    keys = {name: "" for name in service.variables() if name.endswith("_KEY")}
    assert min(keys) in run.train(env=service.variables() | keys, status=2).stderr
    run.change(tracker={"grant": {"env": list(service.variables())}})
    assert f'http = ["{service.url}"]' in run.train(env=service.variables(), status=2).stderr
    assert not run.out.exists() and service.requests == []


def test_wandb_passes_the_check_online():
    online = '{ mode = "online", url = "https://example.org", api_key = "example" }'
    # The mock is an account that cannot rewind.
    roundpen("plugin", "check", "wandb", "--config", online, "--service", "rewind=false")

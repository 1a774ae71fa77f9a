"""Each live tracker and its vendor's own client send the same run to one recorder on loopback."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from journals import ARTIFACT, MARKUP, RUN_ID, Journal, picture, resumed_run, scalars_of
from PIL import Image
from services import isolated
from services.clearml_service import Clearml
from services.comet_service import Comet
from services.swanlab_service import Swanlab
from services.wandb_service import Wandb

CLIENTS = Path(isolated.__file__).with_name("clients.py")
THEIR_ID = "f" * 32
QUIET = {
    "WANDB_ERROR_REPORTING": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_INTERNAL_SENTRY_DSN": "",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "CLEARML_API_DEFAULT_REQ_METHOD": "post",
    "CLEARML_SUPPRESS_UPDATE_MESSAGE": "1",
}
# What the tracker calls and the client, in so short a run, does not.
OURS_ALONE = {
    Wandb: set(),
    Comet: set(),
    # The client sends its parameters with tasks.edit, and does not search for its task.
    Clearml: {"tasks.edit_hyper_params", "tasks.get_all", "tasks.ping"},
    Swanlab: set(),
}


def fail_once(service):
    """Makes the next request that carries scalars meet an outage."""
    statuses = iter([503])
    service.fault = lambda request: (
        service.carries_scalars(request) and next(statuses, None) or None
    )


def vendor_python(service, folder, *args):
    env = service.variables() | QUIET | {"CLEARML_WEB_HOST": service.url}
    return isolated.python(*args, recorders=[service, service.store], cwd=folder, env=env)


def attempts(out, service):
    """A run that fails at step 3 and resumes there; yields the journal and each attempt's records."""
    config = {"seed": 3, "on": True, "opt": {"lr": 0.01}}
    journal = Journal(out).add("config", 0, values=config)
    for step in (1, 2, 3):
        journal.add("scalars", step, values={"train/loss": 1 / step, "lr": 1e-7 * step})
    # ClearML's client sends 0 for a value that is not finite, which the tracker does not copy.
    if service.tracker != "clearml":
        journal.add("scalars", 3, values={"nan": "NaN", "infinite": "-Infinity"})
    journal.add("text", 3, name="notes", text=MARKUP).add_image(3)
    if service.tracker in ("comet", "clearml"):
        journal.add_file("artifact", 3, ARTIFACT, name="plots/all.bin", size=len(ARTIFACT))
    yield journal.add("finish", 3, status="failed"), journal.records
    kept = len(journal.rewind(journal.seq - 1).records)
    journal.add("config", 3, values=config | {"added": 1})
    for step in (4, 5):
        journal.add("scalars", step, values={"train/loss": 1 / step})
    yield journal.add("finish", 5, status="finished"), journal.records[kept:]


def with_pixels(run):
    """Clients encode a picture anew."""
    images = [(*own, Image.open(io.BytesIO(png)).tobytes()) for *own, png in run.images]
    return replace(run, images=images)


@pytest.mark.parametrize("kind", OURS_ALONE)
def test_the_tracker_sends_what_the_vendors_client_sends(kind, tmp_path):
    (tmp_path / "picture.png").write_bytes(picture())
    (tmp_path / "all.bin").write_bytes(ARTIFACT)
    files = {"image": "picture.png", "artifact": "all.bin"}
    ours, theirs = [], []
    with kind() as service:

        def collect(requests):
            assert len(service.refused) == 1
            requests += service.requests + service.store.requests
            service.requests, service.store.requests, service.refused = [], [], []

        for resume, (journal, records) in enumerate(attempts(tmp_path / "out", service)):
            records = [record | {"file": files.get(record["kind"])} for record in records]
            attempt = {"id": THEIR_ID, "resume": resume, "records": records}
            attempt["remote_id"] = next(iter(service.run_ids()), None)
            (tmp_path / "attempt.json").write_text(json.dumps(attempt))
            fail_once(service)
            vendor_python(service, tmp_path, CLIENTS, service.tracker, "attempt.json")
            collect(theirs)

            fail_once(service)
            tags = ["--config", 'tags=["a", "b"]'] * (kind is Clearml)
            journal.replay(service.tracker, *service.flags(), *tags, env=service.variables())
            collect(ours)

            their_run, our_run = (with_pixels(service.run(own)) for own in service.run_ids())
            assert our_run == their_run
            assert our_run.status == ["failed", "finished"][resume]

    assert our_run.scalars["train/loss"] == scalars_of(journal.records)["train/loss"]
    assert (our_run.project, our_run.name, our_run.tags) == ("trials", "sample", {"a", "b"})
    assert (our_run.texts, len(our_run.images)) == ([("notes", 3, MARKUP)], 1)

    def calls(requests):
        routes = (
            ("PUT", "a file") if r.query.get("signature") else service.route(r) for r in requests
        )
        return {
            (*route, *service.credentials(r)) for route, r in zip(routes, requests, strict=True)
        }

    extra = calls(ours) - calls(theirs)
    assert {path.rpartition("/")[2] for _, path, *_ in extra} <= OURS_ALONE[kind], extra
    assert {call[2:] for call in extra} <= {call[2:] for call in calls(theirs)}


def test_wandb_sync_uploads_what_the_online_mode_sends_and_the_rest_after_a_resume(tmp_path):
    with Wandb() as service:
        offline = ["--config", "project=trials", "--config", 'tags=["a", "b"]']
        for journal, _ in attempts(tmp_path / "out", service):
            journal.replay("wandb", *offline)
            [folder] = journal.folder("wandb").glob("wandb/offline-run-*")
            fail_once(service)
            vendor_python(service, tmp_path, "-m", "wandb", "sync", folder)
            assert list(folder.glob("*.wandb.synced"))

            online = ["--name", "online", "--config", f"run_id={THEIR_ID}", *service.flags()]
            journal.replay("wandb", *online, env=service.variables())
            assert service.run(RUN_ID) == service.run(THEIR_ID)
        assert service.run(RUN_ID).scalars == scalars_of(journal.records)
        assert (service.run(RUN_ID).status, len(service.refused)) == ("finished", 2)


@pytest.mark.slow
def test_wandbs_client_resumes_a_run_that_the_tracker_began(tmp_path):
    with Wandb() as service:
        resumed_run(tmp_path / "out", "wandb", *service.flags(), env=service.variables())
        records = [{"kind": "scalars", "step": 7, "values": {"train/loss": 0.1}}]
        attempt = {"id": RUN_ID, "resume": True, "records": records}
        (tmp_path / "attempt.json").write_text(json.dumps(attempt))
        vendor_python(service, tmp_path, CLIENTS, "wandb", "attempt.json")
        assert [step for step, _ in service.run(RUN_ID).scalars["train/loss"]] == [*range(1, 8)]

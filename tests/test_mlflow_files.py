"""The mlflow tracker's files, against a recorder that fails as a real server cannot on cue."""

import threading
import time
from email.utils import formatdate

import pytest
from harness import finish, started, wait_for
from journals import Journal, scalars_of, series
from services.recorder import Recorder

ROOT = "/api/2.0/mlflow-artifacts/artifacts/1/r"


class Mlflow(Recorder):
    artifact_uri = "mlflow-artifacts:/1/r"

    def __init__(self):
        super().__init__(self.respond)
        self.flags = ["--config", f"url={self.url}", "--grant", f"http={self.url}"]

    def respond(self, _):
        run = {"run_id": "r", "experiment_id": "1", "artifact_uri": self.artifact_uri}
        return {"experiment": {"experiment_id": "1"}, "run": {"info": run}}

    def logged(self, field):
        return [item for r in self.sent_to("log-batch") for item in r.json.get(field, [])]

    def scalars(self):
        return series((own["key"], own["step"], own["value"]) for own in self.logged("metrics"))

    def statuses(self):
        return [request.json["status"] for request in self.sent_to("runs/update")]


@pytest.fixture
def server():
    with Mlflow() as server:
        yield server


def run_with_file(out, size):
    journal = Journal(out).add("scalars", 1, values={"loss": 1.0})
    journal.add_file("artifact", 1, bytes(size), name="model.bin", size=size)
    journal.add("scalars", 2, values={"loss": 0.5}).add("text", 2, name="later", text="arrives")
    return journal.add("finish", 2, status="finished")


def assert_the_rest_arrived(server, journal):
    assert (server.scalars(), server.statuses()[-1]) == (scalars_of(journal.records), "FINISHED")
    assert [request.body for request in server.sent_to("step-00000002.txt")] == [b"arrives"]


@pytest.mark.parametrize(("status", "size"), [(500, 10), (413, 32 << 20)])
def test_a_file_that_is_refused_for_good_is_left_out_alone(server, tmp_path, status, size):
    server.fault = lambda request: status if request.path.endswith("model.bin") else None
    journal = run_with_file(tmp_path, size)
    printed = journal.replay("mlflow", *server.flags).stderr
    assert_the_rest_arrived(server, journal)
    [warning] = [line for line in printed.splitlines() if "left out" in line]
    assert "model.bin" in warning and f"answered {status}" in warning


def test_a_slow_upload_outlasts_the_call_limit_while_the_rest_goes_ahead(server, tmp_path):
    size = 6 << 20
    server.pace = lambda request: request.path.endswith("model.bin") and time.sleep(0.05)
    journal = run_with_file(tmp_path, size)
    journal.replay("mlflow", *server.flags, "--limit", "call=2s")
    assert_the_rest_arrived(server, journal)
    [upload] = server.sent_to("model.bin")
    assert upload.body == bytes(size)
    assert server.requests.index(server.sent_to("runs/update")[0]) < server.requests.index(upload)


def test_a_stalled_upload_holds_nothing_back_and_is_sent_again(server, tmp_path):
    gate = threading.Event()
    server.pace = lambda request: request.path.endswith("model.bin") and gate.wait(60)
    journal = run_with_file(tmp_path, 32 << 20).save()
    flags = [*server.flags, "--limit", "call=2s", "--wait", "60s", "--log-level", "debug"]
    with started("replay", tmp_path, "--tracker", "mlflow", *flags) as process:
        wait_for(server.statuses)
        assert_the_rest_arrived(server, journal)
        next(line for line in process.stderr if "no answer in time" in line)
        gate.set()
        finish(process)
    assert [len(request.body) for request in server.sent_to("model.bin")] == [32 << 20]


@pytest.mark.parametrize("form", ["{url}" + ROOT, "mlflow-artifacts://{host}/1/r"])
def test_files_go_to_the_host_that_the_artifact_root_names(server, tmp_path, form):
    with Recorder() as store:
        server.artifact_uri = form.format(url=store.url, host=f"127.0.0.1:{store.port}")
        printed = run_with_file(tmp_path / "denied", 5).replay("mlflow", *server.flags).stderr
        assert f'http = ["{store.url}"]' in printed and store.requests == []

        grants = [f"--grant=http={store.url}", "--grant=env=MLFLOW_TRACKING_TOKEN"]
        env = {"MLFLOW_TRACKING_TOKEN": "secret"}
        run_with_file(tmp_path / "granted", 5).replay("mlflow", *server.flags, *grants, env=env)
        [upload] = store.sent_to("model.bin")
    assert (upload.method, upload.path, upload.body) == ("PUT", f"{ROOT}/model.bin", bytes(5))
    assert upload.headers["authorization"] == "Bearer secret"


def test_a_retry_after_date_is_waited_for(server, tmp_path):
    times = []

    def fault(_):
        times.append(time.time())
        if len(times) == 1:
            return 503, {"Retry-After": formatdate(int(times[0]) + 2, usegmt=True)}

    server.fault = fault
    run_with_file(tmp_path, 5).replay("mlflow", *server.flags)
    assert times[1] >= int(times[0]) + 2


def test_a_resumed_run_that_ends_before_its_void_steps_says_so(server, tmp_path):
    journal = Journal(tmp_path).add("scalars", 1, values={"loss": 1.0})
    checkpoint = journal.seq
    journal.add("scalars", 5, values={"loss": 99.0}).add("finish", 5, status="failed")
    assert "void" not in journal.replay("mlflow", *server.flags).stderr
    journal.rewind(checkpoint).add("scalars", 2, values={"loss": 0.5})
    printed = journal.add("finish", 2, status="stopped").replay("mlflow", *server.flags).stderr
    assert "ended at step 2, but the service has values up to step 5" in printed
    assert {tag["key"]: tag["value"] for tag in server.logged("tags")}["roundpen.last_step"] == "2"

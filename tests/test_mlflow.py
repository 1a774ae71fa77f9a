"""The mlflow tracker against a real `mlflow server`, on SQLite and loopback."""

import os
import signal
import socket
import subprocess
import sys
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from harness import Run, assert_same_weights, finish, roundpen, wait_for
from journals import (
    ARTIFACT,
    FLAT_CONFIG,
    MARKUP,
    TABLE,
    Journal,
    picture,
    release,
    resumed_run,
    scalars_of,
    scribe,
    series,
    wait_until_held,
)

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "no_proxy": "127.0.0.1",
}

pytestmark = pytest.mark.xdist_group("mlflow")


class Server:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        # Bound and never listening: the port stays ours, and refuses while the server is down.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.entry = {"use": "mlflow", "config": {"url": self.url}, "grant": {"http": [self.url]}}
        self.flags = ["--config", f"url={self.url}", "--grant", f"http={self.url}"]

    def start(self):
        if self.process:
            return
        store = ["--backend-store-uri", "sqlite:///mlflow.db", "--artifacts-destination", "files"]
        address = ["--host", "127.0.0.1", "--port", str(self.port), "--workers", "1"]
        with open(self.folder / "server.log", "a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "mlflow", "server", *store, *address],
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(self.answers, deadline=400)

    def answers(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=60):
            return True

    def stop(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    @property
    def client(self):
        from mlflow.tracking import MlflowClient

        return MlflowClient(self.url)

    def runs(self, run_id):
        experiments = [found.experiment_id for found in self.client.search_experiments()]
        return self.client.search_runs(experiments, f"tags.`roundpen.run_id` = '{run_id}'")

    def scalars(self, run):
        histories = (self.client.get_metric_history(run.info.run_id, k) for k in run.data.metrics)
        points = sorted((m for history in histories for m in history), key=lambda m: m.timestamp)
        return series((m.key, m.step, m.value) for m in points)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        server = Server(tmp_path_factory.mktemp("mlflow"))
        patch.setenv("MLFLOW_TRACKING_URI", server.url)
        try:
            yield server
        finally:
            server.stop()
            server.reservation.close()


@pytest.fixture
def server(shared_server):
    shared_server.start()
    return shared_server


def test_a_resumed_run_is_one_run_with_every_kind_that_mlflow_has(server, tmp_path):
    run_id = uuid.uuid4().hex
    journal, printed = resumed_run(tmp_path / "out", "mlflow", *server.flags, run_id=run_id)
    [run] = server.runs(run_id)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "sample")
    assert run.data.params == {k: str(v) for k, v in FLAT_CONFIG.items()} | {
        "on": "true",
        "added": "1",
    }
    # MLflow takes no point back, and stores infinity as the largest number.
    found = server.scalars(run)
    void = {name: [step for step, value in found[name] if value == 99] for name in found}
    assert {name: steps for name, steps in void.items() if steps} == {
        "train/loss": [4, 5],
        "test/loss": [3],
    }
    expected = {**scalars_of(journal.records), "odd": [(3, "NaN"), (6, -sys.float_info.max)]}
    assert {name: [p for p in found[name] if p[1] != 99] for name in found} == expected

    files = Path(server.client.download_artifacts(run.info.run_id, "", str(tmp_path)))
    assert (files / "plots/all.bin").read_bytes() == ARTIFACT
    assert (files / "text/notes/step-00000003.txt").read_text() == MARKUP
    assert [path.read_bytes() for path in files.glob("images/val~picture+step+3+*.png")] == [
        picture()
    ]
    table_path = "tables/counts/step-00000003.json"
    table = server.client.load_table(run.info.experiment_id, table_path, [run.info.run_id])
    assert table.values.tolist() == TABLE["rows"]
    assert printed.count("has no place for") == printed.count("has no place for histogram") == 1

    # Without its saved state the tracker finds its run again, and no point is there twice.
    journal.replay("mlflow", *server.flags, "--fresh")
    [again] = server.runs(run_id)
    assert server.scalars(again) == found


def test_requests_are_split_values_truncated_and_keys_kept_apart(server, tmp_path):
    run_id = uuid.uuid4().hex
    params = {f"p{i}": i for i in range(100)} | {"long": "é" * 7000}
    many = {f"m{i}": i for i in range(1001)}
    odd = ["acc@1", "acc1", "acc_1", "acc#1", "../up", "a//b/", "नाम", "損失", "x" * 300, "x" * 301]
    journal = Journal(tmp_path, run_id).add("config", 0, values=params)
    journal.add("scalars", 1, values=many).add("config", 1, values={"p0": "changed"})
    journal.add("scalars", 2, values={name: 2000 + i for i, name in enumerate(odd)})
    journal.add("finish", 2, status="interrupted")
    variables = {"MLFLOW_TRACKING_URI": server.url, "MLFLOW_EXPERIMENT_NAME": "from a variable"}
    grants = [f"--grant=env={name}" for name in variables]
    printed = journal.replay("mlflow", *grants, f"--grant=http={server.url}", env=variables).stderr

    [run] = server.runs(run_id)
    assert server.client.get_experiment(run.info.experiment_id).name == "from a variable"
    assert run.data.params == {key: str(value)[:6000] for key, value in params.items()}
    assert '"long" is truncated from 7000 to 6000 characters' in printed
    assert (run.data.tags["p0"], run.info.status) == ("changed", "KILLED")
    metrics = run.data.metrics
    assert {name: metrics.pop(name) for name in many} == many
    assert sorted(metrics.values()) == [2000 + i for i in range(len(odd))]
    assert (metrics["acc1"], metrics["acc_1"], metrics["損失"]) == (2001, 2002, 2007)


def test_a_server_that_is_down_costs_one_warning_and_no_record(server, tmp_path):
    plain = Run(tmp_path / "plain")
    plain.train()
    run = Run(tmp_path / "run", tracker=server.entry, hook=scribe(wait_after=[2, 5]))
    with run.start() as process:
        wait_until_held(run, 2)
        run_id = run.journal()[0]["run_id"]

        def steps_on_server():
            found = [server.scalars(own).get("train/loss", []) for own in server.runs(run_id)]
            return [step for points in found for step, _ in points]

        wait_for(lambda: steps_on_server() == [1, 2])
        server.stop()
        release(run, 2)
        wait_until_held(run, 5)
        wait_for(lambda: "tried again" in (run.out / "logs/rank-0.log").read_text())

        # Meanwhile, a whole run ends without the server, as on a cluster without a network.
        offline = Run(tmp_path / "offline", tracker=server.entry, trainer={"tracker_wait": 0.5})
        assert "roundpen replay" in offline.train().stderr
        assert "not:" in roundpen("replay", offline.out, "--wait", "0.5", status=1).stdout

        server.start()
        release(run, 5)
        printed = finish(process).stderr
    assert printed.lower().count("warn") == 1, printed
    assert_same_weights(run.weights(), plain.weights())

    assert "records delivered" in roundpen("replay", offline.out).stdout
    assert "up to date" in roundpen("replay", offline.out).stdout
    for own in (run, offline):
        [found] = server.runs(own.journal()[0]["run_id"])
        assert (found.info.status, server.scalars(found)) == ("FINISHED", scalars_of(own.journal()))


def test_a_missing_url_or_grant_is_found_before_the_run(tmp_path):
    run = Run(tmp_path, tracker={"use": "mlflow"})
    assert "MLFLOW_TRACKING_URI" in run.train(status=2).stderr
    run.change(tracker={"config": {"url": "sqlite:///mlflow.db"}})
    assert "mlflow server" in run.train(status=2).stderr
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        run.change(tracker={"config": {"url": f"http://127.0.0.1:{ours.getsockname()[1]}"}})
        assert "grant" in run.train(status=2).stderr
    assert not run.out.exists()

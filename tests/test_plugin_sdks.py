"""The whole of the Python and JavaScript SDKs: each language's hook logs to both trackers."""

import json

import pytest
from harness import Run
from scaffolds import build, check, scaffold
from test_sandbox_http import DIRECT, serve  # noqa: F401

HOOKS = {
    "python": """
from roundpen_sdk import Histogram, Hook, Table, export, files, log, system, trackers

@export
class Everything(Hook):
    needs = {"tensors": True}

    def subscriptions(self):
        return {"before-update": []}

    def on_event(self, event):
        if event.step != 1:
            return
        system.require_tensors()
        log.warning("python says this once", once=True)
        log.warning("python says this once", once=True)
        x = event.tensor("input", "x", 0, 2)
        facts = [event.shapes("input")["x"], len(x.values), event.number("batch"),
                 event.progress("step"), list(event.rates().values()), event.gradient_norm() > 0,
                 system.env_if_granted("HOME"), 0 <= system.random() < 1]
        handle = trackers()
        handle.log_config({"python": facts})
        handle.log_scalars({"python": float("inf")})
        handle.log_text("python", "naïve")
        handle.log_image("python", 2, 1, 1, bytes([0, 255]))
        handle.log_histogram(Histogram("python", [0, 1, 2], [3, 4], 5, 6))
        handle.log_table(Table("python", ["a"], [[1], [None]]))
        files.replace("a/b.txt", "kept, cut")
        files.truncate("a/b.txt", 4)
        assert files.listdir() == ["a/"] and files.read_text("a/b.txt") == "kept"
        handle.log_artifact_file("python", "a/b.txt")
""",
    "js": """
import { Hook, files, log, system, trackers } from "./roundpen-sdk/hook.js";

export default class extends Hook {
  static needs = { tensors: true };

  subscriptions() {
    return { "before-update": [] };
  }

  onEvent(event) {
    if (event.step !== 1) return;
    system.requireTensors();
    log.warn("js says this once", { once: true });
    log.warn("js says this once", { once: true });
    const x = event.tensor("input", "x", 0, 2);
    const facts = [event.shapes("input").x, x.values.length, event.number("batch"),
      event.progress("step"), Object.values(event.rates()), event.gradientNorm() > 0,
      system.envIfGranted("HOME"), system.random() < 1];
    const handle = trackers();
    handle.logConfig({ js: facts });
    handle.logScalars({ js: Infinity });
    handle.logText("js", "naïve");
    handle.logImage("js", 2, 1, 1, [0, 255]);
    handle.logHistogram("js", [0, 1, 2], [3, 4], 5, 6);
    handle.logTable("js", ["a"], [[1], [null]]);
    files.replace("a/b.txt", "kept, cut");
    files.truncate("a/b.txt", 4);
    if (`${files.list()} ${files.readText("a/b.txt")}` !== "a/ kept") throw new Error("files");
    handle.logArtifactFile("js", "a/b.txt");
  }
}
""",
}

TRACKERS = {
    "python": """
from roundpen_sdk import Tracker, export, http

@export
class Echo(Tracker):
    url: str
    example = {"url": "https://example.org"}

    def post(self, kind, content):
        http.post(f"{self.url}/python/{kind}", json=content).raise_for_status()

    def config(self, at, values):
        self.post("config", values)

    def scalars(self, at, values):
        self.post("scalars", values)

    def text(self, at, name, text):
        self.post("text", {name: text})

    def image(self, at, image):
        image.png.copy_to("last.png")
        self.post("image", {image.name: [image.width, image.png.read()[1:4].decode()]})

    def histogram(self, at, histogram):
        self.post("histogram", {histogram.name: [histogram.counts, histogram.sum_of_squares]})

    def table(self, at, table):
        self.post("table", {table.name: table.rows})

    def artifact(self, at, artifact):
        http.put(f"{self.url}/python/artifact", data=artifact.file).raise_for_status()
""",
    "js": """
import { Tracker, http } from "./roundpen-sdk/tracker.js";

export default class extends Tracker {
  static settings = { url: { type: "string" } };
  static example = { url: "https://example.org" };

  post(kind, json) {
    http.post(`${this.settings.url}/js/${kind}`, { json }).ok();
  }
  config(at, values) {
    this.post("config", values);
  }
  scalars(at, values) {
    this.post("scalars", values);
  }
  text(at, { name, text }) {
    this.post("text", { [name]: text });
  }
  image(at, { name, width, png }) {
    png.copyTo("last.png");
    this.post("image", { [name]: [width, new TextDecoder().decode(png.read(1, 3))] });
  }
  histogram(at, { name, counts, sum_of_squares }) {
    this.post("histogram", { [name]: [counts, sum_of_squares] });
  }
  table(at, { name, rows }) {
    this.post("table", { [name]: rows });
  }
  artifact(at, { file }) {
    http.put(`${this.settings.url}/js/artifact`, { body: file }).ok();
  }
}
""",
}

EXPECTED = {
    "config": [[12, 8], 2, 1, 1, [0.01], True, None, True],
    "scalars": "Infinity",
    "text": "naïve",
    "image": [2, "PNG"],
    "histogram": [[3, 4], 6],
    "table": [[1], [None]],
}


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_every_record_kind_passes_between_the_two_languages(tmp_path, serve):  # noqa: F811
    server = serve()
    hooks = [build(scaffold(tmp_path, "hook", *source)) for source in HOOKS.items()]
    trackers = [build(scaffold(tmp_path, "tracker", *source)) for source in TRACKERS.items()]
    for tracker in trackers:
        check(tracker, "--only", "server-down")
    online = {"config": {"url": server.origin}, "grant": {"http": [server.origin]}}
    run = Run(
        tmp_path,
        hook=[{"use": hook, "grant": {"tensors": True}} for hook in hooks],
        tracker=[{"use": tracker, **online} for tracker in trackers],
    )
    log = run.train(env=DIRECT, deadline=600).stderr

    for reader in TRACKERS:
        assert log.count(f"{reader} says this once") == 1
        assert (run.out / f"plugins/{reader}-tracker/last.png").read_bytes()[1:4] == b"PNG"
        got = [(path, body) for _, path, _, body in server.seen if path.startswith(f"/{reader}/")]
        assert [body for path, body in got if path.endswith("artifact")] == [b"kept"] * 2
        for kind, expected in EXPECTED.items():
            bodies = [json.loads(body) for path, body in got if path.endswith(kind)]
            for writer in HOOKS:
                assert [body[writer] for body in bodies if writer in body] == [expected], kind

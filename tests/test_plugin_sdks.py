"""The SDKs have the same names, and the hook of each script language logs to both trackers."""

import json
import re

import pytest
from harness import ROOT, Run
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
        log.warn("python says this once", once=True)
        log.warn("python says this once", once=True)
        x = event.tensor_part("input", "x", 0, 2)
        facts = [event.shapes("input")["x"], len(x.values), event.batch,
                 event.progress("step"), list(event.rates().values()), event.gradient_norm() > 0,
                 system.env_if_granted("HOME"), 0 <= system.random() < 1, event.kind,
                 len(event.tensor("input", "x").values), event.require_metric("train/loss") > 0,
                 float("nan")]
        handle = trackers()
        handle.log_config({"python": facts})
        handle.log_scalars({"python": float("inf")})
        handle.log_text("python", "naïve")
        handle.log_image("python", 2, 1, 1, bytes([0, 255]))
        handle.log_histogram(Histogram("python", [0, 1, 2], [3, 4], 5, 6))
        handle.log_table(Table("python", ["a"], [[1], [None], [float("-inf")]]))
        files.replace("a/b.txt", "kept, cut")
        files.truncate("a/b.txt", 4)
        assert files.list() == ["a/"] and files.read_text("a/b.txt") == "kept"
        assert files.read_at("a/b.txt", 1, 2) == b"ep"
        handle.log_artifact_file("python", "a/b.txt")
""",
    "js": """
import { Hook, files, log, system, trackers } from "./roundpen-sdk/hook.js";

export default class extends Hook {
  static needs = { tensors: true };

  subscriptions() {
    return { "before-update": [] };
  }

  async onEvent(event) {
    if (event.step !== 1) return;
    await new Promise((resolve) => setTimeout(resolve, 1));
    system.requireTensors();
    log.warn("js says this once", { once: true });
    log.warn("js says this once", { once: true });
    const x = event.tensorPart("input", "x", 0, 2);
    const facts = [event.shapes("input").x, x.values.length, event.batch,
      event.progress("step"), Object.values(event.rates()), event.gradientNorm() > 0,
      system.envIfGranted("HOME"), system.random() < 1, event.kind,
      event.tensor("input", "x").values.length, event.requireMetric("train/loss") > 0, NaN];
    const handle = trackers();
    handle.logConfig({ js: facts });
    handle.logScalars({ js: Infinity });
    handle.logText("js", "naïve");
    handle.logImage("js", 2, 1, 1, [0, 255]);
    handle.logHistogram({ name: "js", edges: [0, 1, 2], counts: [3, 4], sum: 5, sumOfSquares: 6 });
    handle.logTable({ name: "js", columns: ["a"], rows: [[1], [null], [-Infinity]] });
    files.replace("a/b.txt", "kept, cut");
    files.truncate("a/b.txt", 4);
    if (`${files.list()} ${files.readText("a/b.txt")}` !== "a/ kept") throw new Error("files");
    if (`${files.readAt("a/b.txt", 1, 2)}` !== "101,112") throw new Error("readAt");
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
        http.post(f"{self.url}/python/{kind}", json=content).require_success()

    def config(self, at, values):
        self.post("config", values)

    def scalars(self, at, values):
        self.post("scalars", values)

    def text(self, at, text):
        self.post("text", {text.name: text.text})

    def image(self, at, image):
        image.png.copy_to("last.png")
        self.post("image", {image.name: [image.width, image.png.read()[1:4].decode()]})

    def histogram(self, at, histogram):
        self.post("histogram", {histogram.name: [histogram.counts, histogram.sum_of_squares]})

    def table(self, at, table):
        self.post("table", {table.name: table.rows})

    def artifact(self, at, artifact):
        http.put(f"{self.url}/python/artifact", body=artifact.file).require_success()
""",
    "js": """
import { Tracker, http } from "./roundpen-sdk/tracker.js";

export default class extends Tracker {
  static settings = { url: { type: "string" } };
  static example = { url: "https://example.org" };

  post(kind, json) {
    http.post(`${this.settings.url}/js/${kind}`, { json }).requireSuccess();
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
    this.post("image", { [name]: [width, new TextDecoder().decode(png.readAt(1, 3))] });
  }
  histogram(at, { name, counts, sumOfSquares }) {
    this.post("histogram", { [name]: [counts, sumOfSquares] });
  }
  table(at, { name, rows }) {
    this.post("table", { [name]: rows });
  }
  artifact(at, { file }) {
    http.put(`${this.settings.url}/js/artifact`, { body: file }).requireSuccess();
  }
}
""",
}

EXPECTED = {
    "config": [[12, 8], 2, 1, 1, [0.01], True, None, True, "before-update", 96, True, "NaN"],
    "scalars": "Infinity",
    "text": "naïve",
    "image": [2, "PNG"],
    "histogram": [[3, 4], 6],
    "table": [[1], [None], ["-Infinity"]],
}


# What is shared, and its files in the Rust, the Python and the JavaScript SDK.
SOURCES = {
    "files": ("files.rs", "files.py", "files.js"),
    "output": ("output.rs", "output.py", "output.js"),
    "system": ("system.rs", "system.py", "system.js"),
    "hook": ("hook.rs event.rs handle.rs", "_hook.py", "hook.js"),
    "tracker": ("tracker.rs record.rs", "_tracker.py _records.py", "tracker.js"),
}
DECLARATIONS = {
    "sdk/src": r"^(?: *pub|   ) fn (\w+)",
    "sdk-python/roundpen_sdk": r"^ *(?:def |self\.(?=\w+: ))([a-z]\w*)",
    "sdk-js": r"^(?:export (?:const|function) |  get |    this\.(?=\w+ =)|  (?=\w+\(.*\{\}?$))(\w+)",
}
# Each language's own way to declare a plugin, make a value or leave out an argument.
IDIOMS = {"describe", "configure", "state", "new", "constructor", "exports_of", "report_weighted"}
# Rust has types for what the others take as strings, and can match on whole records.
IDIOMS |= {"name", "from_name", "from", "may", "write", "record", "json_number"}


@pytest.mark.parametrize("part", SOURCES)
def test_the_three_sdks_offer_the_same_names(part):
    offered = []
    for (folder, pattern), names in zip(DECLARATIONS.items(), SOURCES[part], strict=True):
        texts = [(ROOT / "plugins" / folder / name).read_text() for name in names.split()]
        code = "".join(text.partition("#[cfg(test)]")[0] for text in texts)
        # Functions inside Python's private ones are not offered.
        code = re.sub(r"^def _.*?\n\n\n", "", code, flags=re.MULTILINE | re.DOTALL)
        found = re.findall(pattern, code, flags=re.MULTILINE)
        offered.append({re.sub("(?=[A-Z])", "_", name).lower() for name in found} - IDIOMS)
    rust, python, js = offered
    assert len(rust) >= 7
    assert python == rust
    assert js == rust


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_every_record_kind_passes_between_the_two_languages(tmp_path, serve):  # noqa: F811
    server = serve()
    hooks = [build(scaffold(tmp_path, "hook", *source)) for source in HOOKS.items()]
    trackers = [build(scaffold(tmp_path, "tracker", *source)) for source in TRACKERS.items()]
    for tracker in trackers:
        check(tracker, "--only", "unreachable")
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

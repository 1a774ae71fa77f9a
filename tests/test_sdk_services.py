"""What the host and the SDKs offer to live trackers: heartbeats, forms, uploads and their grant."""

import json
import subprocess
import sys
import time

import pytest
from components import component
from harness import ROOT, finish, started, wait_for
from journals import Journal, picture
from scaffolds import build, scaffold
from services.recorder import Recorder

SOURCES = {
    "python": """
from roundpen_sdk import Retry, Tracker, export, http, set_heartbeat

@export
class Live(Tracker):
    url: str

    def start(self, run):
        self.upload = None
        set_heartbeat(0.1)

    def image(self, at, image):
        file = http.FormFile("a.png", image.png, content_type="image/png")
        http.post(f"{self.url}/form", form={"name": image.name, "file": file}).require_success()
        signed = http.get(f"{self.url}/sign").json()["url"]
        self.upload = http.send_in_background("PUT", signed, body=image.png)
        try:
            http.get(f"{self.url}/busy").require_success(retry=[509])
        except Retry as retry:
            http.post(f"{self.url}/pause", json=retry.after)
        try:
            http.send_in_background("GET", signed).wait()
        except Exception as error:
            http.post(f"{self.url}/denied", body=str(error))

    def heartbeat(self):
        if self.upload and (answer := self.upload.wait(0)):
            self.upload = None
            http.post(f"{self.url}/uploaded", json=answer.status)
""",
    "js": """
import { Tracker, http, setHeartbeat } from "./roundpen-sdk/tracker.js";

export default class extends Tracker {
  static settings = { url: { type: "string" } };

  start() {
    setHeartbeat(0.1);
  }
  image(at, { name, png }) {
    const { url } = this.settings;
    const file = { filename: "a.png", body: png, contentType: "image/png" };
    http.post(`${url}/form`, { form: { name, file } }).requireSuccess();
    const signed = http.get(`${url}/sign`).json().url;
    this.upload = http.sendInBackground("PUT", signed, { body: png });
    try {
      http.get(`${url}/busy`).requireSuccess([509]);
    } catch (retry) {
      http.post(`${url}/pause`, { json: retry.after });
    }
    try {
      http.sendInBackground("GET", signed).wait();
    } catch (error) {
      http.post(`${url}/denied`, { body: error.message });
    }
  }
  heartbeat() {
    const answer = this.upload?.wait(0);
    if (!answer) return;
    this.upload = undefined;
    http.post(`${this.settings.url}/uploaded`, { json: answer.status });
  }
}
""",
}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("language", SOURCES)
def test_script_sdks_offer_heartbeats_forms_and_background_uploads(tmp_path, language):
    tracker = build(scaffold(tmp_path, "tracker", language, SOURCES[language]))
    with Recorder() as store, Recorder(lambda _: {"url": f"{store.url}/file?sig=1"}) as server:
        date = {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}
        server.fault = lambda request: (509, date) if request.path == "/busy" else None
        journal = Journal(tmp_path / "out").add_image(1, "größe").save()
        flags = ["--config", f"url={server.url}", f"--grant=http={server.url}", "--grant=uploads"]
        with started("replay", journal.out, "--tracker", tracker, "--follow", *flags) as process:
            wait_for(lambda: server.sent_to("/uploaded") or process.poll() is not None, 600)
            # Saving the whole journal would empty the file for a moment, under its reader.
            last = journal.add("finish", 1, status="finished").records[-1]
            with open(journal.out / "journal.jsonl", "a") as file:
                file.write(json.dumps(last) + "\n")
            finish(process)
    [form], [upload] = server.sent_to("/form"), store.requests
    assert form.parts == {"name": "größe".encode(), "file": picture()}
    assert (upload.body, server.sent_to("/uploaded")[0].json) == (picture(), 200)
    assert server.sent_to("/pause")[0].json == pytest.approx(4102444800 - time.time(), abs=600)
    assert b"is not granted" in server.sent_to("/denied")[0].body


FAKE_TESTS = {
    "python": """
from plugin import Live
from roundpen_sdk.fake import Answer, FakeHost, FakeTracker, Record

host, url = FakeHost(), "https://a.test"
host.serve(url, lambda sent: Answer(509 if "busy" in sent.url else 200, {"url": f"{url}/file"}))
tracker = FakeTracker(Live, {"url": url}, host)
tracker.write(Record("image", 1, name="a", width=1, height=1, channels=1, file=b"PNG"))
tracker.heartbeat()
print(*(sent.body.decode() for sent in host.sent), host.sent[-1].url)
""",
    "js": """
import Live from "./plugin.js";
import { FakeHost, FakeTracker } from "./roundpen-sdk/fake.js";

const [host, url] = [new FakeHost(), "https://a.test"];
host.serve(url, (sent) => ({ status: /busy/.test(sent.url) ? 509 : 200, body: { url: `${url}/file` } }));
const tracker = await FakeTracker.start(Live, { url }, host);
await tracker.write({ kind: "image", step: 1, name: "a", width: 1, height: 1, channels: 1, file: "PNG" });
await tracker.heartbeat();
console.log(...host.sent.map((sent) => sent.text()), host.sent.at(-1).url);
""",
}


@pytest.mark.parametrize(
    ("language", "program", "ending", "sdk"),
    [
        ("python", sys.executable, "py", "sdk-python/roundpen_sdk"),
        ("js", "node", "js", "sdk-js"),
    ],
)
def test_the_fake_hosts_offer_them_too(tmp_path, language, program, ending, sdk):
    (tmp_path / {"py": "roundpen_sdk", "js": "roundpen-sdk"}[ending]).symlink_to(
        ROOT / "plugins" / sdk
    )
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / f"plugin.{ending}").write_text(SOURCES[language])
    (tmp_path / f"main.{ending}").write_text(FAKE_TESTS[language])
    command = [program, f"main.{ending}"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)
    assert 'filename="a.png"\nContent-Type: image/png\n\nPNG\n--' in printed
    assert printed.endswith(" 200 https://a.test/uploaded\n")


def test_an_upload_that_advances_may_outlast_the_call_limit(tmp_path):
    size = 4 << 20
    journal = Journal(tmp_path).add_file("artifact", 1, bytes(size), name="big", size=size)
    with Recorder() as server:
        server.pace = lambda _: time.sleep(0.06)
        flags = ["--config", f"upload={server.url}", f"--grant=http={server.url}"]
        printed = journal.replay(component("unruly-tracker"), *flags, "--limit=call=2s").stderr
    assert [len(request.body) for request in server.requests] == [size]
    assert "warn" not in printed.lower()


def test_the_uploads_grant_opens_no_address_that_no_server_has_named(tmp_path):
    journal = Journal(tmp_path).add_file("artifact", 1, b"x", name="small", size=1)
    with Recorder() as server, Recorder() as other:
        flags = [component("unruly-tracker"), "--config", f"upload={other.url}", "--grant=uploads"]
        assert "grant.http" in journal.replay(*flags, status=2).stderr
        printed = journal.replay(*flags, f"--grant=http={server.url}", status=1).stderr
    assert f"{other.url} is not granted" in printed and other.requests == []

// A tracker that does ordinary I/O. Its setting `probe` names the function to run at the run's end.

import fs from "node:fs";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Tracker, files, http } from "./roundpen-sdk/tracker.js";

let readOnImport = null;
try {
  void process.env.PROBE_TOKEN;
} catch (error) {
  readOnImport = error.message;
}

function inner() {
  return null.missing; // line: inner
}

async function outer() {
  await null;
  inner(); // line: outer
}

async function send(url) {
  await new Promise((resolve) => setTimeout(resolve, 1));
  http.requireSuccess(await fetch(`${url}/busy`, { method: "POST", body: "batch" }));
}

const PROBES = {
  async files() {
    fs.mkdirSync("a/b", { recursive: true });
    fs.writeFileSync(join("a", "b", "table.csv"), "naïve,1\r\ncut,2\r\n");
    fs.truncateSync("a/b/table.csv", 10);
    fs.appendFileSync("./a/b/table.csv", Buffer.from("end"));
    fs.renameSync("a/b/table.csv", "a/table.csv");
    fs.rmSync("a/b", { recursive: true });
    await writeFile("large", new Uint8Array(200_000));
    const size = (await readFile("large")).length;
    return [fs.readdirSync("a"), fs.readFileSync("a/table.csv", "utf8"), size, fs.existsSync("none")];
  },
  variables: () => [process.env.PROBE_TOKEN, process.env.PROBE_OTHER],
  on_import: () => readOnImport,
  async clock() {
    const began = performance.now();
    await new Promise((resolve) => setTimeout(resolve, 52));
    return [Date.now() / 1000, (performance.now() - began) / 1000];
  },
  printing() {
    console.log("printed", process.env.PROBE_TOKEN);
    console.error("logged");
  },
  async http(url) {
    const [headers, signal] = [{ Authorization: "Bearer t" }, AbortSignal.timeout(30_000)];
    const posted = await fetch(`${url}/post`, { method: "POST", headers, body: '{"a": 1}', signal });
    const put = new Request(`${url}/put`, { method: "PUT", body: new Blob(["in ", "chunks"]) });
    const [, missing] = await Promise.all([fetch(put), fetch(new URL("/get?status=404", url))]);
    return [await posted.text(), missing.status, posted.status, "hello"];
  },
  busy: (url) => send(url),
  busy_unawaited: (url) => void send(url),
  busy_in_callback: (url) => [url].forEach(async (one) => await send(one)),
  busy_in_all: (url) => void Promise.all([send(url)]).then(() => {}),
  async caught(url) {
    const slow = async () => await new Promise((resolve) => setTimeout(resolve, 3_600_000));
    const failed = outer().catch(() => "caught");
    try {
      await Promise.race([outer(), slow()]);
    } catch {
      return failed;
    }
  },
  unreachable: (url) => fetch(url),
  async ungranted(url) {
    await fetch(url); // line: ungranted
  },
  outside() {
    fs.readFileSync("../../run.toml"); // line: outside
  },
  stream() {
    fs.createWriteStream("lines"); // line: stream
  },
  socket() {
    new XMLHttpRequest(); // line: socket
  },
  async traceback() {
    try {
      await outer();
    } catch (cause) {
      throw new RangeError("it went wrong", { cause }); // line: traceback
    }
  },
};

export default class extends Tracker {
  static settings = { probe: { type: "string" }, url: { type: "string", default: "" } };
  static needs = { env: ["PROBE_TOKEN"] };

  configure() {
    if (this.settings.probe === "early") fs.writeFileSync("early.txt", ""); // line: early
  }

  finish() {
    this.isFinished = true;
  }

  // No `async` here: the promise is only returned.
  flush() {
    return this.isFinished && this.probe();
  }

  async probe() {
    const result = await PROBES[this.settings.probe](this.settings.url);
    files.replace("result.json", JSON.stringify(result ?? null));
  }
}

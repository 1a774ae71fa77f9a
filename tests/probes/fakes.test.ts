// The fake host, used as an author would. `tsc` checks this file against the SDK's types.

import assert from "node:assert/strict";
import { appendFileSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { type Answer, FakeHook, FakeHost, FakeScheduler, FakeTracker } from "./roundpen-sdk/fake.js";
import { type Event, Hook, type Subscriptions, trackers } from "./roundpen-sdk/hook.js";
import { type Group, type Plan, Scheduler, system } from "./roundpen-sdk/scheduler.js";
import * as sdk from "./roundpen-sdk/tracker.js";

const ORIGIN = "https://service.test";

class Poster extends sdk.Tracker<{ client: string }> {
  static settings = { client: { type: "string" } };
  pending: unknown[] = [];

  scalars(at: sdk.At, values: Record<string, number>) {
    this.pending.push([at.seq, at.step, values]);
  }

  flush() {
    return this.send(this.pending.splice(0));
  }

  async send(json: unknown[]) {
    const headers = { Authorization: process.env.TOKEN ?? "" };
    if (this.settings.client === "sdk") sdk.http.post(ORIGIN, { json, headers }).requireSuccess();
    else sdk.http.requireSuccess(await fetch(ORIGIN, { method: "POST", headers, body: JSON.stringify(json) }));
    // @ts-expect-error
    void this.settings.missing;
  }
}

for (const client of ["sdk", "fetch"]) {
  test(`${client} reaches the served origin, and retries`, async () => {
    const host = new FakeHost();
    host.grantEnv("TOKEN", "secret");
    const tracker = await FakeTracker.start(Poster, { client }, host);
    await assert.rejects(tracker.scalars(1, { loss: 0.5 }), /not granted/);

    const answers: (Answer | null)[] = [null, { status: 503, headers: { "Retry-After": "7" } }, {}];
    host.serve(ORIGIN, () => answers.shift());
    for (const pause of [undefined, 7]) {
      const isRetry = (error: unknown) => error instanceof sdk.Retry && error.after === pause;
      await assert.rejects(tracker.scalars(1, { loss: 0.5 }), isRetry);
    }
    await tracker.scalars(1, { loss: 0.5 });
    assert.deepEqual(host.sent.map((sent) => sent.json()), Array(3).fill([[2, 1, { loss: 0.5 }]]));
    assert.equal(host.sent[0].headers.authorization, "secret");
    assert.ok(process.env.TOKEN === undefined && process.cwd() !== host.folder);
  });
}

class Rewriter extends sdk.Tracker {
  journalStart() {
    sdk.files.replace("lines", "");
  }
  scalars(at: sdk.At) {
    appendFileSync("lines", `${at.step} `);
  }
  artifact(_: sdk.At, { name, file }: sdk.Artifact) {
    file.copyTo(name);
    sdk.log.warn("an artifact", { once: true });
  }
  rewind() {
    sdk.requestReplay();
  }
}

test("a tracker has files, attachments and replays", async () => {
  const tracker = await FakeTracker.start(Rewriter);
  await tracker.write({ kind: "artifact", step: 0, name: "a/b", file: "content" });
  for (const step of [1, 2, 3]) await tracker.scalars(step, { loss: 1 });
  await tracker.restart();
  await tracker.rewind(2);
  assert.deepEqual([sdk.files.readText("lines"), sdk.files.list()], ["1 2 ", ["a/", "lines"]]);
  assert.equal(readFileSync(`${tracker.host.folder}/a/b`, "utf8"), "content");
  assert.deepEqual(tracker.host.logged, [["warn", "an artifact"]]);
});

class Counter extends Hook {
  state = 0;

  subscriptions(): Subscriptions {
    return { "batch-end": ["report"] };
  }
  async onEvent(event: Event) {
    this.state += event.tensor("input", "x").values.reduce((a, b) => a + b);
    event.report("sum", this.state);
    trackers().logText("note", event.kind);
    if (event.step === 3) event.request("stop");
  }
}

test("a hook keeps its state, and needs its grants and declarations", async () => {
  const hook = await FakeHook.start(Counter);
  const tensors = { input: { x: { shape: [2], values: [1, 2] } } };
  const send = (step: number) => hook.send({ kind: "batch-end", step, tensors });
  assert.deepEqual((await hook.send({ kind: "fit-start" })).requests, []);
  await assert.rejects(send(1), /grantTensors/);
  hook.host.grantTensors();
  await send(1);
  await hook.restart();
  assert.deepEqual((await send(2)).reports, { sum: { value: 6, weight: 1 } });
  assert.deepEqual(hook.host.tracked[1], { kind: "text", step: 2, name: "note", text: "batch-end" });
  await assert.rejects(send(3), /stop is not declared/);
});

class Archivist extends Hook {
  subscriptions(): Subscriptions {
    return { "epoch-end": ["freeze", "sum"] };
  }
  onEvent(event: Event) {
    event.addToSum("seen", event.sum("seen") ?? []);
    event.addToSum("seen", [1, 1]);
    for (const group of event.frozenGroups()) event.unfreeze(group);
    for (const [path, size] of Object.entries(event.checkpointFiles("step-1"))) {
      sdk.files.replace(path, event.readCheckpoint("step-1", path, 1, size));
    }
  }
}

test("a hook sums, freezes and reads checkpoints", async () => {
  const hook = await FakeHook.start(Archivist);
  const saved = { texts: { checkpoint: "step-1" }, checkpointFiles: { a: "abc" } };
  const send = () => hook.send({ kind: "epoch-end", frozen: ["body"], sums: { seen: [1, 2] }, ...saved });
  await assert.rejects(send(), /grantCheckpoints/);
  hook.host.grantCheckpoints();
  const { added, frozen } = await send();
  assert.deepEqual([added, frozen], [{ seen: [2, 3] }, { body: false }]);
  assert.equal(sdk.files.readText("a"), "bc");
});

class Linear extends Scheduler {
  decrement = 0;

  start(plan: Plan, [group]: Group[]) {
    this.decrement = group.lr / (plan.schedulerSteps ?? NaN);
  }
  step(_: number | undefined, [group]: Group[]) {
    group.lr -= this.decrement + system.now();
  }
}

test("a scheduler's rates are checked", async () => {
  const scheduler = await FakeScheduler.start(Linear, {}, { steps: 2 });
  assert.deepEqual([await scheduler.step(), await scheduler.step()], [0.5, 0]);
  await assert.rejects(scheduler.step(), /set lr to -0.5/);
  await assert.rejects((await FakeScheduler.start(Linear, {}, { steps: null })).step(), /NaN/);
  await assert.rejects(FakeScheduler.start(Linear, { evry: 1 }), /unknown key "evry"/);
});

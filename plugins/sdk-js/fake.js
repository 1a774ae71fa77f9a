// Calls each kind of plugin in the order that the real host does, through the same exports.

import { setImmediate as nextTurn } from "node:timers/promises";
import { Event } from "./fake/events.js";
import { FakeHost, useHost } from "./fake/host.js";
import * as hook from "./hook.js";
import { bytesOf, jsonOf } from "./plugin.js";
import { fetch } from "./runtime/fetch.js";
import * as scheduler from "./scheduler.js";
import * as tracker from "./tracker.js";

export { FakeHost };

class Fake {
  constructor(world, Plugin, config = {}, host = new FakeHost()) {
    const known = Object.keys(Plugin.settings ?? {});
    const unknown = Object.keys(config).find((key) => !known.includes(key));
    if (unknown) throw new Error(`unknown key "${unknown}"; the plugin has ${known.join(", ") || "none"}`);
    this.host = host;
    this.inner = { newExports: () => world.exportsOf(Plugin), config: JSON.stringify(config) };
  }

  get plugin() {
    return this.inner.exports.current();
  }

  save() {
    return call(this, ({ lifecycle }) => lifecycle.save());
  }

  async restart() {
    await this.restartFrom(await this.save());
  }
}

/** Makes one call. It throws the plugin's own exception, so that the test shows its stack. */
async function call({ host, inner }, action) {
  const outside = { folder: process.cwd(), env: process.env, fetch: globalThis.fetch };
  useHost(host);
  process.chdir(host.folder);
  [process.env, globalThis.fetch] = [{ ...host.inner.variables }, fetch];
  try {
    return await action(inner.exports);
  } catch (error) {
    throw "payload" in error ? error.cause : error;
  } finally {
    // What the plugin forgot to await still reaches this host.
    await nextTurn();
    process.chdir(outside.folder);
    [process.env, globalThis.fetch] = [outside.env, outside.fetch];
  }
}

/** Makes a new instance, which may then use files and HTTP. */
async function configure(fake) {
  fake.inner.exports = fake.inner.newExports();
  Object.assign(fake.host.inner, { isStarted: false, wantsReplay: false, newestSeq: undefined });
  fake.host.inner.heartbeat = 0;
  await call(fake, ({ lifecycle }) => lifecycle.configure(fake.inner.config));
  fake.host.inner.isStarted = true;
}

async function restore(fake, saved) {
  if (saved) await call(fake, ({ lifecycle }) => lifecycle.restore(saved));
}

export class FakeTracker extends Fake {
  seq = 0;
  #journal = [];
  #savedJournals = new WeakMap();

  static async start(Plugin, config, host) {
    const fake = new FakeTracker(tracker, Plugin, config, host);
    await fake.restartFrom();
    return fake;
  }

  async write(...records) {
    const { id, name } = this.host.run;
    if (this.seq === 0) records.unshift({ kind: "start", step: 0, format: 1, run_id: id, name });
    const batch = records.map((record, index) => ({ ...record, seq: this.seq + index + 1 }));
    await this.#deliver(batch, BigInt(batch.at(-1).seq));
    this.seq += batch.length;
    for (const record of batch) {
      const kept = record.kept_seq ?? record.seq;
      this.#journal = [...this.#journal.filter(({ seq }) => seq <= kept), record];
    }
    await this.#replayIfRequested();
  }

  scalars(step, values) {
    return this.write({ kind: "scalars", step, values });
  }

  rewind(step) {
    const kept = this.#journal.findLast((record) => record.step <= step);
    return this.write({ kind: "rewind", step, kept_seq: kept?.seq ?? 1 });
  }

  async save() {
    const saved = await super.save();
    this.#savedJournals.set(saved, this.#journal);
    return saved;
  }

  async restartFrom(saved) {
    this.#journal = this.#savedJournals.get(saved) ?? this.#journal;
    this.seq = this.#journal.at(-1)?.seq ?? 0;
    await configure(this);
    this.host.inner.newestSeq = BigInt(this.seq);
    await restore(this, saved);
    await call(this, ({ api }) => api.start(this.host.run));
    await this.#replayIfRequested();
  }

  heartbeat() {
    const { inner } = this.host;
    if (!(inner.heartbeat > 0)) throw new Error("the tracker has not called setHeartbeat");
    this.host.clock += inner.heartbeat;
    return this.#deliver([], undefined);
  }

  close() {
    this.host.inner.newestSeq = undefined;
    return call(this, ({ api }) => api.close());
  }

  #deliver(batch, newestSeq) {
    this.host.inner.newestSeq = newestSeq;
    const attachments = (this.host.inner.attachments ??= {});
    const entries = batch.map(({ kind, seq, step, file, ...details }) => {
      const at = { kind, seq: BigInt(seq), step: BigInt(step), epoch: 0n, time: 1.8e9 + seq };
      if (kind === "scalars") return { ...at, scalars: Object.entries(details.values), details: "{}" };
      if (file !== undefined) details.size = (attachments[seq] = bytesOf(file)).length;
      return { ...at, scalars: [], details: jsonOf(details) };
    });
    return call(this, ({ api }) => api.write(entries));
  }

  async #replayIfRequested() {
    const isRequested = this.host.inner.wantsReplay;
    this.host.inner.wantsReplay = false;
    if (isRequested && this.#journal.length) await this.#deliver(this.#journal, undefined);
  }
}

export class FakeHook extends Fake {
  #subscriptions;

  static async start(Plugin, config, host) {
    const fake = new FakeHook(hook, Plugin, config, host);
    await fake.restartFrom();
    return fake;
  }

  async send(event) {
    const wanted = this.#subscriptions.find((subscription) => subscription.event === event.kind);
    const delivered = new Event(event, wanted?.requests);
    this.host.inner.step = event.step;
    if (wanted) await call(this, ({ api }) => api.onEvent(delivered));
    return delivered.outcome;
  }

  async restartFrom(saved) {
    await configure(this);
    this.#subscriptions = await call(this, ({ api }) => api.subscriptions());
    await call(this, ({ api }) => api.start(this.host.run));
    await restore(this, saved);
  }
}

export class FakeScheduler extends Fake {
  groups;
  #firstGroups;
  #steps;

  static async start(Plugin, config, { steps = 100, lr = 1, groups } = {}) {
    const fake = new FakeScheduler(scheduler, Plugin, config);
    fake.host.clock = 0;
    fake.#firstGroups = groups ?? [{ name: "default", lr, momentum: 0.9 }];
    await fake.#start(steps);
    return fake;
  }

  get lr() {
    return this.groups[0].lr;
  }

  async step(metric) {
    await this.#adjust(this.groups, (api, groups) => api.step(metric, groups));
    return this.lr;
  }

  async restart(steps = this.#steps) {
    const [saved, before] = [await this.save(), this.groups];
    await this.#start(steps);
    await restore(this, saved);
    await this.#adjust(before, (api, groups) => api.resume(groups));
  }

  async #start(steps) {
    this.#steps = steps;
    const count = steps === null ? undefined : BigInt(steps);
    const plan = { schedulerSteps: count, updates: count, updatesPerEpoch: count };
    await configure(this);
    await call(this, ({ api }) => api.defaultMonitor());
    await this.#adjust(this.#firstGroups, (api, groups) => api.start(plan, groups));
  }

  async #adjust(groups, action) {
    const given = groups.map(({ name, ...values }) => ({ name, values: Object.entries(values) }));
    const changed = await call(this, ({ api }) => action(api, given));
    for (const [key, value] of changed.flatMap(({ values }) => values)) {
      const isNegativeRate = value < 0 && ["lr", "momentum", "weight_decay"].includes(key);
      if (isNegativeRate || !Number.isFinite(value)) {
        throw new Error(`the scheduler set ${key} to ${value}`);
      }
    }
    this.groups = changed.map(({ name, values }) => ({ name, ...Object.fromEntries(values) }));
  }
}

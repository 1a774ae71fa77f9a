// Documented in hook.d.ts.

import { allTrackers } from "#roundpen/trackers";
import { explain, fatal, lifecycleOf, wrapExport } from "./lifecycle.js";
import { Plugin, Retry, bytesOf, call, jsonOf, numberOf } from "./plugin.js";

export * as files from "./files.js";
export * as http from "./http.js";
export * as log from "./log.js";
export * as output from "./output.js";
export * as system from "./system.js";
export { Retry };

export class Hook extends Plugin {
  subscriptions() {
    return { "batch-end": [] };
  }
  start(run) {}
  onEvent(event) {}
}

class Event {
  #inner;

  constructor(inner) {
    this.#inner = inner;
  }

  get kind() {
    return this.#inner.name();
  }
  get step() {
    return Number(this.#inner.step());
  }
  get epoch() {
    return Number(this.#inner.epoch());
  }
  get batch() {
    return this.number("batch");
  }
  get split() {
    return this.number("split");
  }
  get checkpoint() {
    return this.text("checkpoint");
  }
  get isSanity() {
    return this.number("sanity") === 1;
  }
  progress(counter) {
    return numberOf(this.#inner.progress(counter));
  }
  number(key) {
    return numberOf(this.#inner.number(key));
  }
  text(key) {
    return this.#inner.text(key);
  }
  metric(name) {
    return this.#inner.metric(name);
  }
  requireMetric(name) {
    const value = this.metric(name);
    if (value !== undefined) return value;
    const names = Object.keys(this.metrics()).join(", ") || "none yet";
    throw new Error(`no metric "${name}"; this run has ${names}`);
  }
  metrics() {
    return Object.fromEntries(this.#inner.metrics());
  }
  rates(key = "lr") {
    return Object.fromEntries(this.#inner.rates(key));
  }
  gradientNorm() {
    return call(() => this.#inner.gradientNorm());
  }
  shapes(family) {
    const infos = call(() => this.#inner.tensors(family));
    return Object.fromEntries(infos.map(({ name, shape }) => [name, Array.from(shape, Number)]));
  }
  tensor(family, name) {
    return this.tensorPart(family, name, 0, Number.MAX_SAFE_INTEGER);
  }
  tensorPart(family, name, first, count) {
    const part = call(() => this.#inner.readTensor(family, name, BigInt(first), BigInt(count)));
    return { ...part, shape: Array.from(part.shape, Number) };
  }
  request(name) {
    this.#inner.request(name);
  }
  report(name, value, weight = 1) {
    this.#inner.report(name, value, weight);
  }
  keep(checkpoints) {
    this.#inner.keep(checkpoints);
  }
  freeze(group) {
    this.#inner.setFrozen(group, true);
  }
  unfreeze(group) {
    this.#inner.setFrozen(group, false);
  }
  frozenGroups() {
    return this.#inner.frozenGroups();
  }
  addToSum(name, values) {
    this.#inner.addToSum(name, Float64Array.from(values));
  }
  sum(name) {
    return this.#inner.sum(name);
  }
  checkpointFiles(checkpoint) {
    const files = call(() => this.#inner.checkpointFiles(checkpoint));
    return Object.fromEntries(files.map(([path, size]) => [path, Number(size)]));
  }
  readCheckpoint(checkpoint, file, offset, count) {
    return call(() => this.#inner.readCheckpoint(checkpoint, file, BigInt(offset), BigInt(count)));
  }
}

class Trackers {
  #inner;

  constructor(inner) {
    this.#inner = inner;
    this.names = inner.names();
    this.isActive = inner.isActive();
    this.runId = inner.runId();
    this.runFolder = inner.runFolder();
  }

  named(name) {
    return new Trackers(call(() => this.#inner.named(name)));
  }
  logScalars(values) {
    call(() => this.#inner.logScalars(Object.entries(values)));
  }
  logConfig(values) {
    call(() => this.#inner.logConfig(jsonOf(values)));
  }
  logText(name, text) {
    call(() => this.#inner.logText(name, text));
  }
  logImage(name, width, height, channels, pixels) {
    call(() => this.#inner.logImage(name, width, height, channels, Uint8Array.from(pixels)));
  }
  logHistogram({ name, edges, counts, sum, sumOfSquares }) {
    const lists = [Float64Array.from(edges), BigUint64Array.from(counts, BigInt)];
    call(() => this.#inner.logHistogram(name, ...lists, sum, sumOfSquares));
  }
  logTable({ name, columns, rows }) {
    call(() => this.#inner.logTable(name, columns, jsonOf(rows)));
  }
  logArtifact(name, content) {
    call(() => this.#inner.logArtifact(name, bytesOf(content)));
  }
  logArtifactFile(name, path) {
    call(() => this.#inner.logArtifactFile(name, path));
  }
}

let all;

export const trackers = () => (all ??= new Trackers(call(() => allTrackers())));

/** The component's exports, for the build and the fake host alone. */
export function exportsOf(Exported) {
  const { lifecycle, current } = lifecycleOf(Hook, Exported);
  all = undefined;
  const api = {
    subscriptions: wrapExport(fatal, async () => {
      const wanted = Object.entries(await current().subscriptions());
      return wanted.map(([event, requests]) => ({ event, requests }));
    }),
    start: wrapExport(explain, async (run) => void (await current().start(run))),
    onEvent: wrapExport(explain, async (event) => void (await current().onEvent(new Event(event)))),
  };
  return { lifecycle, api, current };
}

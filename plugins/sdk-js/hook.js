// All that a hook imports.

import { allTrackers } from "#roundpen/trackers";
import { answering, explain, fatal, lifecycleOf } from "./lifecycle.js";
import { Plugin, Retry, bytesOf, call, jsonOf, numberOf } from "./plugin.js";

export * as files from "./files.js";
export * as http from "./http.js";
export * as log from "./log.js";
export * as system from "./system.js";
export { Retry };

/** Watches the loop on every rank, and asks the host for changes. An exception ends the run. */
export class Hook extends Plugin {
  /** Each event that it wants, with the requests that it may make there. */
  subscriptions() {
    return { "batch-end": [] };
  }
  /** Called once on every rank, also on resume, before the state is restored. */
  start(run) {}
  /**
   * Called on every rank, for each subscribed event. Training waits for it.
   * @param {Event} event
   */
  onEvent(event) {}
}

/** One moment in the run. It lasts for one `onEvent`. */
class Event {
  #inner;

  constructor(inner) {
    this.#inner = inner;
  }

  /** Which event this is, such as `batch-end`. */
  get kind() {
    return this.#inner.name();
  }
  /** Updates so far. During `before-update` the coming one is not yet counted. */
  get step() {
    return Number(this.#inner.step());
  }
  /** The current epoch, from 0. */
  get epoch() {
    return Number(this.#inner.epoch());
  }
  /** The batch's number from 0: in its epoch, or in its evaluation set. */
  get batch() {
    return this.number("batch");
  }
  /** The checkpoint saved or loaded. Where `keep` is allowed: the name of this very moment. */
  get checkpoint() {
    return this.text("checkpoint");
  }
  /** Whether this validation is the sanity pass, whose metrics count for nothing. */
  get isSanity() {
    return this.number("sanity") === 1;
  }
  /** A counter, such as `validations` or `batches.epoch.completed`. */
  progress(counter) {
    return numberOf(this.#inner.progress(counter));
  }
  /** A number that only some events have: `batch`, `set`, `optimizer` or `sanity`. */
  number(key) {
    return numberOf(this.#inner.number(key));
  }
  /** A text that only some events have: `checkpoint`, `error`, `set` or `optimizer`. */
  text(key) {
    return this.#inner.text(key);
  }
  /** The latest value of a metric, the same on every rank, or undefined. */
  metric(name) {
    return this.#inner.metric(name);
  }
  /** Like `metric`, but a missing one is an error that lists those there are. */
  requireMetric(name) {
    const value = this.metric(name);
    if (value !== undefined) return value;
    const names = Object.keys(this.metrics()).join(", ") || "none yet";
    throw new Error(`no metric "${name}"; this run has ${names}`);
  }
  /** The latest value of every metric. */
  metrics() {
    return Object.fromEntries(this.#inner.metrics());
  }
  /** One value of the coming update, `lr` or `momentum`, for each parameter group. */
  rates(key = "lr") {
    return Object.fromEntries(this.#inner.rates(key));
  }
  /** The 2-norm of all reduced gradients before clipping, during `before-update` alone. */
  gradientNorm() {
    return call(() => this.#inner.gradientNorm());
  }
  /** The shapes in the family `input`, `output`, `weight` or `gradient`. Needs the tensors grant. */
  shapes(family) {
    const infos = call(() => this.#inner.tensors(family));
    return Object.fromEntries(infos.map(({ name, shape }) => [name, Array.from(shape, Number)]));
  }
  /** A whole tensor as `{ dtype, shape, values }`; read a large one with `tensorPart`. */
  tensor(family, name) {
    return this.tensorPart(family, name, 0, Number.MAX_SAFE_INTEGER);
  }
  /** Up to `count` elements from element `first`; fewer at the tensor's end. */
  tensorPart(family, name, first, count) {
    const part = call(() => this.#inner.readTensor(family, name, BigInt(first), BigInt(count)));
    return { ...part, shape: Array.from(part.shape, Number) };
  }
  /** Asks for `stop`, `save`, `validate`, `end-epoch` or `skip-update`, as declared. */
  request(name) {
    this.#inner.request(name);
  }
  /** Reports a metric, averaged over ranks. The subscription must declare `report`. */
  report(name, value, weight = 1) {
    this.#inner.report(name, value, weight);
  }
  /** Names the checkpoints to spare. The subscription must declare `keep`. */
  keep(checkpoints) {
    this.#inner.keep(checkpoints);
  }
}

/** Logs to trackers. Where none runs, calls check their arguments and do nothing else. */
class Trackers {
  #inner;

  constructor(inner) {
    this.#inner = inner;
    this.names = inner.names();
    this.isActive = inner.isActive();
    this.runId = inner.runId();
    this.runFolder = inner.runFolder();
  }

  /** A handle for one tracker alone. Keep it: each call makes a new one. */
  named(name) {
    return new Trackers(call(() => this.#inner.named(name)));
  }
  /** Logs an object of numbers at the current step. */
  logScalars(values) {
    call(() => this.#inner.logScalars(Object.entries(values)));
  }
  /** Adds to the run's settings. */
  logConfig(values) {
    call(() => this.#inner.logConfig(jsonOf(values)));
  }
  /** Logs a text. */
  logText(name, text) {
    call(() => this.#inner.logText(name, text));
  }
  /** `pixels` has 8-bit values, row by row, with 1, 3 or 4 interleaved channels. */
  logImage(name, width, height, channels, pixels) {
    call(() => this.#inner.logImage(name, width, height, channels, Uint8Array.from(pixels)));
  }
  /** `edges` are finite and rising, and one more than `counts`. */
  logHistogram({ name, edges, counts, sum, sumOfSquares }) {
    const lists = [Float64Array.from(edges), BigUint64Array.from(counts, BigInt)];
    call(() => this.#inner.logHistogram(name, ...lists, sum, sumOfSquares));
  }
  /** A cell is a string, a number, a boolean or null. */
  logTable({ name, columns, rows }) {
    call(() => this.#inner.logTable(name, columns, jsonOf(rows)));
  }
  /** `name` is a relative path, such as `plots/roc.svg`. */
  logArtifact(name, content) {
    call(() => this.#inner.logArtifact(name, bytesOf(content)));
  }
  /** Like `logArtifact`, for a file in the plugin's own folder. */
  logArtifactFile(name, path) {
    call(() => this.#inner.logArtifactFile(name, path));
  }
}

let all;

/** The handle for all of the run's trackers, from `start` on. */
export const trackers = () => (all ??= new Trackers(call(() => allTrackers())));

/** The component's exports, for `roundpen plugin build` alone. */
export function exportsOf(Exported) {
  const { lifecycle, current } = lifecycleOf(Hook, Exported);
  all = undefined;
  const api = {
    subscriptions: answering(fatal, async () => {
      const wanted = Object.entries(await current().subscriptions());
      return wanted.map(([event, requests]) => ({ event, requests }));
    }),
    start: answering(explain, async (run) => void (await current().start(run))),
    onEvent: answering(explain, async (event) => void (await current().onEvent(new Event(event)))),
  };
  return { lifecycle, api, current };
}

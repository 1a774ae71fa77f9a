// All that a hook imports.

import { type Content, type Done, Plugin, type Run } from "./plugin.js";
import type { Histogram, Table } from "./tracker.js";

export * as files from "./files.js";
export * as http from "./http.js";
export * as log from "./log.js";
export * as output from "./output.js";
export { Retry, type Run, type Setting } from "./plugin.js";
export * as system from "./system.js";

export type EventKind =
  | "fit-start"
  | "sanity-start"
  | "sanity-end"
  | "epoch-start"
  | "batch-start"
  | "before-update"
  | "batch-end"
  | "validation-start"
  | "validation-batch"
  | "validation-end"
  | "epoch-end"
  | "test-start"
  | "test-batch"
  | "test-end"
  | "fit-end"
  | "checkpoint-saved"
  | "checkpoint-loaded"
  | "failure";

export type Request = "stop" | "save" | "validate" | "end-epoch" | "skip-update";

/** Each event that a hook wants, with the requests that it may make there. */
export type Subscriptions = { [kind in EventKind]?: (Request | "report" | "keep" | "freeze" | "sum" | (string & {}))[] };

export type Family = "input" | "output" | "weight" | "gradient";

/** Some or all of a tensor's elements in row-major order, with the shape of the whole. */
export interface Tensor {
  dtype: string;
  shape: number[];
  values: Float64Array;
}

/** Watches the loop on every rank, and asks the host for changes. An exception ends the run. */
export class Hook<Settings = Record<string, any>> extends Plugin<Settings> {
  subscriptions(): Subscriptions;
  /** Called once on every rank, also on resume, before the state is restored. */
  start(run: Run): Done;
  /** Called on every rank, for each subscribed event. Training waits for it. */
  onEvent(event: Event): Done;
}

/** One moment in the run. It lasts for one `onEvent`. */
export interface Event {
  readonly kind: EventKind;
  /** Updates so far. During `before-update` the coming one is not yet counted. */
  readonly step: number;
  /** The current epoch, from 0. */
  readonly epoch: number;
  /** The batch's number from 0: in its epoch, or in its evaluation set. */
  readonly batch: number | undefined;
  /** The number from 0 of the batch's part, where batches are split along time. */
  readonly split: number | undefined;
  /**
   * The checkpoint saved or loaded. In an event that allows `keep`, it is the name under which the
   * current weights would be saved.
   */
  readonly checkpoint: string | undefined;
  /** Whether this validation is the sanity pass, whose metrics count for nothing. */
  readonly isSanity: boolean;
  /** A counter, such as `validations` or `batches.epoch.completed`. */
  progress(counter: string): number | undefined;
  /** A number that only some events have: `batch`, `split`, `set`, `optimizer` or `sanity`. */
  number(key: string): number | undefined;
  /** A text that only some events have: `checkpoint`, `error`, `set` or `optimizer`. */
  text(key: string): string | undefined;
  /** The latest value of a metric, the same on every rank. */
  metric(name: string): number | undefined;
  /** Like `metric`, but a missing one is an error that lists those there are. */
  requireMetric(name: string): number;
  /** The latest value of every metric. */
  metrics(): Record<string, number>;
  /** One value of the coming update for each group: `lr`, `momentum` or `weight_decay`. */
  rates(key?: string): Record<string, number>;
  /** The 2-norm of all reduced gradients before clipping, during `before-update` alone. */
  gradientNorm(): number | undefined;
  /** The tensors of one family. Needs `grant = { tensors = true }`. */
  shapes(family: Family): Record<string, number[]>;
  /** A whole tensor; read a large one with `tensorPart`. Needs the same grant. */
  tensor(family: Family, name: string): Tensor;
  /** Up to `count` elements from element `first`; fewer at the tensor's end. */
  tensorPart(family: Family, name: string, first: number, count: number): Tensor;
  /** Asks the host for something that the subscription declared. */
  request(name: Request): void;
  /** Reports a metric, averaged over ranks. The subscription must declare `report`. */
  report(name: string, value: number, weight?: number): void;
  /** Names the checkpoints to protect from deletion. The subscription must declare `keep`. */
  keep(checkpoints: string[]): void;
  /** Freezes a parameter group from the next step on. The subscription must declare `freeze`. */
  freeze(group: string): void;
  /** Lets a frozen group train again. The subscription must declare `freeze`. */
  unfreeze(group: string): void;
  /** The groups that hooks have frozen. */
  frozenGroups(): string[];
  /** Adds `values`, element by element, to the array `name` on this rank. Any event may. */
  addToSum(name: string, values: ArrayLike<number>): void;
  /**
   * What all ranks have added to `name` since the last event that declared `sum`. This event must
   * declare it too.
   */
  sum(name: string): Float64Array | undefined;
  /**
   * The size of each file in a saved checkpoint, by path; empty except on the main rank. Needs
   * `grant = { checkpoints = true }`.
   */
  checkpointFiles(checkpoint: string): Record<string, number>;
  /** Up to `count` bytes of such a file from `offset`; fewer at its end. */
  readCheckpoint(checkpoint: string, file: string, offset: number, count: number): Uint8Array;
}

/** Logs to trackers. Where none runs, calls check their arguments and do nothing else. */
export interface Trackers {
  /** The names of the run's trackers. */
  readonly names: string[];
  /** Whether records go anywhere; where not, costly preparation can be skipped. */
  readonly isActive: boolean;
  readonly runId: string;
  readonly runFolder: string;
  /** A handle for one tracker alone. Keep it: each call makes a new one. */
  named(name: string): Trackers;
  /** Logs numbers at the current step. */
  logScalars(values: Record<string, number>): void;
  /** Adds to the run's settings. */
  logConfig(values: Record<string, unknown>): void;
  logText(name: string, text: string): void;
  /** `pixels` has 8-bit values, row by row, with 1, 3 or 4 interleaved channels. */
  logImage(name: string, width: number, height: number, channels: number, pixels: ArrayLike<number>): void;
  logHistogram(histogram: Histogram): void;
  logTable(table: Table): void;
  /** `name` is a relative path, such as `plots/roc.svg`. */
  logArtifact(name: string, content: Content): void;
  /** Like `logArtifact`, for a file in the plugin's own folder. */
  logArtifactFile(name: string, path: string): void;
}

/** The handle for all of the run's trackers, from `start` on. */
export function trackers(): Trackers;

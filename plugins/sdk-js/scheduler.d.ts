// All that a scheduler imports.

import { type Done, Plugin } from "./plugin.js";

export * as log from "./log.js";
export type { Setting } from "./plugin.js";
export * as system from "./system.js";

/** A parameter group. Extend it with the `[values]` that a scheduler sets. */
export interface Group {
  readonly name: string;
  lr: number;
  /** SGD's, or Adam's first beta. */
  momentum?: number;
  /** The run file's `lr`, in `start`, where another scheduler comes before this one. */
  readonly initial_lr?: number;
  /** With `allValues`. */
  weight_decay?: number;
}

/** How long the run is expected to be; undefined where it has no known end. */
export interface Plan {
  schedulerSteps?: number;
  updates?: number;
  updatesPerEpoch?: number;
}

/**
 * Sets the learning rates of one optimizer, by changing its parameter groups. It has a frozen clock,
 * seeded randomness, no files and no grants. An exception ends the run.
 */
export class Scheduler<Settings = Record<string, any>> extends Plugin<Settings> {
  /** Has the groups show `weight_decay` and the run file's `[values]` too. */
  static allValues: boolean;

  /**
   * The metric to follow where the run file names no `monitor`. With a `val/` metric, the default
   * `interval` is "validation".
   */
  defaultMonitor(): string | undefined;
  /** Called once, also on resume, with the run file's values. Sets those of the first update. */
  start(plan: Plan, groups: Group[]): Done;
  /** Called after the state is restored, with the checkpoint's values. */
  resume(groups: Group[]): Done;
  /** Moves one step, on every rank. `metric` is the monitored value, if there is one. */
  step(metric: number | undefined, groups: Group[]): Done;
}

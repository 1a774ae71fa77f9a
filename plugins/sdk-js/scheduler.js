// All that a scheduler imports.

import { answering, explain, fatal, lifecycleOf } from "./lifecycle.js";
import { Plugin, numberOf } from "./plugin.js";

export * as log from "./log.js";
export * as system from "./system.js";

/**
 * Sets the rates of one optimizer, by changing the groups that it is given. It has a frozen clock,
 * seeded randomness, no files and no grants. An exception ends the run.
 *
 * @typedef {{name: string, lr: number, momentum?: number}} Group
 * @typedef {{schedulerSteps?: number, updates?: number, updatesPerEpoch?: number}} Plan
 */
export class Scheduler extends Plugin {
  /**
   * The metric to follow where the run file names no `monitor`. With a `val/` metric, the default
   * `interval` is "validation".
   */
  defaultMonitor() {}
  /** Called once, also on resume, with the run file's values. Sets those of the first update. */
  start(plan, groups) {}
  /** Called after the state is restored, with the checkpoint's values. */
  resume(groups) {}
  /** Moves one step, on every rank. `metric` is the monitored value, if there is one. */
  step(metric, groups) {}
}

async function changed(given, change) {
  const groups = given.map(({ name, values }) => ({ ...Object.fromEntries(values), name }));
  await change(groups);
  return groups.map(({ name, ...values }) => ({ name, values: Object.entries(values) }));
}

/** The component's exports, for `roundpen plugin build` alone. */
export function exportsOf(Exported) {
  const { lifecycle, current } = lifecycleOf(Scheduler, Exported);
  const api = {
    defaultMonitor: answering(fatal, () => current().defaultMonitor()),
    start: answering(explain, (plan, given) => {
      const counts = Object.entries(plan).map(([key, count]) => [key, numberOf(count)]);
      return changed(given, (groups) => current().start(Object.fromEntries(counts), groups));
    }),
    resume: answering(explain, (given) => changed(given, (groups) => current().resume(groups))),
    step: answering(explain, (metric, given) =>
      changed(given, (groups) => current().step(metric, groups)),
    ),
  };
  return { lifecycle, api, current };
}

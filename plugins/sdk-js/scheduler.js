// Documented in scheduler.d.ts.

import { explain, fatal, lifecycleOf, wrapExport } from "./lifecycle.js";
import { Plugin, numberOf } from "./plugin.js";

export * as log from "./log.js";
export * as system from "./system.js";

export class Scheduler extends Plugin {
  static allValues = false;

  defaultMonitor() {}
  start(plan, groups) {}
  resume(groups) {}
  step(metric, groups) {}
}

async function changed(given, change) {
  const groups = given.map(({ name, values }) => ({ ...Object.fromEntries(values), name }));
  await change(groups);
  return groups.map(({ name, ...values }) => ({ name, values: Object.entries(values) }));
}

/** The component's exports, for the build and the fake host alone. */
export function exportsOf(Exported) {
  const { lifecycle, current } = lifecycleOf(Scheduler, Exported);
  const api = {
    defaultMonitor: wrapExport(fatal, () => current().defaultMonitor()),
    start: wrapExport(explain, (plan, given) => {
      const counts = Object.entries(plan).map(([key, count]) => [key, numberOf(count)]);
      return changed(given, (groups) => current().start(Object.fromEntries(counts), groups));
    }),
    resume: wrapExport(explain, (given) => changed(given, (groups) => current().resume(groups))),
    step: wrapExport(explain, (metric, given) =>
      changed(given, (groups) => current().step(metric, groups)),
    ),
  };
  return { lifecycle, api, current };
}

// The export that all three worlds have, and what their other exports share. This file is the SDK's
// own, and no plugin imports it.

import { reportPanic } from "#roundpen/log";
import { bytesOf } from "./plugin.js";
import { openEnvironment } from "./runtime/environment.js";
import { explain } from "./runtime/explain.js";
import { awaitFloatingPromises } from "./runtime/promises.js";

const TYPE_CHECKS = {
  string: (value) => typeof value === "string",
  integer: Number.isInteger,
  number: (value) => typeof value === "number",
  boolean: (value) => typeof value === "boolean",
  list: Array.isArray,
  table: (value) => value?.constructor === Object,
};

const isRequired = (setting) => !("default" in setting) && !setting.optional;

export { explain };

/**
 * Wraps an export, so that `failure` turns any exception into the WIT's error. The call lasts until
 * the method's promise has settled, and every promise that the plugin forgot to await.
 */
export function wrapExport(failure, method) {
  return async (...given) => {
    try {
      return await awaitFloatingPromises(() => method(...given));
    } catch (cause) {
      throw Object.assign(new Error(), { payload: failure(cause), cause });
    }
  };
}

/** The `failure` for an export that cannot return an error: reports why it is about to trap. */
export const fatal = (error) => reportPanic(explain(error), "");

function withDefaults(settings, config) {
  const entries = Object.entries(settings).map(([key, setting]) => {
    if (!Object.hasOwn(config, key)) {
      if (isRequired(setting)) throw new Error(`the key "${key}" is missing`);
      return [key, setting.default];
    }
    if (TYPE_CHECKS[setting.type]?.(config[key]) === false) {
      throw new Error(`${key} is ${JSON.stringify(config[key])}; its type is ${setting.type}`);
    }
    return [key, config[key]];
  });
  return Object.fromEntries(entries);
}

// JSON has no NaN, no infinity and no negative zero, and would silently empty a Map or a Set.
function stateReplacer(_, value) {
  if (value instanceof Map || value instanceof Set) {
    throw new Error("the state holds a Map or a Set; use an object or an array");
  }
  if (Object.is(value, -0)) return { $number: "-0" };
  return typeof value === "number" && !Number.isFinite(value) ? { $number: `${value}` } : value;
}

const stateReviver = (_, value) =>
  typeof value?.$number === "string" ? Number(value.$number) : value;

/** The export `lifecycle`, and a function that gives the instance which it has configured. */
export function lifecycleOf(Kind, Exported) {
  if (!(Exported?.prototype instanceof Kind)) {
    throw new Error(`the plugin's default export must be a class that extends ${Kind.name}`);
  }
  let plugin;
  const lifecycle = {
    describe: () =>
      JSON.stringify({
        summary: Exported.summary,
        config: Object.entries(Exported.settings).map(([name, setting]) => ({
          ...setting,
          name,
          required: isRequired(setting),
        })),
        grants: Exported.needs,
        all_values: Exported.allValues,
        example: Exported.example,
        example_answer: Exported.exampleAnswer,
        example_routes: Exported.exampleRoutes,
        example_env: Exported.exampleEnv,
        service_traits: Exported.serviceTraits,
      }),
    configure: wrapExport(explain, async (config) => {
      openEnvironment(Exported.needs.env);
      plugin = new Exported();
      plugin.settings = withDefaults(Exported.settings, JSON.parse(config));
      await plugin.configure();
    }),
    save: wrapExport(explain, () => bytesOf(JSON.stringify(plugin.state ?? null, stateReplacer))),
    restore: wrapExport(explain, (saved) => {
      plugin.state = JSON.parse(new TextDecoder().decode(saved), stateReviver) ?? plugin.state;
    }),
  };
  return { lifecycle, current: () => plugin };
}

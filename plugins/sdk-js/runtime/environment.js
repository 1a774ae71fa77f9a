// `process.env`, with the granted variables.

import * as system from "../system.js";
import { framesOf, isPluginSource } from "./explain.js";

/** The variables that the plugin asks for; undefined while it is being built. */
let needed;

/** Called in `configure`, after which variables are read from the host. */
export function openEnvironment(names = []) {
  needed = names;
}

function read(name) {
  if (needed === undefined) {
    const [reader] = framesOf(new Error());
    if (!reader || !isPluginSource(reader)) return undefined;
    throw new Error(
      `${reader.place} reads ${name} on import, which happens once, as the plugin is built; read ` +
        "it in configure or later",
    );
  }
  try {
    // The host warns of a variable that is set and not granted. Libraries try many names.
    return needed.includes(name) ? system.env(name) : system.envIfGranted(name);
  } catch {
    return undefined;
  }
}

export const environment = new Proxy(Object.create(null), {
  get: (set, name) => set[name] ?? (typeof name === "string" ? read(name) : undefined),
  has: (_, name) => environment[name] !== undefined,
  ownKeys: (set) => [...new Set([...Object.keys(set), ...(needed ?? [])])],
  getOwnPropertyDescriptor(_, name) {
    const value = environment[name];
    if (value !== undefined) return { value, writable: true, enumerable: true, configurable: true };
  },
});

// What all three kinds of plugin share. This file is the SDK's own: a plugin imports from
// tracker.js, hook.js or scheduler.js alone.

/**
 * A plugin is the default export of plugin.js. Any exception is an error of that call.
 *
 * @typedef {{type: "string"|"integer"|"number"|"boolean"|"list"|"table", doc?: string, default?: any, optional?: boolean}} Setting
 * @typedef {{id: string, name: string, folder: string, seed: bigint, rank: number, ranks: number, pluginName: string}} Run
 */
export class Plugin {
  /** What it does, in one sentence. */
  static summary = "";
  /**
   * The keys of the run file's `config`. One without a default is required, unless `optional`.
   * @type {Record<string, Setting>}
   */
  static settings = {};
  /** The grants to ask people for: `{ http: ["the origin of url"], env: ["TOKEN"] }`. */
  static needs = {};
  /** A config that works, for `roundpen plugin check`, which stands in for https://example.org. */
  static example = null;
  /** What that mock server answers to every request; by default `{}`. */
  static exampleAnswer = null;
  /** Its routes, for an API of several endpoints: `[{ path: "/runs", answer: { id: "1" } }]`. */
  static exampleRoutes = null;
  /** The values of variables during the check. Credentials get a made-up one without this. */
  static exampleEnv = null;
  /**
   * What a tracker's service does: `{ rewind: false, deduplicate: true, non_finite: false }` tells
   * the check that it cannot take steps back, drops a second copy, and cannot hold NaN.
   */
  static serviceTraits = {};

  /** The config, with its defaults; there from `configure` on. */
  settings = {};
  /** What survives a resume or a restart: anything JSON holds, and NaN and the infinities. */
  state = null;

  /** Checks the settings. Files and HTTP do not work yet. */
  configure() {}
}

/** A tracker's "retry later": the same records come again, after `after` seconds or more. */
export class Retry extends Error {
  constructor(cause, after) {
    super(cause);
    this.after = after;
  }
}

/** Calls the host, whose refusal becomes an error with the host's message. */
export function call(hostCall) {
  try {
    return hostCall();
  } catch (error) {
    throw typeof error.payload === "string" ? new Error(error.payload) : error;
  }
}

/** A string as UTF-8, or the bytes as they are. */
export const bytesOf = (content) =>
  typeof content === "string" ? new TextEncoder().encode(content) : content;

/** How much of a file one call to the host carries. */
export const CHUNK = 2 ** 20;

/** A whole file, in pieces, since one call may carry no more than the `transfer` limit. */
export function readWhole(size, readAt) {
  const whole = new Uint8Array(size);
  // An empty file is read too, so that a missing one is an error.
  for (let offset = 0; offset < Math.max(size, 1); offset += CHUNK) {
    whole.set(readAt(offset, Math.min(CHUNK, size - offset)), offset);
  }
  return whole;
}

const finite = (_, value) =>
  typeof value === "number" && !Number.isFinite(value) ? `${value}` : value;

/** JSON, with the journal's strings for the numbers that are not finite. */
export const jsonOf = (value) => JSON.stringify(value, finite);

/** A 64-bit integer of the host, or its absence, as a number. */
export const numberOf = (value) => (value === undefined ? undefined : Number(value));

// `Plugin` and `Retry` are documented in plugin.d.ts. The rest is for the SDK's own files.

export class Plugin {
  static summary = "";
  static settings = {};
  static needs = {};
  static example = null;
  static exampleAnswer = null;
  static exampleRoutes = null;
  static exampleEnv = null;
  static serviceTraits = {};

  settings = {};
  state = null;

  configure() {}
}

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

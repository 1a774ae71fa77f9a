// What a tracker or a hook sets up beyond globals.js.

import { deadlines, fetch } from "./fetch.js";

globalThis.fetch = fetch;

const { timeout } = AbortSignal;
AbortSignal.timeout = function (milliseconds) {
  const signal = timeout.call(this, milliseconds);
  deadlines.set(signal, Date.now() + milliseconds);
  return signal;
};

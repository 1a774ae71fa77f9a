// Documented in log.d.ts.

import { emit, emitOnChange, emitOnce } from "#roundpen/log";

function at(level) {
  return (message, { ranks = "main", once = false, onChange } = {}) => {
    if (onChange !== undefined) emitOnChange(level, ranks, onChange, String(message));
    else (once ? emitOnce : emit)(level, ranks, String(message));
  };
}

export const error = at("error");
export const warn = at("warn");
export const info = at("info");
export const debug = at("debug");
export const trace = at("trace");

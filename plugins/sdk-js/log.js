// The run's log. What a plugin writes to `console` goes there too.

import { emit, emitOnChange, emitOnce } from "#roundpen/log";

/**
 * `ranks` says whose lines show. With `once` a line is not repeated; with `onChange`, a key, it
 * shows only if it differs from the last one under that key.
 *
 * @returns {(message: any, options?: {ranks?: "main"|"all"|"ordered", once?: boolean, onChange?: string}) => void}
 */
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

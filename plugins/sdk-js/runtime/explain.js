// An exception as the text that the host shows: a summary, advice where there is some, a traceback.

import { Retry } from "../plugin.js";

const ADVICE = [
  [/^(XMLHttpRequest|WebSocket|EventSource) is not/, "send requests with fetch or the SDK's http"],
  [/^(localStorage|indexedDB) is not/, "keep what must last in this.state, or in the SDK's files"],
  [/^Worker is not/, "a plugin has one thread; do the work in the method itself"],
  [/`require` function|^require is not/, "write an import at the top of the file"],
];

let table;

/** The frames of an error outside the SDK, innermost first. Only a component has them. */
export function framesOf(error) {
  table ??= JSON.parse(globalThis.roundpenLines ?? '{"lines": []}');
  const frames = [];
  for (const [, name, line] of `${error?.stack}`.matchAll(/^(?:async\*)?(.*)@.*entry\.js:(\d+):/gm)) {
    const [file, original] = table.lines[line - 1] || [];
    // See build/async-functions.js: the next frame out has the name, and this one the line.
    if (frames.at(-1)?.name === "$async") frames.at(-1).name = name;
    else if (original) frames.push({ name, place: `${table.files[file]}:${original}` });
  }
  return frames;
}

export const isPluginSource = ({ place }) => !place.startsWith("node_modules/");

function traceback(error, seen = []) {
  const lines = framesOf(error).map(({ name, place }) => `\n    at ${name || "<anonymous>"} (${place})`);
  const cause = error?.cause;
  if (cause === undefined || seen.includes(cause)) return lines.join("");
  return `${lines.join("")}\nCaused by: ${cause}${traceback(cause, [...seen, cause])}`;
}

/** The first line has the cause, and the last line of the author's code that it passed. */
export function explain(error) {
  if (error instanceof Retry) return error.message;
  const frames = framesOf(error);
  const own = frames.find(isPluginSource) ?? frames[0];
  const [, advice] = ADVICE.find(([pattern]) => pattern.test(error?.message)) ?? [];
  let summary = error?.name === "Error" ? error.message : String(error);
  if (own) summary += ` (${own.place})`;
  if (advice) summary += `; ${advice}`;
  // A setting that `configure` refuses is the user's mistake, and no bug to look for.
  return frames.length === 1 && own.name === "configure" ? summary : summary + traceback(error);
}

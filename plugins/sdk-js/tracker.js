// Documented in tracker.d.ts.

import * as journal from "#roundpen/journal";
import * as files from "./files.js";
import { explain, lifecycleOf, wrapExport } from "./lifecycle.js";
import { CHUNK, Plugin, Retry, call, numberOf, readWhole } from "./plugin.js";

export * as http from "./http.js";
export * as log from "./log.js";
export * as output from "./output.js";
export * as system from "./system.js";
export { Retry, files };

export const requestReplay = () => numberOf(journal.requestReplay());

export const setHeartbeat = (seconds) => journal.setHeartbeat(seconds);

export class Tracker extends Plugin {
  start(run) {}
  journalStart(at) {}
  config(at, values) {}
  scalars(at, values) {}
  text(at, { name, text }) {}
  image(at, { name, width, height, channels, png }) {}
  histogram(at, { name, edges, counts, sum, sumOfSquares }) {}
  table(at, { name, columns, rows }) {}
  artifact(at, { name, file }) {}
  rewind(at, keptSeq) {}
  finish(at, status) {}
  flush() {}
  heartbeat() {}
  close() {}
}

class Attachment {
  constructor(seq, size) {
    Object.assign(this, { seq, size });
  }

  read() {
    return readWhole(this.size, (...part) => this.readAt(...part));
  }

  readAt(offset, length) {
    return call(() => journal.readAttachment(BigInt(this.seq), BigInt(offset), BigInt(length)));
  }

  copyTo(path) {
    const partial = ".attachment.partial";
    files.replace(partial, "");
    for (let offset = 0; offset < this.size; offset += CHUNK) {
      files.append(partial, this.readAt(offset, CHUNK));
    }
    files.rename(partial, path);
  }
}

function deliver(tracker, { kind, seq, step, epoch, time, scalars, details: json }) {
  const at = { seq: Number(seq), step: Number(step), epoch: Number(epoch), time };
  if (kind === "scalars") return tracker.scalars(at, Object.fromEntries(scalars));
  const details = JSON.parse(json);
  const file = new Attachment(at.seq, details.size);
  switch (kind) {
    case "start":
      return tracker.journalStart(at);
    case "config":
      return tracker.config(at, details.values);
    case "text":
    case "table":
      return tracker[kind](at, details);
    case "histogram": {
      const { sum_of_squares: sumOfSquares, ...rest } = details;
      return tracker.histogram(at, { ...rest, sumOfSquares });
    }
    case "image":
      return tracker.image(at, { ...details, png: file });
    case "artifact":
      return tracker.artifact(at, { ...details, file });
    case "rewind":
      return tracker.rewind(at, details.kept_seq);
    case "finish":
      return tracker.finish(at, details.status);
  }
}

function failure(error) {
  const retry = error instanceof Retry;
  return { message: explain(error), retry, retryAfter: retry ? error.after : undefined };
}

/** The component's exports, for the build and the fake host alone. */
export function exportsOf(Exported) {
  const { lifecycle, current } = lifecycleOf(Tracker, Exported);
  const api = {
    start: wrapExport(failure, async (run) => void (await current().start(run))),
    write: wrapExport(failure, async (entries) => {
      if (entries.length === 0) return void (await current().heartbeat());
      for (const entry of entries) await deliver(current(), entry);
      await current().flush();
    }),
    close: wrapExport(failure, async () => void (await current().close())),
  };
  return { lifecycle, api, current };
}

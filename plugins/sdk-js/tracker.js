// All that a tracker imports.

import * as journal from "#roundpen/journal";
import * as files from "./files.js";
import { answering, explain, lifecycleOf } from "./lifecycle.js";
import { CHUNK, Plugin, Retry, call, numberOf, readWhole } from "./plugin.js";

export * as http from "./http.js";
export * as log from "./log.js";
export * as output from "./output.js";
export * as system from "./system.js";
export { Retry, files };

/**
 * Asks for the journal again, without the records that a rewind made void. The rest of the current
 * batch comes first; the replay then begins with `journalStart`.
 *
 * Gives the `seq` at which the replay will have caught up. During a replay, and in `configure` and
 * `close`, it does nothing and gives `undefined`. So it is safe to call at every `rewind`.
 */
export const requestReplay = () => numberOf(journal.requestReplay());

/**
 * Has `heartbeat` called this often, whether or not records come. It holds for this instance, so
 * `start` is the place for it; 0 ends it.
 */
export const setHeartbeat = (seconds) => journal.setHeartbeat(seconds);

/**
 * Follows a run's journal on a thread of its own. Every method does nothing by default, and any
 * may be async.
 *
 * Each record arrives at least once. After `Retry`, this instance gets the whole batch again. After
 * any other exception, a new instance starts from the last saved `this.state`.
 *
 * @typedef {{seq: number, step: number, epoch: number, time: number}} At
 */
export class Tracker extends Plugin {
  /** Comes after the state is restored: cut files back here to what that state describes. */
  start(run) {}
  /** Takes the first record, which comes again after `requestReplay`: empty the output here. */
  journalStart(at) {}
  /** Takes the run's settings; later ones add to earlier ones. */
  config(at, values) {}
  /** Takes an object of numbers, which may be NaN or infinite. */
  scalars(at, values) {}
  /** Takes a text. */
  text(at, { name, text }) {}
  /** Takes a picture; `png` is an `Attachment`. */
  image(at, { name, width, height, channels, png }) {}
  /** Takes a histogram, with one more edge than counts. */
  histogram(at, { name, edges, counts, sum, sumOfSquares }) {}
  /** Takes a table. */
  table(at, { name, columns, rows }) {}
  /** Takes a file; `file` is an `Attachment`. */
  artifact(at, { name, file }) {}
  /** The run resumed from `at.step`: the records after `keptSeq` are void. */
  rewind(at, keptSeq) {}
  /** This attempt at the run is "finished", "stopped", "interrupted" or "failed". */
  finish(at, status) {}
  /** Ends each batch: write or send here what the other methods have gathered. */
  flush() {}
  /** Comes between batches, as often as `setHeartbeat` asks. `Retry` does not repeat it. */
  heartbeat() {}
  /** No more records will come to this instance. It is not called after a crash. */
  close() {}
}

/** The file of an image or artifact. It can be read for as long as the journal has its record. */
class Attachment {
  constructor(seq, size) {
    Object.assign(this, { seq, size });
  }

  /** The whole file. For an artifact, which may be large, prefer `copyTo`. */
  read() {
    return readWhole(this.size, (...part) => this.readAt(...part));
  }

  /** Up to `length` bytes from `offset`; fewer at the file's end. */
  readAt(offset, length) {
    return call(() => journal.readAttachment(BigInt(this.seq), BigInt(offset), BigInt(length)));
  }

  /** Copies it into the plugin's folder. The copy appears whole or not at all. */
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

/** The component's exports, for `roundpen plugin build` alone. */
export function exportsOf(Exported) {
  const { lifecycle, current } = lifecycleOf(Tracker, Exported);
  const api = {
    start: answering(failure, async (run) => void (await current().start(run))),
    write: answering(failure, async (entries) => {
      if (entries.length === 0) return void (await current().heartbeat());
      for (const entry of entries) await deliver(current(), entry);
      await current().flush();
    }),
    close: answering(failure, async () => void (await current().close())),
  };
  return { lifecycle, api, current };
}

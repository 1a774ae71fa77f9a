// All that a tracker imports.

import { type Done, Plugin, type Run } from "./plugin.js";

export * as files from "./files.js";
export * as http from "./http.js";
export * as log from "./log.js";
export * as output from "./output.js";
export { Retry, type Run, type Setting } from "./plugin.js";
export * as system from "./system.js";

/** Where in the run a record stands. */
export interface At {
  /** Rises with each record, and is never reused. */
  seq: number;
  step: number;
  epoch: number;
  /** Seconds since 1970. */
  time: number;
}

/** The file of an image or artifact. It can be read for as long as the journal has its record. */
export interface Attachment {
  readonly seq: number;
  readonly size: number;
  /** The whole file. For an artifact, which may be large, prefer `copyTo`. */
  read(): Uint8Array;
  /** Up to `length` bytes from `offset`; fewer at the file's end. */
  readAt(offset: number, length: number): Uint8Array;
  /** Copies it into the plugin's folder. The copy appears whole or not at all. */
  copyTo(path: string): void;
}

export interface Text {
  name: string;
  text: string;
}

export interface Image {
  name: string;
  width: number;
  height: number;
  /** 1 for grey, 3 for RGB or 4 for RGBA. */
  channels: number;
  png: Attachment;
}

export interface Histogram {
  name: string;
  /** Finite and rising, and one more than `counts`. */
  edges: number[];
  counts: number[];
  sum: number;
  sumOfSquares: number;
}

export interface Table {
  name: string;
  columns: string[];
  rows: (string | number | boolean | null)[][];
}

export interface Artifact {
  /** A relative path, such as `plots/roc.svg`. */
  name: string;
  file: Attachment;
}

export type Status = "finished" | "stopped" | "interrupted" | "failed";

/**
 * Asks for the journal again, without the records that a rewind made void. The rest of the current
 * batch comes first; the replay then begins with `journalStart`.
 *
 * Returns the `seq` at which the replay will have caught up. During a replay, and in `configure` and
 * `close`, it does nothing and returns `undefined`. So it is safe to call at every `rewind`.
 */
export function requestReplay(): number | undefined;

/**
 * Has `heartbeat` called this often, whether or not records come. It holds for this instance, so
 * `start` is the place for it; 0 ends it.
 */
export function setHeartbeat(seconds: number): void;

/**
 * Follows a run's journal on a thread of its own. Every method does nothing by default, and any
 * may be async.
 *
 * Each record arrives at least once. After `Retry`, this instance gets the whole batch again. After
 * any other exception, a new instance starts from the last saved `this.state`.
 */
export class Tracker<Settings = Record<string, any>> extends Plugin<Settings> {
  /** Comes after the state is restored: cut files back here to what that state describes. */
  start(run: Run): Done;
  /** Takes the first record, which comes again after `requestReplay`: empty the output here. */
  journalStart(at: At): Done;
  /** Takes the run's settings; later ones add to earlier ones. */
  config(at: At, values: Record<string, any>): Done;
  /** Takes numbers, which may be NaN or infinite. */
  scalars(at: At, values: Record<string, number>): Done;
  text(at: At, text: Text): Done;
  image(at: At, image: Image): Done;
  histogram(at: At, histogram: Histogram): Done;
  table(at: At, table: Table): Done;
  artifact(at: At, artifact: Artifact): Done;
  /** The run resumed from `at.step`: the records after `keptSeq` are void. */
  rewind(at: At, keptSeq: number): Done;
  /** This attempt at the run ended. A rewind may follow. */
  finish(at: At, status: Status): Done;
  /** Ends each batch: write or send here what the other methods have gathered. */
  flush(): Done;
  /** Comes between batches, as often as `setHeartbeat` asks. `Retry` does not repeat it. */
  heartbeat(): Done;
  /** No more records will come to this instance. It is not called after a crash. */
  close(): Done;
}

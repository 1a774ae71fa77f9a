// Files and requests that hold each record once, through crashes, retries and resumes. A tracker
// writes files with `append`, and calls `rewind` at a rewind. It sends a `Batch` to an address that
// holds `runKey`. A hook writes lines with `appendAt`.

import type { Content, Run } from "./plugin.js";
import type { At } from "./tracker.js";

/**
 * Adds what one record contributes to a file, in one call for each record and file. If the record
 * comes again, this replaces what it and later records wrote. It needs no saved state.
 */
export function append(path: string, at: At, content: Content): void;
/** Like `append`, for a file that begins with `header`. */
export function appendUnderHeader(path: string, header: Content, at: At, content: Content): void;
/** Takes back what the records after `keptSeq` wrote, in every file that `append` has written. */
export function rewind(keptSeq: number): void;
/**
 * For hooks: cuts a file to `length`, adds `content`, and returns the new length. Keep that in
 * `this.state`, and a resume drops the lines written after its checkpoint.
 */
export function appendAt(path: string, length: number, content: Content): number;
/** What a service should call this run: the same after a resume, and different on each rank. */
export function runKey(run: Run): string;

/** Records on their way to a service. Each carries its `seq`, by which the service can drop a copy. */
export class Batch {
  /**
   * Adds `content` with the record's `seq` and `step`, in one call for each record. If the record
   * comes again, this replaces it and later ones.
   */
  add(at: At, content: object): void;
  /** Empties the batch and returns its records. If sending them fails, they come again. */
  take(): Record<string, unknown>[];
}

// Files and requests that hold each record once, through crashes, retries and resumes. A tracker
// writes files with `append`, and calls `rewind` at a rewind. It sends a `Batch` to an address that
// holds `runKey`. A hook writes lines with `appendAt`.

import * as files from "./files.js";
import { bytesOf } from "./plugin.js";

// Holds an index for each file that `append` has written, under that file's own path.
const INDEXES = ".index";
// An index entry is a record's `seq` and the file's length after it, as little-endian 64-bit numbers.
const ENTRY = 16;

const entry = (seq, length) => new Uint8Array(BigUint64Array.from([seq, length], BigInt).buffer);

/**
 * Adds what one record contributes to a file, in one call for each record and file. If the record
 * comes again, this replaces what it and later records wrote. It needs no saved state.
 */
export const append = (path, at, content) => appendUnderHeader(path, "", at, content);

/** Like `append`, for a file that begins with `header`. */
export function appendUnderHeader(path, header, at, content) {
  const [index, size] = [`${INDEXES}/${path}`, files.size(path) ?? 0];
  // What a file holds before it has an index belongs to no record, and always stays.
  if (size === 0 || files.size(index) === undefined) files.replace(index, entry(0, size));
  let length = cut(path, Math.max(at.seq - 1, 0));
  for (const part of (length === 0 ? [header, content] : [content]).map(bytesOf)) {
    files.append(path, part);
    length += part.length;
  }
  files.append(index, entry(at.seq, length));
}

/** Takes back what the records after `keptSeq` wrote, in every file that `append` has written. */
export function rewind(keptSeq) {
  const folders = [""];
  for (const folder of folders) {
    for (const name of files.list(`${INDEXES}/${folder}`.replace(/\/$/, ""))) {
      if (name.endsWith("/")) folders.push(folder + name);
      else if (cut(folder + name, keptSeq) === 0) files.remove(folder + name);
    }
  }
}

// Cuts a file and its index back to the records up to `seq`, and gives the file's length.
function cut(path, seq) {
  const [index, size] = [`${INDEXES}/${path}`, files.size(path) ?? 0];
  let [kept, end, length] = [0, Math.floor((files.size(index) ?? 0) / ENTRY), 0];
  // A binary search that looks at the last entry first, since mostly all are kept.
  for (let position = end - 1; kept < end; position = Math.floor((kept + end) / 2)) {
    const bytes = Uint8Array.from(files.readAt(index, position * ENTRY, ENTRY));
    const [own, ownLength] = Array.from(new BigUint64Array(bytes.buffer), Number);
    if (own <= seq && ownLength <= size) [kept, length] = [position + 1, ownLength];
    else end = position;
  }
  files.truncate(index, kept * ENTRY);
  files.truncate(path, length);
  return length;
}

/**
 * For hooks: cuts a file to `length`, adds `content`, and gives the new length. Keep that in
 * `this.state`, and a resume drops the lines written after its checkpoint.
 */
export function appendAt(path, length, content) {
  files.truncate(path, length);
  files.append(path, content);
  return files.size(path) ?? 0;
}

/** What a service should call this run: the same after a resume, and different on each rank. */
export const runKey = (run) => (run.rank ? `${run.id}-rank-${run.rank}` : run.id);

/** Records on their way to a service. Each carries its `seq`, by which the service can drop a copy. */
export class Batch {
  #items = [];

  /**
   * Adds the object `content` with the record's `seq` and `step`, in one call for each record. If
   * the record comes again, this replaces it and later ones.
   */
  add(at, content) {
    while (this.#items.at(-1)?.seq >= at.seq) this.#items.pop();
    this.#items.push({ ...content, seq: at.seq, step: at.step });
  }

  /** Empties the batch and gives its records. If sending them fails, they come again. */
  take() {
    return this.#items.splice(0);
  }
}

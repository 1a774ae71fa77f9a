// Documented in output.d.ts.

import * as files from "./files.js";
import { bytesOf } from "./plugin.js";

// Holds an index for each file that `append` has written, under that file's own path.
const INDEXES = ".index";
// An index entry is a record's `seq` and the file's length after it, as little-endian 64-bit numbers.
const ENTRY = 16;

const entry = (seq, length) => new Uint8Array(BigUint64Array.from([seq, length], BigInt).buffer);

export const append = (path, at, content) => appendUnderHeader(path, "", at, content);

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

export function rewind(keptSeq) {
  const folders = [""];
  for (const folder of folders) {
    for (const name of files.list(`${INDEXES}/${folder}`.replace(/\/$/, ""))) {
      if (name.endsWith("/")) folders.push(folder + name);
      else if (cut(folder + name, keptSeq) === 0) files.remove(folder + name);
    }
  }
}

// Cuts a file and its index back to the records up to `seq`, and returns the file's length.
function cut(path, seq) {
  const [index, size] = [`${INDEXES}/${path}`, files.size(path) ?? 0];
  let [kept, end, length] = [0, Math.floor((files.size(index) ?? 0) / ENTRY), 0];
  // A binary search that looks at the last entry first, since mostly all are kept.
  for (let position = end - 1; kept < end; position = Math.floor((kept + end) / 2)) {
    const bytes = Uint8Array.from(files.readAt(index, position * ENTRY, ENTRY));
    const [entrySeq, entryLength] = Array.from(new BigUint64Array(bytes.buffer), Number);
    if (entrySeq <= seq && entryLength <= size) [kept, length] = [position + 1, entryLength];
    else end = position;
  }
  files.truncate(index, kept * ENTRY);
  files.truncate(path, length);
  return length;
}

export function appendAt(path, length, content) {
  files.truncate(path, length);
  files.append(path, content);
  return files.size(path) ?? 0;
}

export const runKey = (run) => (run.rank ? `${run.id}-rank-${run.rank}` : run.id);

export class Batch {
  #items = [];

  add(at, content) {
    while (this.#items.at(-1)?.seq >= at.seq) this.#items.pop();
    this.#items.push({ ...content, seq: at.seq, step: at.step });
  }

  take() {
    return this.#items.splice(0);
  }
}

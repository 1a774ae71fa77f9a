// The plugin's own folder, `OUT/plugins/NAME/`, from `start` on. Paths are relative, with `/`
// between their parts and no `..`. Folders are made as needed. Content is a string or a Uint8Array.

import * as host from "#roundpen/files";
import { bytesOf, call, numberOf, readWhole } from "./plugin.js";

/** A whole file. */
export const read = (path) => readWhole(size(path) ?? 0, (...part) => readAt(path, ...part));

/** Up to `length` bytes from `offset`; fewer at the file's end. */
export const readAt = (path, offset, length) =>
  call(() => host.read(path, BigInt(offset), BigInt(length)));

/** A whole file, as UTF-8. */
export const readText = (path) => new TextDecoder().decode(read(path));

/** Adds to the end of a file, which is made if it is missing. */
export const append = (path, content) => call(() => host.append(path, bytesOf(content)));

/** Makes `content` the whole file. A crash leaves the old file or the new one. */
export const replace = (path, content) => call(() => host.replace(path, bytesOf(content)));

/** Cuts a file to at most `length` bytes. A missing file stays missing. */
export const truncate = (path, length) => call(() => host.truncate(path, BigInt(length)));

/** Moves a file in one step, over any file at `target`. */
export const rename = (source, target) => call(() => host.rename(source, target));

/** Removes a file, or a folder with all that it holds. A missing one is no error. */
export const remove = (path) => call(() => host.remove(path));

/** The sorted names in a folder, with `/` after those of folders. */
export const list = (path = "") => call(() => host.listFolder(path));

/** A file's size in bytes, or undefined if it is missing. */
export const size = (path) => numberOf(call(() => host.size(path)));

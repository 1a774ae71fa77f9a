// The plugin's own folder, `OUT/plugins/NAME/`, from `start` on. Paths are relative, with `/`
// between their parts and no `..`. Folders are made as needed.

import type { Content } from "./plugin.js";

/** A whole file. */
export function read(path: string): Uint8Array;
/** Up to `length` bytes from `offset`; fewer at the file's end. */
export function readAt(path: string, offset: number, length: number): Uint8Array;
/** A whole file, as UTF-8. */
export function readText(path: string): string;
/** Adds to the end of a file, which is made if it is missing. */
export function append(path: string, content: Content): void;
/** Makes `content` the whole file. A crash leaves the old file or the new one. */
export function replace(path: string, content: Content): void;
/** Cuts a file to at most `length` bytes. A missing file stays missing. */
export function truncate(path: string, length: number): void;
/** Moves a file in one step, over any file at `target`. */
export function rename(source: string, target: string): void;
/** Removes a file, or a folder with all that it holds. A missing one is no error. */
export function remove(path: string): void;
/** The sorted names in a folder, with `/` after those of folders. */
export function list(path?: string): string[];
/** A file's size in bytes, or undefined if it is missing. */
export function size(path: string): number | undefined;

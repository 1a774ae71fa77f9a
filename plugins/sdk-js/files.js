// Documented in files.d.ts.

import * as host from "#roundpen/files";
import { bytesOf, call, numberOf, readWhole } from "./plugin.js";

export const read = (path) => readWhole(size(path) ?? 0, (...part) => readAt(path, ...part));

export const readAt = (path, offset, length) =>
  call(() => host.read(path, BigInt(offset), BigInt(length)));

export const readText = (path) => new TextDecoder().decode(read(path));

export const append = (path, content) => call(() => host.append(path, bytesOf(content)));

export const replace = (path, content) => call(() => host.replace(path, bytesOf(content)));

export const truncate = (path, length) => call(() => host.truncate(path, BigInt(length)));

export const rename = (source, target) => call(() => host.rename(source, target));

export const remove = (path) => call(() => host.remove(path));

export const list = (path = "") => call(() => host.listFolder(path));

export const size = (path) => numberOf(call(() => host.size(path)));

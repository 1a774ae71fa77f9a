import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { host, refuse, requireStart } from "./host.js";

function at(path, action, { writes = false } = {}) {
  requireStart("files");
  if (/^\/|(^|\/)\.\.(\/|$)/.test(path)) refuse(`the path "${path}" leaves the plugin's folder`);
  const file = join(host().folder, path);
  try {
    if (writes) fs.mkdirSync(dirname(file), { recursive: true });
    return action(file);
  } catch (error) {
    refuse(`cannot use "${path}": ${error.code}`);
  }
}

export const read = (path, offset, length) =>
  Uint8Array.from(at(path, fs.readFileSync).subarray(Number(offset), Number(offset + length)));

export const append = (path, content) =>
  at(path, (file) => fs.appendFileSync(file, content), { writes: true });

export const replace = (path, content) =>
  at(path, (file) => fs.writeFileSync(file, content), { writes: true });

export function truncate(path, length) {
  if (size(path) > length) at(path, (file) => fs.truncateSync(file, Number(length)));
}

export const rename = (source, target) =>
  at(target, fs.renameSync.bind(fs, at(source, String)), { writes: true });

export const remove = (path) => at(path, (file) => fs.rmSync(file, { recursive: true, force: true }));

export function listFolder(path) {
  const entries = at(path, fs.existsSync)
    ? at(path, (folder) => fs.readdirSync(folder, { withFileTypes: true }))
    : [];
  return entries.map((entry) => entry.name + (entry.isDirectory() ? "/" : "")).sort();
}

export const size = (path) =>
  at(path, (file) => fs.statSync(file, { bigint: true, throwIfNoEntry: false })?.size);

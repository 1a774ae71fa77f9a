// The part of `node:fs` that works on whole files, in the plugin's own folder.

import * as files from "../files.js";
import * as offered from "./fs.js";

const inside = (path) => `${path}`.replace(/^(\.?\/)+|^\.$|\/+$/g, "");
const encodingOf = (options) => (typeof options === "string" ? options : options?.encoding);

function failure(code, meaning, path) {
  return Object.assign(new Error(`${code}: ${meaning}, '${path}'`), { code, path });
}

function isFolder(path) {
  const [, parent, name] = inside(path).match(/^(.*?)\/?([^/]*)$/);
  return name === "" || files.list(parent).includes(`${name}/`);
}

function existing(path) {
  if (!existsSync(path)) throw failure("ENOENT", "no such file or directory", path);
  return inside(path);
}

function bytesOf(content, options) {
  if (typeof content === "string") return Buffer.from(content, encodingOf(options) ?? "utf8");
  return new Uint8Array(content.buffer, content.byteOffset, content.byteLength);
}

const kindOf = (isDirectory) => ({ isFile: () => !isDirectory, isDirectory: () => isDirectory });

export const existsSync = (path) => isFolder(path) || files.size(inside(path)) !== undefined;

export const accessSync = (path) => void existing(path);

export function statSync(path, { throwIfNoEntry = true } = {}) {
  if (!throwIfNoEntry && !existsSync(path)) return undefined;
  const isDirectory = isFolder(existing(path));
  return { size: isDirectory ? 0 : files.size(inside(path)), ...kindOf(isDirectory) };
}

export function readFileSync(path, options) {
  const content = Buffer.from(files.read(existing(path)));
  return encodingOf(options) ? content.toString(encodingOf(options)) : content;
}

export function writeFileSync(path, content, options) {
  const flag = options?.flag ?? "w";
  if (flag.includes("x") && existsSync(path)) throw failure("EEXIST", "file already exists", path);
  (flag.includes("a") ? files.append : files.replace)(inside(path), bytesOf(content, options));
}

export const appendFileSync = (path, content, options) =>
  files.append(inside(path), bytesOf(content, options));

export function truncateSync(path, length = 0) {
  const missing = length - files.size(existing(path));
  if (missing > 0) files.append(inside(path), new Uint8Array(missing));
  else files.truncate(inside(path), length);
}

export const copyFileSync = (source, target) => writeFileSync(target, readFileSync(source));

export const renameSync = (source, target) => files.rename(existing(source), inside(target));

export function mkdirSync(path, options) {
  if (!existsSync(path)) {
    // The host makes folders for files alone.
    files.append(`${inside(path)}/.new`, "");
    files.remove(`${inside(path)}/.new`);
  } else if (!options?.recursive) throw failure("EEXIST", "file already exists", path);
}

export function readdirSync(path, options) {
  return files.list(existing(path)).map((entry) => {
    const name = entry.replace(/\/$/, "");
    return options?.withFileTypes ? { name, ...kindOf(name !== entry) } : name;
  });
}

export function rmSync(path, { force = false, recursive = false } = {}) {
  if (!recursive && isFolder(path)) throw failure("EISDIR", "illegal operation on a directory", path);
  files.remove(force ? inside(path) : existing(path));
}

export const unlinkSync = (path) => rmSync(path);

export { default as promises } from "./fs-promises.js";

const unsupported = (name) => () => {
  throw new Error(
    `fs.${name} does not work in a plugin; use the SDK's files, or the functions for whole files, ` +
      "such as appendFileSync and those of node:fs/promises",
  );
};

export const createReadStream = unsupported("createReadStream");
export const createWriteStream = unsupported("createWriteStream");
export const openSync = unsupported("openSync");
export const readFile = unsupported("readFile with a callback");
export const writeFile = unsupported("writeFile with a callback");
export const appendFile = unsupported("appendFile with a callback");

export default new Proxy({}, { get: (_, name) => offered[name] ?? unsupported(name) });

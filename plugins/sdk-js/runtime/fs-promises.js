// `node:fs/promises`, for the functions that fs.js has.

import * as offered from "./fs-promises.js";
import * as fs from "./fs.js";
import { watch } from "./promises.js";

const promised =
  (name) =>
  (...given) =>
    watch(new Promise((resolve) => resolve(fs.default[`${name}Sync`](...given))));

export const access = promised("access");
export const appendFile = promised("appendFile");
export const copyFile = promised("copyFile");
export const mkdir = promised("mkdir");
export const open = promised("open");
export const readFile = promised("readFile");
export const readdir = promised("readdir");
export const rename = promised("rename");
export const rm = promised("rm");
export const stat = promised("stat");
export const truncate = promised("truncate");
export const unlink = promised("unlink");
export const writeFile = promised("writeFile");

export default new Proxy({}, { get: (_, name) => offered[name] ?? promised(name) });

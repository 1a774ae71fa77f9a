// Documented in system.d.ts.

import * as host from "#roundpen/system";
import { call } from "./plugin.js";

export const now = () => host.now();

export const sleep = (seconds) => host.sleep(seconds);

export const random = () => Number(randomBits() >> 11n) / 2 ** 53;

export const randomBits = () => host.randomBits();

export const env = (name) => call(() => host.variable(name));

export function envIfGranted(name) {
  try {
    host.checkGrant("env", name);
  } catch {
    return undefined;
  }
  return env(name) || undefined;
}

export const requireHttp = (url) => call(() => host.checkGrant("http", url));

export const requireTensors = () => call(() => host.checkGrant("tensors", ""));

export const requireCheckpoints = () => call(() => host.checkGrant("checkpoints", ""));

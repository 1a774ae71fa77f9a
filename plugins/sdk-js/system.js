// Time, randomness and granted variables.

import * as host from "#roundpen/system";
import { call } from "./plugin.js";

/** Seconds since 1970. For a scheduler it is always 0. */
export const now = () => host.now();

/** Waits. The time counts against the call's deadline. */
export const sleep = (seconds) => host.sleep(seconds);

/** A number from 0 up to 1. A scheduler's are the same on every rank, and after a resume. */
export const random = () => Number(randomBits() >> 11n) / 2 ** 53;

/** 64 random bits, as a BigInt. A scheduler's are the same on every rank, and after a resume. */
export const randomBits = () => host.randomBits();

/** An environment variable, if it is set. Without a grant, the error names the grant to add. */
export const env = (name) => call(() => host.variable(name));

/** An environment variable, if it is granted, set and not empty. */
export function envIfGranted(name) {
  try {
    host.checkGrant("env", name);
  } catch {
    return undefined;
  }
  return env(name) || undefined;
}

/** Throws, naming the grant to add, unless the origin of `url` is granted. */
export const requireHttp = (url) => call(() => host.checkGrant("http", url));

/** Throws, naming the grant to add, unless a hook may read tensors. */
export const requireTensors = () => call(() => host.checkGrant("tensors", ""));

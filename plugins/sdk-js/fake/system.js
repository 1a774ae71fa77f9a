import { createHash } from "node:crypto";
import { host, refuse } from "./host.js";

export const now = () => host().clock;

export function sleep(seconds) {
  host().clock += Math.max(seconds, 0);
}

export const randomBits = () =>
  createHash("sha256").update(`${host().inner.random++}`).digest().readBigUInt64BE();

export function variable(name) {
  checkGrant("env", name);
  return host().inner.variables[name];
}

export function checkGrant(kind, target) {
  const { servers, variables, granted } = host().inner;
  if (kind === "http") {
    const origin = URL.parse(target)?.origin ?? refuse("the address is no URL");
    if (!servers[origin]) refuse(`${origin} is not granted; call serve("${origin}") on the fake host`);
  } else if (kind === "env" && !Object.hasOwn(variables, target)) {
    refuse(`the variable ${target} is not granted; call grantEnv on the fake host`);
  } else if (kind !== "env" && !granted.has(kind)) {
    const grant = `grant${kind[0].toUpperCase()}${kind.slice(1)}`;
    refuse(`reading ${kind} is not granted; call ${grant} on the fake host`);
  }
}

// The fake host. Its neighbours, one for each interface of the WIT, have the shape of the generated
// bindings; package.json puts them in the place of the real ones.

import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

/** The offset and length that read a whole file. */
export const WHOLE = [0n, 1n << 52n];

const root = mkdtempSync(join(tmpdir(), "roundpen-fake-"));
process.on("exit", () => rmSync(root, { recursive: true, force: true }));

export class FakeHost {
  folder = mkdtempSync(join(root, "plugin-"));
  clock = 1.8e9;
  logged = [];
  sent = [];
  tracked = [];
  /** What the interfaces keep. */
  inner = { variables: {}, servers: {}, granted: new Set(), latestLines: {}, random: 0n };

  constructor({ rank = 0 } = {}) {
    const [id, ranks] = ["0123456789abcdef".repeat(2), rank + 1];
    this.run = { id, name: "test", folder: "runs/test", seed: 0n, rank, ranks, pluginName: "plugin" };
  }

  grantEnv(name, value) {
    this.inner.variables[name] = value;
  }

  grantTensors() {
    this.inner.granted.add("tensors");
  }

  grantCheckpoints() {
    this.inner.granted.add("checkpoints");
  }

  serve(origin, server = () => ({})) {
    this.inner.servers[new URL(origin).origin] = server;
  }
}

let latest;

export function useHost(host) {
  latest = host;
}

/** The host that last called a plugin. */
export function host() {
  if (latest) return latest;
  throw new Error("there is no host here; in a test, start one from roundpen-sdk/fake.js");
}

/** Answers a call with the contract's error. */
export function refuse(payload) {
  throw Object.assign(new Error(payload.message ?? payload), { payload });
}

export function requireStart(what) {
  if (!host().inner.isStarted) refuse(`${what} cannot be used before start`);
}

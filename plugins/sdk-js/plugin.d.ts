// What all three kinds of plugin share. Import these from tracker.js, hook.js or scheduler.js.

/** What a method gives. The host waits for a promise, and for any that the method forgot to await. */
export type Done = void | Promise<unknown>;

/** A string goes as UTF-8. */
export type Content = string | Uint8Array;

/** One key of the run file's `config`. One without a default is required, unless `optional`. */
export interface Setting {
  type: "string" | "integer" | "number" | "boolean" | "list" | "table" | (string & {});
  doc?: string;
  default?: unknown;
  optional?: boolean;
}

/** The identity of a run. All but `rank` is the same on every rank. */
export interface Run {
  id: string;
  name: string;
  /** The main rank's run folder, for showing to people. */
  folder: string;
  seed: bigint;
  rank: number;
  ranks: number;
  pluginName: string;
}

/** A plugin is the default export of its file. Any exception is an error of that call. */
export class Plugin<Settings = Record<string, any>> {
  /** What it does, in one sentence. */
  static summary: string;
  /** The keys of the run file's `config`. */
  static settings: Record<string, Setting>;
  /** The grants to ask people for: `{ http: ["the origin of url"], env: ["TOKEN"] }`. */
  static needs: { http?: string[]; env?: string[]; tensors?: boolean; checkpoints?: boolean };
  /** A config that works, for `roundpen plugin check`, which stands in for https://example.org. */
  static example: Record<string, unknown> | null;
  /** What that mock server answers to every request; by default `{}`. */
  static exampleAnswer: unknown;
  /** Its routes, for an API of several endpoints: `[{ path: "/runs", answer: { id: "1" } }]`. */
  static exampleRoutes: Record<string, unknown>[] | null;
  /** The values of variables during the check. Credentials get a made-up one without this. */
  static exampleEnv: Record<string, string> | null;
  /**
   * What a tracker's service does: `{ rewind: false, deduplicate: true, non_finite: false }` tells
   * the check that it cannot take steps back, drops a second copy, and cannot hold NaN.
   */
  static serviceTraits: { rewind?: boolean; deduplicate?: boolean; non_finite?: boolean };

  /** The config, with its defaults; there from `configure` on. */
  settings: Settings;
  /** What survives a resume or a restart: anything JSON holds, and NaN and the infinities. */
  state: unknown;

  /** Checks the settings. Files and HTTP do not work yet. */
  configure(): Done;
}

/** "Retry later": the same call comes again, after `after` seconds or more. */
export class Retry extends Error {
  constructor(cause: string, after?: number);
  after?: number;
}

// A host without WebAssembly, so that `node --test` can run a plugin in milliseconds.
//
// Nothing is granted until the test grants it. During a call, the working directory is the plugin's
// folder, `process.env` has the granted variables, and `fetch` reaches the served origins. So await
// one call before the next. Limits are not enforced, and `node:fs` is not confined;
// `roundpen plugin check` has the real sandbox.

import type { EventKind, Family, Hook } from "./hook.js";
import type { Content, Run } from "./plugin.js";
import type { Group, Scheduler } from "./scheduler.js";
import type { Tracker } from "./tracker.js";

type Config = Record<string, unknown>;

/** A request that the plugin sent. */
export interface Sent {
  method: string;
  url: string;
  /** The names are in lower case. */
  headers: Record<string, string>;
  body: Uint8Array;
  text(): string;
  json(): any;
}

/** A server's answer, by default 200 with `{}`. A body that is no `Content` is sent as JSON. */
export interface Answer {
  status?: number;
  headers?: Record<string, string>;
  body?: unknown;
}

/** A record with the journal's keys, such as `{ kind: "text", step: 3, name: "note", text: "…" }`. */
export interface JournalRecord {
  kind: string;
  step: number;
  /** Scalars, or settings. */
  values?: Record<string, any>;
  /** The content of an image or artifact. */
  file?: Content;
  [key: string]: unknown;
}

/** The world of one plugin. */
export class FakeHost {
  /** On a `rank` other than 0, a hook's tracker handle does nothing. */
  constructor(options?: { rank?: number });
  run: Run;
  /** The plugin's folder, which is removed when the process ends. */
  readonly folder: string;
  /** What `system.now` gives. It moves only with `system.sleep`. */
  clock: number;
  /** The lines logged so far, each after its level, such as `warn`. */
  readonly logged: [level: string, message: string][];
  /** The requests sent so far. */
  readonly sent: Sent[];
  /** What a hook has logged to its one tracker, `csv`. An image's file has the raw pixels. */
  readonly tracked: JournalRecord[];
  /** Grants an environment variable, and sets it. */
  grantEnv(name: string, value: string): void;
  /** Grants `tensors = true`. */
  grantTensors(): void;
  /** Grants `checkpoints = true`. */
  grantCheckpoints(): void;
  /** Grants an origin. `server` answers its requests, or gives nothing if it cannot be reached. */
  serve(origin: string, server?: (request: Sent) => Answer | undefined | null): void;
}

declare class Fake<P> {
  protected constructor();
  /** Has the plugin's folder, and what it has logged and sent. */
  readonly host: FakeHost;
  /** The plugin itself. */
  readonly plugin: P;
  /** Its state, as the host would keep it. */
  save(): Promise<Uint8Array>;
  /** Replaces it with a new instance that has its present state. */
  restart(): Promise<void>;
}

/** A tracker under test. A replay that it asks for happens before the call that asked returns. */
export class FakeTracker<T> extends Fake<T> {
  /** Configures and starts it. */
  static start<T extends Tracker<any>>(tracker: new () => T, config?: Config, host?: FakeHost): Promise<FakeTracker<T>>;
  /** The `seq` of the last record written. */
  readonly seq: number;
  /** Writes one batch. If it fails, the next batch takes the same `seq`s. */
  write(...records: JournalRecord[]): Promise<void>;
  /** Writes one record of scalars. */
  scalars(step: number, values: Record<string, number>): Promise<void>;
  /** The run resumed from `step`, which makes the records of later steps void. */
  rewind(step: number): Promise<void>;
  /**
   * Replaces it with a new instance that has an earlier state, as after a crash. Write the later
   * records again, as the host would: they get the `seq`s that they had.
   */
  restartFrom(saved: Uint8Array): Promise<void>;
  /** Moves the clock to the next heartbeat, and makes that call. */
  heartbeat(): Promise<void>;
  /** Says that no more records will come. */
  close(): Promise<void>;
}

/** An event that a test makes up. */
export interface FakeEvent {
  kind: EventKind;
  step?: number;
  epoch?: number;
  metrics?: Record<string, number>;
  /** Counters and numbers, such as `batch` or `sanity`. */
  numbers?: Record<string, number>;
  texts?: Record<string, string>;
  lr?: number;
  gradientNorm?: number;
  tensors?: { [family in Family]?: Record<string, { shape: number[]; values: number[]; dtype?: string }> };
  frozen?: string[];
  /** What all ranks have added to each array. */
  sums?: Record<string, number[]>;
  /** Those of the checkpoint that the text `checkpoint` names. */
  checkpointFiles?: Record<string, Content>;
}

/** What a hook asked for during one event. */
export interface Outcome {
  /** Each request once, `report` and `keep` included. */
  requests: string[];
  reports: Record<string, { value: number; weight: number }>;
  /** The checkpoints to protect from deletion. */
  keep?: string[];
  /** Each group that is to be frozen, or to train. */
  frozen: Record<string, boolean>;
  /** What was added to each array. */
  added: Record<string, number[]>;
}

/** A hook under test. */
export class FakeHook<H> extends Fake<H> {
  /** Configures and starts it. */
  static start<H extends Hook<any>>(hook: new () => H, config?: Config, host?: FakeHost): Promise<FakeHook<H>>;
  /** Delivers an event, if the hook subscribes to it. An undeclared request is an error. */
  send(event: FakeEvent): Promise<Outcome>;
  /** Replaces it with a new instance that has an earlier checkpoint's state. */
  restartFrom(saved: Uint8Array): Promise<void>;
}

/** A scheduler under test. */
export class FakeScheduler<S> extends Fake<S> {
  /**
   * Starts it for a run of `steps`: by default 100, and with null of no known end. Unless `groups`
   * says otherwise, there is one, with the learning rate `lr` and a momentum of 0.9.
   */
  static start<S extends Scheduler<any>>(
    scheduler: new () => S,
    config?: Config,
    run?: { steps?: number | null; lr?: number; groups?: Group[] },
  ): Promise<FakeScheduler<S>>;
  /** The values of the coming update. */
  readonly groups: Group[];
  /** The first group's learning rate. */
  readonly lr: number;
  /** Moves one step, and returns the first group's new learning rate. */
  step(metric?: number): Promise<number>;
  /** Replaces it with a new instance that has its present state, as on resuming a run of `steps`. */
  restart(steps?: number | null): Promise<void>;
}

export {};

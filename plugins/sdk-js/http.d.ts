// HTTP and HTTPS, to the origins that the run file grants. Calls wait. `fetch` uses them too.

import type { Content } from "./plugin.js";
import type { Attachment } from "./tracker.js";

/** A server's answer. */
export class Response {
  private constructor();
  status: number;
  /** The names are in lower case. */
  headers: Record<string, string>;
  body: Uint8Array;
  /** The body as text. */
  text(): string;
  /** The body as JSON. */
  json(): any;
  /** Passes 2xx on. Throws `Retry` for a server that is busy, and else an error. */
  requireSuccess(): this;
}

/** The body is one of `json`, `body` and `file`. */
export interface Options {
  headers?: Record<string, string>;
  /** Numbers that are not finite become strings such as "NaN". */
  json?: unknown;
  body?: Content | Attachment;
  /** A path in the plugin's folder. */
  file?: string;
  /** In seconds. */
  timeout?: number;
}

/** Waits for the answer, whatever its status. No answer in time throws `Retry`. */
export function request(method: string, url: string, options?: Options): Response;
export function get(url: string, options?: Options): Response;
export function post(url: string, options?: Options): Response;
export function put(url: string, options?: Options): Response;

/** Like `Response.requireSuccess`, for an answer of `fetch`. */
export function requireSuccess<Fetched extends { status: number }>(response: Fetched): Fetched;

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
  /** The seconds that `Retry-After` asks for, as a number or as a date. */
  retryAfter(): number | undefined;
  /**
   * Returns a 2xx response. Throws `Retry` for a status in `retry`, by default 408, 429, 500, 502, 503
   * and 504, and an error for any other.
   */
  requireSuccess(retry?: number[]): this;
}

/** A request that is under way. */
export class PendingResponse {
  private constructor();
  /**
   * Waits at most `seconds` for the response, and returns `undefined` while the request goes on.
   * The wait ends before the call's deadline, which moves while a tracker's upload advances.
   */
  wait(seconds?: number): Response | undefined;
  /** Cancels the request, and frees the host's memory for it. */
  cancel(): void;
}

/** A file in a form. Its content is `body`, or the `file` at that path in the plugin's folder. */
export interface FormFile {
  filename: string;
  contentType?: string;
  body?: Content | Attachment;
  file?: string;
}

/** The body is one of `json`, `body`, `file` and `form`. */
export interface Options {
  headers?: Record<string, string>;
  /** Numbers that are not finite become strings such as "NaN". */
  json?: unknown;
  body?: Content | Attachment;
  /** A path in the plugin's folder. */
  file?: string;
  /** Sent as `multipart/form-data`. */
  form?: Record<string, string | FormFile>;
  /** In seconds. Without it, a tracker's upload goes on for as long as it advances. */
  timeout?: number;
}

/** Waits for the answer, whatever its status. No answer in time throws `Retry`. */
export function request(method: string, url: string, options?: Options): Response;
export function get(url: string, options?: Options): Response;
export function post(url: string, options?: Options): Response;
export function put(url: string, options?: Options): Response;

/** Takes what `request` takes, and returns at once. The request may outlast this call. */
export function sendInBackground(method: string, url: string, options?: Options): PendingResponse;

/** Like `Response.requireSuccess`, for an answer of `fetch`. */
export function requireSuccess<Fetched extends { status: number }>(response: Fetched): Fetched;

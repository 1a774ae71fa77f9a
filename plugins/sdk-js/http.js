// HTTP and HTTPS, to the origins that the run file grants. Calls wait. `fetch` uses them too.

import { Request, send } from "#roundpen/http";
import { Retry, bytesOf, jsonOf } from "./plugin.js";

/** A server's answer: its `status`, `body`, and `headers`, whose names are in lower case. */
export class Response {
  #label;

  constructor(label, { status, headers, body }) {
    this.#label = label;
    Object.assign(this, { status, headers: Object.fromEntries(headers), body });
  }

  /** The body as text. */
  text() {
    return new TextDecoder().decode(this.body);
  }

  /** The body as JSON. */
  json() {
    return JSON.parse(this.text());
  }

  /** Passes 2xx on. Throws `Retry` for 408, 429, 500, 502, 503 and 504, and else an error. */
  requireSuccess() {
    if (this.status >= 200 && this.status < 300) return this;
    const message = `${this.#label} answered ${this.status} ${this.text().slice(0, 300)}`.trim();
    if (![408, 429, 500, 502, 503, 504].includes(this.status)) throw new Error(message);
    throw new Retry(message, Number(this.headers["retry-after"]) || undefined);
  }
}

/**
 * Waits for the answer, whatever its status. No answer in time throws `Retry`.
 *
 * The body is `json`, `body` (a string, bytes or an attachment), or the `file` at that path in the
 * plugin's folder. In `json`, numbers that are not finite become strings such as "NaN".
 */
export function request(method, url, { headers = {}, json, body, file, timeout } = {}) {
  const outgoing = new Request(method, url);
  for (const [name, value] of Object.entries(headers)) outgoing.header(name, value);
  if (json !== undefined) {
    const hasType = Object.keys(headers).some((name) => name.toLowerCase() === "content-type");
    if (!hasType) outgoing.header("content-type", "application/json");
    outgoing.body(bytesOf(jsonOf(json)));
  } else if (body?.seq !== undefined) outgoing.bodyFromAttachment(BigInt(body.seq));
  else if (body !== undefined) outgoing.body(bytesOf(body));
  else if (file !== undefined) outgoing.bodyFromFile(file);
  if (timeout !== undefined) outgoing.timeout(timeout);
  try {
    // The query may hold a secret.
    return new Response(`${method} ${url.split("?")[0]}`, send(outgoing));
  } catch (error) {
    const { kind, message } = error.payload ?? error;
    throw ["unreachable", "timeout"].includes(kind) ? new Retry(message) : new Error(message);
  }
}

export const get = (url, options) => request("GET", url, options);
export const post = (url, options) => request("POST", url, options);
export const put = (url, options) => request("PUT", url, options);

export function requireSuccess(response) {
  const { status, headers, url } = response;
  new Response(url.split("?")[0], { status, headers, body: new Uint8Array() }).requireSuccess();
  return response;
}

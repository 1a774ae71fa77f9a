// HTTP and HTTPS, to the origins that the run file grants. Calls wait; `fetch` does not work.

import { Request, send } from "roundpen:plugin/http@0.1.0";
import { Retry, bytesOf } from "./plugin.js";

/** A server's answer. The names of its headers are in lower case. */
export class Response {
  constructor(url, { status, headers, body }) {
    Object.assign(this, { url, status, headers: Object.fromEntries(headers), body });
  }

  text() {
    return new TextDecoder().decode(this.body);
  }

  json() {
    return JSON.parse(this.text());
  }

  /** Passes 2xx on. Throws `Retry` for 408, 429, 500, 502, 503 and 504, and else an error. */
  ok() {
    if (this.status >= 200 && this.status < 300) return this;
    const message = `${this.url.split("?")[0]} answered ${this.status} ${this.text().slice(0, 300)}`;
    if (![408, 429, 500, 502, 503, 504].includes(this.status)) throw new Error(message);
    throw new Retry(message, Number(this.headers["retry-after"]) || undefined);
  }
}

const finite = (_, value) =>
  typeof value === "number" && !Number.isFinite(value) ? `${value}` : value;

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
    outgoing.body(bytesOf(JSON.stringify(json, finite)));
  } else if (body?.seq !== undefined) outgoing.bodyFromAttachment(BigInt(body.seq));
  else if (body !== undefined) outgoing.body(bytesOf(body));
  else if (file !== undefined) outgoing.bodyFromFile(file);
  if (timeout !== undefined) outgoing.timeout(timeout);
  try {
    return new Response(url, send(outgoing));
  } catch (error) {
    const { kind, message } = error.payload ?? error;
    throw ["unreachable", "timeout"].includes(kind) ? new Retry(message) : new Error(message);
  }
}

export const get = (url, options) => request("GET", url, options);
export const post = (url, options) => request("POST", url, options);
export const put = (url, options) => request("PUT", url, options);

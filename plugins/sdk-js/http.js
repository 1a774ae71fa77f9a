// Documented in http.d.ts.

import * as host from "#roundpen/http";
import { now, randomBits } from "#roundpen/system";
import { Retry, bytesOf, jsonOf } from "./plugin.js";

export class Response {
  #label;

  constructor(label, { status, headers, body }) {
    this.#label = label;
    Object.assign(this, { status, headers: Object.fromEntries(headers), body });
  }

  text() {
    return new TextDecoder().decode(this.body);
  }

  json() {
    return JSON.parse(this.text());
  }

  retryAfter() {
    const value = this.headers["retry-after"]?.trim() ?? "";
    if (/^\d+(\.\d+)?$/.test(value)) return Number(value);
    const date = value.endsWith("GMT") ? Date.parse(value) : NaN;
    return Number.isNaN(date) ? undefined : Math.max(date / 1000 - now(), 0);
  }

  requireSuccess(retry = [408, 429, 500, 502, 503, 504]) {
    if (this.status >= 200 && this.status < 300) return this;
    const message = `${this.#label} answered ${this.status} ${this.text().slice(0, 300)}`.trim();
    throw retry.includes(this.status) ? new Retry(message, this.retryAfter()) : new Error(message);
  }
}

export class PendingResponse {
  #label;
  #pending;

  constructor(label, pending) {
    this.#label = label;
    this.#pending = pending;
  }

  wait(seconds = Infinity) {
    if (!this.#pending) throw new Error("this request has ended");
    const outcome = this.#pending.wait(seconds);
    if (outcome === undefined) return undefined;
    this.cancel();
    if (outcome.tag === "err") throw errorOf(outcome.val);
    return new Response(this.#label, outcome.val);
  }

  cancel() {
    this.#pending?.[Symbol.dispose ?? Symbol.for("dispose")]();
    this.#pending = undefined;
  }
}

export function request(method, url, options) {
  const outgoing = buildRequest(method, url, options);
  try {
    return new Response(labelOf(method, url), host.send(outgoing));
  } catch (error) {
    throw errorOf(error.payload ?? error);
  }
}

export function sendInBackground(method, url, options) {
  const pending = host.sendInBackground(buildRequest(method, url, options));
  return new PendingResponse(labelOf(method, url), pending);
}

function buildRequest(method, url, { headers = {}, json, body, file, form, timeout } = {}) {
  const outgoing = new host.Request(method, url);
  for (const [name, value] of Object.entries(headers)) outgoing.header(name, value);
  if (json !== undefined) {
    const hasType = Object.keys(headers).some((name) => name.toLowerCase() === "content-type");
    if (!hasType) outgoing.header("content-type", "application/json");
    append(outgoing, jsonOf(json));
  } else if (form !== undefined) appendForm(outgoing, form);
  else append(outgoing, body, file);
  if (timeout !== undefined) outgoing.timeout(timeout);
  return outgoing;
}

function append(outgoing, body, file) {
  if (body?.seq !== undefined) outgoing.appendAttachment(BigInt(body.seq));
  else if (body !== undefined) outgoing.appendBytes(bytesOf(body));
  else if (file !== undefined) outgoing.appendFile(file);
}

function appendForm(outgoing, form) {
  const boundary = randomBits().toString(16) + randomBits().toString(16);
  // As browsers escape a name.
  const quoted = (name) => `"${name.replace(/["\r\n]/g, encodeURIComponent)}"`;
  for (const [name, value] of Object.entries(form)) {
    const head = `--${boundary}\r\nContent-Disposition: form-data; name=${quoted(name)}`;
    if (typeof value === "object") {
      const { filename, contentType = "application/octet-stream", body, file } = value;
      const type = `Content-Type: ${contentType}`;
      append(outgoing, `${head}; filename=${quoted(filename)}\r\n${type}\r\n\r\n`);
      append(outgoing, body, file);
      append(outgoing, "\r\n");
    } else append(outgoing, `${head}\r\n\r\n${value}\r\n`);
  }
  append(outgoing, `--${boundary}--\r\n`);
  outgoing.header("content-type", `multipart/form-data; boundary=${boundary}`);
}

// The query may hold a secret.
const labelOf = (method, url) => `${method} ${url.split("?")[0]}`;

const errorOf = ({ kind, message }) =>
  ["unreachable", "timeout"].includes(kind) ? new Retry(message) : new Error(message);

export const get = (url, options) => request("GET", url, options);
export const post = (url, options) => request("POST", url, options);
export const put = (url, options) => request("PUT", url, options);

export function requireSuccess(response) {
  const { status, headers, url } = response;
  new Response(url.split("?")[0], { status, headers, body: new Uint8Array() }).requireSuccess();
  return response;
}

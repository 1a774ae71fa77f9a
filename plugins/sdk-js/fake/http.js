import { bytesOf } from "../plugin.js";
import * as files from "./files.js";
import { WHOLE, host, refuse, requireStart } from "./host.js";
import { readAttachment } from "./journal.js";
import { checkGrant } from "./system.js";

export class Request {
  headers = {};
  readBody = () => new Uint8Array();

  constructor(method, url) {
    Object.assign(this, { method: method.toUpperCase(), url });
  }
  header(name, value) {
    this.headers[name.toLowerCase()] = value;
  }
  body(content) {
    this.readBody = () => content;
  }
  bodyFromAttachment(seq) {
    this.readBody = () => readAttachment(seq, ...WHOLE);
  }
  bodyFromFile(path) {
    this.readBody = () => files.read(path, ...WHOLE);
  }
  appendBytes(content) {
    this.#append(() => content);
  }
  appendAttachment(seq) {
    this.#append(() => readAttachment(seq, ...WHOLE));
  }
  appendFile(path) {
    this.#append(() => files.read(path, ...WHOLE));
  }
  #append(readPart) {
    const { readBody } = this;
    this.readBody = () => new Uint8Array(Buffer.concat([readBody(), readPart()]));
  }
  /** A fake server answers at once. */
  timeout() {}
}

/** Runs `action`, and turns its error into an `http-error` of that kind. */
function withHttpError(kind, action) {
  try {
    return action();
  } catch ({ message }) {
    refuse({ kind, message });
  }
}

export function send({ method, url, headers, readBody }) {
  withHttpError("denied", () => (requireStart("HTTP"), checkGrant("http", url)));
  const body = withHttpError("invalid", readBody);
  const text = () => new TextDecoder().decode(body);
  const sent = { method, url, headers, body, text, json: () => JSON.parse(text()) };
  host().sent.push(sent);
  const { origin } = new URL(url);
  const answer = host().inner.servers[origin](sent);
  if (!answer) refuse({ kind: "unreachable", message: `cannot reach ${origin}` });
  const content = answer.body ?? {};
  const isRaw = typeof content === "string" || content instanceof Uint8Array;
  return {
    status: answer.status ?? 200,
    headers: [...new Headers(answer.headers)],
    body: bytesOf(isRaw ? content : JSON.stringify(content)),
  };
}

/** The fake has its answer at once. */
export class PendingResponse {
  constructor(outcome) {
    this.outcome = outcome;
  }

  wait() {
    return this.outcome;
  }

  [Symbol.dispose]() {}
}

export function sendInBackground(request) {
  let outcome;
  try {
    outcome = { tag: "ok", val: send(request) };
  } catch (error) {
    if (!error.payload) throw error;
    outcome = { tag: "err", val: error.payload };
  }
  return new PendingResponse(outcome);
}

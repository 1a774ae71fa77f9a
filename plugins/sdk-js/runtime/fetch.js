// `fetch`, over the host's HTTP. A server that cannot be reached rejects with `Retry`.

import { request as sendBlocking } from "../http.js";
import { watch } from "./promises.js";

const HOST_MANAGED_HEADERS = ["host", "content-length", "transfer-encoding", "connection"];

/** When each signal of `AbortSignal.timeout` is due. No timer can fire while a request waits. */
export const deadlines = new WeakMap();

export const fetch = (resource, options) => watch(send(resource, options ?? {}));

async function send(resource, { signal, ...options }) {
  signal?.throwIfAborted();
  const request = new Request(resource, options);
  const { method, url } = request;
  const given = [...request.headers].filter(([name]) => !HOST_MANAGED_HEADERS.includes(name));
  const body = request.body ? new Uint8Array(await request.arrayBuffer()) : undefined;
  const timeout = deadlines.has(signal)
    ? Math.max(deadlines.get(signal) - Date.now(), 0) / 1000
    : undefined;

  const answer = sendBlocking(method, url, { headers: Object.fromEntries(given), body, timeout });
  const { status, headers } = answer;
  let content = [204, 205, 304].includes(status) || method === "HEAD" ? null : answer.body;
  if (content && ["gzip", "deflate"].includes(headers["content-encoding"])) {
    const inflate = new DecompressionStream(headers["content-encoding"]);
    content = new Response(content).body.pipeThrough(inflate);
  }
  return Object.defineProperty(new Response(content, { status, headers }), "url", { value: url });
}

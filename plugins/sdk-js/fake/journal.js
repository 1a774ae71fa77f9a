import { host, refuse } from "./host.js";

export function readAttachment(seq, offset, length) {
  const content = host().inner.attachments?.[seq];
  if (!content) refuse(`the journal has no image or artifact ${seq}`);
  return content.slice(Number(offset), Number(offset + length));
}

export function requestReplay() {
  const { inner } = host();
  // `newestSeq` is undefined whenever a replay is not allowed.
  inner.wantsReplay ||= inner.newestSeq !== undefined;
  return inner.newestSeq;
}

export function setHeartbeat(seconds) {
  host().inner.heartbeat = seconds;
}

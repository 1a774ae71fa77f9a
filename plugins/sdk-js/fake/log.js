import { host } from "./host.js";

export function emit(level, audience, message) {
  console.log(`${level}: ${message}`);
  host().logged.push([level, message]);
}

export const emitOnce = (level, audience, message) =>
  emitOnChange(level, audience, `\0${message}`, message);

export function emitOnChange(level, audience, key, message) {
  const { latestLines } = host().inner;
  if (latestLines[key] !== message) emit(level, audience, (latestLines[key] = message));
}

/** The test gets the exception itself. */
export function reportPanic() {}

// Time, randomness and granted variables. `Date`, `setTimeout` and `process.env` work too.

/** Seconds since 1970. For a scheduler it is always 0. */
export function now(): number;
/** Waits. The time counts against the call's deadline. */
export function sleep(seconds: number): void;
/** A number from 0 up to 1. A scheduler's are the same on every rank, and after a resume. */
export function random(): number;
/** 64 random bits. A scheduler's are the same on every rank, and after a resume. */
export function randomBits(): bigint;
/** An environment variable, if it is set. Without a grant, the error names the grant to add. */
export function env(name: string): string | undefined;
/** An environment variable, if it is granted, set and not empty. */
export function envIfGranted(name: string): string | undefined;
/** Throws, naming the grant to add, unless the origin of `url` is granted. */
export function requireHttp(url: string): void;
/** Throws, naming the grant to add, unless a hook may read tensors. */
export function requireTensors(): void;
/** Throws, naming the grant to add, unless a hook may read checkpoints. */
export function requireCheckpoints(): void;

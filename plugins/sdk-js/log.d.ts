// The run's log. What a plugin writes to `console` goes there too.

export interface Options {
  /** Whose lines show: the main rank's, every rank's, or every rank's in rank order. */
  ranks?: "main" | "all" | "ordered";
  /** The line is not repeated. */
  once?: boolean;
  /** A key. The line shows only if it differs from the last one under that key. */
  onChange?: string;
}

export function error(message: unknown, options?: Options): void;
export function warn(message: unknown, options?: Options): void;
export function info(message: unknown, options?: Options): void;
export function debug(message: unknown, options?: Options): void;
export function trace(message: unknown, options?: Options): void;

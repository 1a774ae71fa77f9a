// Finds the promises that a plugin forgot to await, so that no call ends before its work does.

/** The promises on which nothing has called `then`. */
const floating = new Set();
const { then, finally: lastly } = Promise.prototype;

const isBuiltIn = (handler) => typeof handler === "function" && /\[native code]/.test(handler);

const WATCHED = {
  // `await` goes through `then` only for a promise that seems to be of another class.
  constructor: Object,
  then(fulfilled, rejected) {
    floating.delete(this);
    const next = then.call(this, fulfilled, rejected);
    // `await` and `Promise.all` pass built-in functions, and take the outcome over themselves.
    return isBuiltIn(fulfilled) && isBuiltIn(rejected) ? next : watch(next);
  },
  finally(handler) {
    return watch(lastly.call(this, handler));
  },
};

const settled = (promise) =>
  then.call(
    promise,
    (value) => ({ value }),
    (error) => ({ error }),
  );

/** Returns `promise`. If the plugin does not await it, it is awaited at the end of the call. */
export function watch(promise) {
  floating.add(Object.assign(promise, WATCHED));
  settled(promise);
  return promise;
}

/**
 * Runs `work`, and then awaits the promises that it left floating. Throws the error of `work`, or
 * else the first unhandled rejection.
 */
export async function awaitFloatingPromises(work) {
  const outcome = await settled((async () => work())());
  const failures = [];
  for (const promise of floating) {
    const late = await settled(promise);
    if ("error" in late) failures.push([promise, late]);
  }
  const [, lost] = failures.find(([promise]) => floating.has(promise)) ?? [];
  floating.clear();
  if ("error" in outcome) throw outcome.error;
  if (lost) throw lost.error;
  return outcome.value;
}

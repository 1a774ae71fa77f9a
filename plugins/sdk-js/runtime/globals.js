// What a component sets up before the plugin's first line runs.

import { environment } from "./environment.js";
import { watch } from "./promises.js";

// This is where the bundler's `process` looks for its `env`.
globalThis.__env__ = environment;
globalThis.roundpenWatch = watch;
globalThis.fetch = () => {
  throw new Error("a scheduler cannot use HTTP, since it must give the same rates on every rank");
};

for (const name of ["all", "allSettled", "any", "race"]) {
  const combine = Promise[name];
  Promise[name] = function (promises) {
    return watch(combine.call(this, promises));
  };
}

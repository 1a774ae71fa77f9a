// How `roundpen plugin build` bundles a plugin. This folder runs in Node.js, and is not bundled.

import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { watchAsyncFunctions } from "./async-functions.js";
import { embedLineTable } from "./line-table.js";
import { nodeModules } from "./node-modules.js";

const SDK = fileURLToPath(new URL("..", import.meta.url));

/** `#roundpen/files` is the host's interface. Outside a build, package.json makes it the fake's. */
function hostInterfaces() {
  const [, version] = readFileSync(`${SDK}wit/worlds.wit`, "utf8").match(/^package .*@(.*);/m);
  return {
    name: "host-interfaces",
    resolveId(id) {
      if (!id.startsWith("#roundpen/")) return null;
      return { id: `${id.replace("#roundpen", "roundpen:plugin")}@${version}`, external: true };
    },
  };
}

/** Rolldown's settings for the plugin of that `kind` in the folder `project`. */
export function configFor(project, kind) {
  const isPluginSource = (file) =>
    file.startsWith(`${project}/`) && !file.startsWith(SDK) && !file.includes("/node_modules/");
  return {
    external: [/^roundpen:/],
    transform: { target: "es2022" },
    // A package's code for browsers uses `fetch`, where that for Node.js uses sockets.
    resolve: {
      conditionNames: ["worker", "browser", "import", "default"],
      aliasFields: [["browser"]],
    },
    plugins: [
      hostInterfaces(),
      nodeModules(project, SDK, kind),
      watchAsyncFunctions(isPluginSource),
      embedLineTable(project, SDK),
    ],
    // Only lines are mapped, and no plugin moves one.
    onLog: (level, log, show) => log.code === "SOURCEMAP_BROKEN" || show(level, log),
    output: { sourcemap: "hidden" },
  };
}

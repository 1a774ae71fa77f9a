// The engine runs one bundled file. This tells runtime/explain.js where each of its lines came from.

import { SourceMap } from "node:module";
import { relative, resolve } from "node:path";
import { isTooling } from "./node-modules.js";

export function embedLineTable(project, sdk) {
  const nameOf = (file) => {
    if (file.startsWith(sdk) || isTooling(file)) return null;
    if (file.includes("/node_modules/")) return file.slice(file.lastIndexOf("node_modules/"));
    return file.startsWith(`${project}/`) ? relative(project, file) : null;
  };
  return {
    name: "line-table",
    outputOptions: (options) => ({
      ...options,
      sourcemapPathTransform: (source, map) => resolve(map, "..", source),
    }),
    generateBundle(_, bundle) {
      const chunk = Object.values(bundle).find(({ type }) => type === "chunk");
      const map = new SourceMap(JSON.parse(chunk.map.toString()));
      const files = [];
      const lines = chunk.code.split("\n").map((text, index) => {
        const entry = map.findEntry(index, Math.max(text.search(/\S/), 0));
        const file = entry.originalSource && nameOf(entry.originalSource);
        if (!file) return 0;
        if (!files.includes(file)) files.push(file);
        return [files.indexOf(file), entry.originalLine + 1];
      });
      // It is prepended to the first line, so that no line number changes.
      const table = JSON.stringify(JSON.stringify({ files, lines }));
      chunk.code = `globalThis.roundpenLines = ${table}; ${chunk.code}`;
      delete bundle[`${chunk.fileName}.map`];
    },
  };
}

// Node.js's built-in modules: the SDK has `fs`, jco has those that only compute, and the rest cannot work.

import { readFileSync } from "node:fs";
import { isBuiltin } from "node:module";
import { relative } from "node:path";

const ADVICE = [
  [/^(https?2?|net|tls|dgram|dns)\b/, "send requests with fetch or the SDK's http"],
  [/^(child_process|cluster|worker_threads)$/, "a plugin has one thread, and starts no programs"],
  [/^zlib$/, "use CompressionStream"],
  [/^fs\b/, "a scheduler cannot use files; keep what it needs in this.state"],
  [/./, "the SDK's files, http, log and system are a plugin's ways out of the sandbox"],
];

/** Whether a module is generated, or belongs to jco or its polyfills. */
export const isTooling = (file) => /\0|\/(@bytecodealliance|unenv)\//.test(file);

export function nodeModules(project, sdk, kind) {
  const imports = [];

  function refusal({ id, importer }) {
    const lines = readFileSync(importer, "utf8").split("\n");
    const line = lines.findIndex((text) => new RegExp(`["'\`]${id}["'\`]`).test(text)) + 1;
    const file = relative(project, importer).replace(/^.*(?=node_modules\/)/, "");
    const [, advice] = ADVICE.find(([names]) => names.test(id.replace("node:", "")));
    return `${file}:${line} imports ${id}, which a ${kind} cannot use; ${advice}`;
  }

  /** Whether a module leads to one of jco's own host interfaces, which no Roundpen offers. */
  function needsNode(context, id, seen = new Set()) {
    if (id.startsWith("jco:node/")) return true;
    if (seen.has(id)) return false;
    const imported = context.getModuleInfo(id)?.importedIds ?? [];
    return imported.some((next) => needsNode(context, next, seen.add(id)));
  }

  return {
    name: "node-modules",
    async resolveId(id, importer, options) {
      if (!isBuiltin(id) || isTooling(importer)) return null;
      const name = id.replace("node:", "");
      if (name === "process") return this.resolve("jco:node-process-globals", importer);
      if (kind !== "scheduler" && /^fs(\/promises)?$/.test(name)) {
        return `${sdk}runtime/${name.replace("/", "-")}.js`;
      }
      const resolved = await this.resolve(id, importer, { ...options, skipSelf: true });
      imports.push({ id, importer, resolved });
      return resolved;
    },
    buildEnd() {
      const refused = imports.filter(({ resolved }) => !resolved || needsNode(this, resolved.id));
      // Without a stack, the bundler prints the message alone.
      if (refused.length) throw Object.assign(new Error(refused.map(refusal).join("\n")), { stack: "" });
    },
  };
}

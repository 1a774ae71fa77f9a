// The engine does not report unhandled rejections, so a forgotten `await` would lose an
// error. This hands the promise of each of the author's async functions to runtime/promises.js.

function* nodesOf(node, parent) {
  if (node === null || typeof node !== "object") return;
  if (node.type) yield [node, parent];
  for (const child of Object.values(node)) yield* nodesOf(child, node.type ? node : parent);
}

/** Turns `async f() { … }` into `f() { return watch(async () => { … }) }`, and moves no line. */
function editsFor(code, node, parent) {
  const isMethod = parent.value === node && (parent.method || parent.type === "MethodDefinition");
  const keyword = code.indexOf("async", isMethod ? parent.start : node.start);
  // The key names the inner function, so that runtime/explain.js can recognise its frame.
  const [open, close] = ["globalThis.roundpenWatch({ $async: async () => ", " }.$async())"];
  const [before, after] = node.expression
    ? [`${open}(`, `)${close}`]
    : [`{ return ${open}`, `${close}; }`];
  return [
    { at: keyword, removed: "async".length, text: "" },
    { at: node.body.start, removed: 0, text: before },
    { at: node.body.end, removed: 0, text: after },
  ];
}

export const watchAsyncFunctions = (isPluginSource) => ({
  name: "watch-async-functions",
  transform(code, file) {
    const language = file.match(/\.[cm]?([jt]s)$/)?.[1];
    if (!language || !isPluginSource(file) || !code.includes("async")) return null;
    let program;
    try {
      program = this.parse(code, { lang: language });
    } catch {
      // The bundler shows the mistake with its line.
      return null;
    }
    const edits = [...nodesOf(program)]
      .filter(([node]) => node.async && !node.generator && node.body)
      .flatMap(([node, parent]) => editsFor(code, node, parent));
    // From the end, so that the other places stay valid.
    for (const { at, removed, text } of edits.sort((a, b) => b.at - a.at || b.removed - a.removed)) {
      code = code.slice(0, at) + text + code.slice(at + removed);
    }
    return { code, map: null };
  },
});

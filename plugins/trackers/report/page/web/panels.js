// Images, histograms, tables and texts.

function histogramChart({ edges, counts }, { run }) {
  const canvas = element("canvas", {});
  // Draws the bars, and gives the index of the one under the pointer.
  const draw = (pointer) => {
    const { ctx, x, y, bottom } = axes(canvas, extent(edges), [0, Math.max(1, extent(counts)[1])]);
    const under = counts.findIndex(
      (_, i) => x(edges[i]) <= pointer?.x && pointer.x < x(edges[i + 1]),
    );
    ctx.fillStyle = run.color;
    counts.forEach((count, i) => {
      ctx.globalAlpha = i === under ? 0.6 : 1;
      const width = Math.max(1, x(edges[i + 1]) - x(edges[i]) - 0.5);
      ctx.fillRect(x(edges[i]), y(count), width, bottom - y(count));
    });
    return under;
  };
  const describe = (i) => `${number(edges[i])} to ${number(edges[i + 1])}: ${number(counts[i])}`;
  return Object.assign(canvas, {
    redraw: draw,
    onpointermove: (event) => {
      const under = draw(pointerOn(canvas, event));
      showTip(under < 0 ? [] : [describe(under)], event);
    },
    onpointerleave: () => {
      draw();
      showTip([]);
    },
  });
}

const PANEL_VIEWS = {
  image: (png, { name }) => element("img", { src: `data:image/png;base64,${png}`, alt: name }),
  histogram: histogramChart,
  table: ({ columns, rows }) => plainTable(columns, rows),
  text: (text) => element("pre", { className: "scroll" }, text),
};

// The latest version, with a slider for the earlier ones.
function panelCard(panel) {
  const { kind, name, versions, run } = panel;
  const owner = isComparison
    ? [element("div", { className: "legend" }, element("span", {}, swatch(run.color), run.name))]
    : [];
  if (!versions.length) return card(name, owner, faint("Too large for this page."));
  const [holder, caption] = [element("div", {}), element("span", {})];
  const last = versions.length - 1;
  const slider = element("input", { type: "range", max: last, value: last, hidden: last === 0 });
  slider.oninput = () => {
    const { step, value } = versions[slider.value];
    holder.replaceChildren(PANEL_VIEWS[kind](value, panel));
    caption.textContent = `step ${number(step)}`;
    if (holder.isConnected) redraw(holder);
  };
  slider.oninput();
  return card(name, owner, holder, element("label", {}, caption, slider));
}

// Those of one name stand side by side, in the order of their runs.
function panelCards(...kinds) {
  const panels = runs
    .filter(isShown)
    .flatMap((run) => run.panels.map((panel) => ({ ...panel, run })));
  return kinds
    .flatMap((kind) =>
      panels.filter((panel) => panel.kind === kind).sort((a, b) => compareText(a.name, b.name)),
    )
    .map((panel) => ({ names: [panel.name], make: () => panelCard(panel) }));
}

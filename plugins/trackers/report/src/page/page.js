// Builds the document from the run's data. Strings become text nodes, and never markup.

const { run, curves, panels } = JSON.parse(document.getElementById("data").textContent);
const CARDS_AT_FIRST = 48;
const RELOAD_SECONDS = 10;

// The controls live in the address, so they survive a reload.
const saved = new URLSearchParams(location.hash.slice(1));
const view = {
  filter: saved.get("filter") ?? "",
  log: saved.get("log") === "true",
  smoothing: Math.min(0.99, Number(saved.get("smoothing") ?? 0.6) || 0),
};

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

function swatch(index) {
  const node = element("span", { className: "swatch" });
  node.style.background = COLORS[index % COLORS.length];
  return node;
}

function table(columns, rows) {
  const row = (tag) => (cells) =>
    element("tr", {}, cells.map((cell) => element(tag, {}, cell === null ? "" : String(cell))));
  const body = element("table", {}, row("th")(columns), rows.map(row("td")));
  return element("div", { className: "scroll" }, body);
}

const tip = element("div", { id: "tip", hidden: true });

// A canvas that `draw` fills; given a pointer, `draw` returns the lines of the tooltip.
function chart(draw) {
  const canvas = element("canvas", { redraw: () => draw(canvas) });
  canvas.onpointermove = (event) => {
    const box = canvas.getBoundingClientRect();
    const lines = draw(canvas, { x: event.clientX - box.left, y: event.clientY - box.top });
    tip.replaceChildren(...lines.map((parts) => element("div", {}, parts)));
    tip.hidden = lines.length === 0;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  };
  canvas.onpointerleave = () => {
    tip.hidden = true;
    draw(canvas);
  };
  return canvas;
}

function redraw(within) {
  for (const canvas of within.querySelectorAll("canvas")) canvas.redraw();
}

function curveCard(group) {
  const canvas = chart((target, pointer) =>
    drawCurves(target, group, view, pointer).flatMap((point, i) =>
      point ? [[swatch(i), `${group[i].name}, step ${number(point[0])}: ${number(point[1])}`]] : [],
    ),
  );
  const legend = group.map(({ name, last, gaps: [, count] }, i) => {
    const warning = count ? [element("span", { className: "bad" }, ` (${count} not finite)`)] : [];
    return element("span", {}, swatch(i), `${name} `, element("b", {}, number(last)), warning);
  });
  return [canvas, element("div", { className: "legend" }, legend)];
}

const SHOW = {
  images: (png, name) => element("img", { src: `data:image/png;base64,${png}`, alt: name }),
  histograms: (histogram) =>
    chart((canvas, pointer) => {
      const { edges, counts } = histogram;
      const i = drawHistogram(canvas, histogram, pointer);
      return i < 0 ? [] : [`${number(edges[i])} to ${number(edges[i + 1])}: ${number(counts[i])}`];
    }),
  tables: ({ columns, rows }) => table(columns, rows),
  texts: (text) => element("pre", { className: "scroll" }, text),
};

// The latest version, with a slider for the earlier ones.
function panelCard({ kind, name, versions }) {
  if (!versions.length) return element("p", { className: "faint" }, "Too large for this page.");
  const [holder, caption] = [element("div", {}), element("span", {})];
  const last = versions.length - 1;
  const slider = element("input", { type: "range", max: last, value: last, hidden: last === 0 });
  slider.oninput = () => {
    const { step, value } = versions[slider.value];
    holder.replaceChildren(SHOW[kind](value, name));
    caption.textContent = `step ${number(step)}`;
    if (holder.isConnected) redraw(holder);
  };
  slider.oninput();
  return [holder, element("label", {}, caption, slider)];
}

function section(title, cards) {
  const filter = view.filter.toLowerCase();
  const wanted = cards.filter((card) => card.names.some((n) => n.toLowerCase().includes(filter)));
  const grid = element("div", { className: "grid" });
  const more = element("button", {}, "Show more");
  more.onclick = () => {
    const from = grid.children.length;
    for (const { title, body } of wanted.slice(from, from + CARDS_AT_FIRST)) {
      grid.append(element("div", { className: "card" }, element("h3", {}, title), body()));
    }
    more.hidden = grid.children.length === wanted.length;
    if (grid.isConnected) redraw(grid);
  };
  more.onclick();
  return element("section", { hidden: !wanted.length }, element("h2", {}, title), grid, more);
}

// Training, validation and test values of one metric share a chart, and those charts come first.
function curveCards() {
  const groups = new Map();
  for (const curve of curves) {
    const title = curve.name.match(/^(?:train|val|test)\/(.+?)(?:_epoch)?$/s)?.[1] ?? curve.name;
    groups.set(title, [...(groups.get(title) ?? []), curve]);
  }
  const rank = ([title, group]) =>
    title === "loss" ? 0 : title !== group[0].name ? 1 : title.includes("/") ? 3 : 2;
  const byName = (a, b) => a.name.replace(/^test/, "~") > b.name.replace(/^test/, "~") ? 1 : -1;
  return [...groups]
    .sort((a, b) => rank(a) - rank(b))
    .map(([title, group]) => ({
      title,
      names: group.map((curve) => curve.name),
      body: () => curveCard(group.sort(byName)),
    }));
}

function listing(title, columns, entries) {
  const rows = entries.filter(([key]) => key.toLowerCase().includes(view.filter.toLowerCase()));
  const card = element("div", { className: "card" }, table(columns, rows));
  return element("section", { hidden: !rows.length }, element("h2", {}, title), card);
}

const main = element("main", {});

function showAll() {
  const cards = (...kinds) =>
    kinds
      .flatMap((kind) => panels.filter((panel) => panel.kind === kind))
      .map((panel) => ({ title: panel.name, names: [panel.name], body: () => panelCard(panel) }));
  const charts = curveCards();
  const isPerformance = (card) => card.title.startsWith("perf/");
  main.replaceChildren(
    section("Curves", charts.filter((card) => !isPerformance(card))),
    section("Images and histograms", cards("images", "histograms")),
    section("Tables and texts", cards("tables", "texts")),
    section("Performance", charts.filter(isPerformance)),
    listing("Artifacts", ["Name", "Bytes"], Object.entries(run.artifacts)),
    listing("Config", ["Setting", "Value"], Object.entries(run.config)),
  );
  redraw(main);
}

function control(key, properties, read, update = () => redraw(main)) {
  const input = element("input", { id: key, ...properties });
  input.oninput = () => {
    view[key] = read(input);
    history.replaceState(null, "", `#${new URLSearchParams(view)}`);
    update();
  };
  return input;
}

function header() {
  const { step, time } = run.last;
  const seconds = time - (run.began ?? time);
  const [unit, size] = seconds > 7200 ? ["h", 3600] : seconds > 120 ? ["min", 60] : ["s", 1];
  const facts = [`step ${number(step)}`, `${(seconds / size).toFixed(1)} ${unit}`];
  if (run.began !== null) facts.push(`last record ${new Date(time * 1000).toLocaleString()}`);
  return element(
    "header",
    {},
    element("h1", { title: run.id }, run.name),
    element("span", { className: `status ${run.status}` }, run.status),
    element("span", { className: "faint" }, facts.join(" · ")),
  );
}

function controls() {
  const search = { type: "search", placeholder: "Filter by name", value: view.filter };
  const box = { type: "checkbox", checked: view.log };
  const range = { type: "range", max: 0.99, step: 0.01, value: view.smoothing };
  return element(
    "nav",
    {},
    control("filter", search, (input) => input.value, showAll),
    element("label", {}, control("log", box, (input) => input.checked), "Log scale"),
    element("label", {}, "Smoothing", control("smoothing", range, (input) => Number(input.value))),
  );
}

// A running page reloads itself, once its reader has left it alone for a while.
function reloadWhenIdle() {
  let timer;
  const postpone = () => {
    clearTimeout(timer);
    timer = setTimeout(() => location.reload(), RELOAD_SECONDS * 1000);
  };
  for (const kind of ["pointermove", "keydown", "scroll"]) addEventListener(kind, postpone, true);
  postpone();
}

document.title = `${run.name} · Roundpen`;
document.body.append(header(), controls(), main, tip);
showAll();
addEventListener("resize", () => redraw(main));
if (run.status === "running") reloadWhenIdle();

// Lays out the page: its header, its controls and its sections.

const CARDS_AT_FIRST = 48;
const RELOAD_SECONDS = 10;

const main = element("main", {});
const resetButton = element("button", { id: "reset", onclick: resetZoom }, "Reset zoom");

// Changes the view, and shows the result.
function update(changes, show = redraw) {
  Object.assign(view, changes);
  resetButton.disabled = !view.zoom.length && !view.heights.length;
  saveView();
  show();
}

function card(title, ...content) {
  return element("div", { className: "card" }, element("h3", {}, title), ...content);
}

// Each of `cards` has the `names` that the filter looks at, and a function to `make` it.
function section(title, cards) {
  const wanted = cards.filter(({ names }) => names.some(passesFilter));
  const grid = element("div", { className: "grid" });
  const more = element("button", { className: "more" }, "Show more");
  more.onclick = () => {
    const from = grid.children.length;
    grid.append(...wanted.slice(from, from + CARDS_AT_FIRST).map(({ make }) => make()));
    more.hidden = grid.children.length === wanted.length;
    if (grid.isConnected) redraw(grid);
  };
  more.onclick();
  return element("section", { hidden: !wanted.length }, element("h2", {}, title), grid, more);
}

function listing(title, columns, allRows) {
  const rows = allRows.filter(([key]) => passesFilter(key));
  const table = element("div", { className: "card" }, plainTable(columns, rows));
  return element("section", { hidden: !rows.length }, element("h2", {}, title), table);
}

function showSections() {
  focusedRun = null;
  const charts = curveCards();
  const isPerformance = ({ names }) => names[0].startsWith("perf/");
  const artifacts = runs
    .filter(isShown)
    .flatMap((run) =>
      Object.entries(run.artifacts).map((row) => (isComparison ? [...row, run.name] : row)),
    );
  const shared = [...runs[0].config].filter(([key, text]) =>
    runs.every((run) => run.config.get(key) === text),
  );
  main.replaceChildren(
    section(
      "Curves",
      charts.filter((chart) => !isPerformance(chart)),
    ),
    section("Images and histograms", panelCards("image", "histogram")),
    section("Tables and texts", panelCards("table", "text")),
    section("Performance", charts.filter(isPerformance)),
    listing("Artifacts", ["Name", "Bytes", ...(isComparison ? ["Run"] : [])], artifacts),
    listing(isComparison ? "Settings that all runs share" : "Config", ["Setting", "Value"], shared),
  );
  redraw();
}

function showAll() {
  showTable();
  showSections();
}

function header(title) {
  if (isComparison) return element("header", {}, element("h1", {}, title));
  const [{ id, status, timeline }] = runs;
  const facts = [`step ${number(timeline.step)}`, duration(timeline.seconds)];
  const resumes = timeline.resumes.map(({ step }) => number(step));
  if (resumes.length) {
    facts.push(
      resumes.length > 3
        ? `resumed ${resumes.length} times`
        : `resumed at step ${resumes.join(" and ")}`,
    );
  }
  if (timeline.time !== null)
    facts.push(`last record ${new Date(timeline.time * 1000).toLocaleString()}`);
  return element(
    "header",
    {},
    element("h1", { title: id }, title),
    statusBadge(status),
    faint(facts.join(" · ")),
  );
}

// An input for one key of the view. `changes` reads it.
function control(id, properties, changes, show) {
  const input = element("input", { id, ...properties });
  input.oninput = () => update(changes(input), show);
  return input;
}

function axisChoice() {
  const choices = [...AXES.keys()].map((axis) => {
    const radio = { type: "radio", name: "axis", value: axis, checked: view.axis === axis };
    return element(
      "label",
      {},
      control(`axis-${axis}`, radio, () => ({ axis, zoom: [] })),
      axis,
    );
  });
  return element("div", { className: "choice", role: "radiogroup", ariaLabel: "X axis" }, choices);
}

function controls() {
  const search = { type: "search", placeholder: "Filter by name", value: view.filter };
  const box = { type: "checkbox", checked: view.log };
  const range = { type: "range", max: 0.99, step: 0.01, value: view.smoothing };
  const hint = faint("Drag to zoom");
  hint.title =
    "Ctrl and the wheel zoom too, Shift and the wheel move sideways, and a double click resets";
  return element(
    "nav",
    {},
    control("filter", search, ({ value }) => ({ filter: value }), showAll),
    element("div", {}, "X axis", axisChoice()),
    element(
      "label",
      {},
      control("log", box, ({ checked }) => ({ log: checked, heights: [] })),
      "Log scale",
    ),
    element(
      "label",
      {},
      "Smoothing",
      control("smoothing", range, ({ value }) => ({ smoothing: Number(value) })),
    ),
    element("div", {}, resetButton, hint),
  );
}

function tableSection() {
  const box = { type: "checkbox", checked: view.allMetrics };
  const all = control("all-metrics", box, ({ checked }) => ({ allMetrics: checked }), showTable);
  const showRuns = (title, hidden) =>
    element("button", { hidden: !isComparison, onclick: () => update({ hidden }, showAll) }, title);
  const bar = element(
    "div",
    { className: "bar" },
    element("h2", {}, isComparison ? "Runs" : "Results"),
    showRuns("Show all", []),
    showRuns(
      "Hide all",
      runs.map((run) => run.index),
    ),
    element("label", {}, all, "All metrics"),
  );
  return element("section", { hidden: !isComparison && !metrics.size }, bar, runsCard);
}

// A running page reloads itself, once its reader has left it alone for a while.
function reloadWhenIdle() {
  let timer;
  const postpone = () => {
    clearTimeout(timer);
    timer = setTimeout(() => location.reload(), RELOAD_SECONDS * 1000);
  };
  for (const kind of ["pointermove", "keydown", "scroll", "wheel"])
    addEventListener(kind, postpone, true);
  postpone();
}

const title = isComparison ? `${runs.length} runs` : runs[0].name;
document.title = `${title} · Roundpen`;
document.body.append(header(title), controls(), tableSection(), main, tip);
update({}, showAll);
addEventListener("resize", () => redraw());
matchMedia("(prefers-color-scheme: dark)").onchange = () => redraw();
if (runs.some((run) => run.status === "running")) reloadWhenIdle();

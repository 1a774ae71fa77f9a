// The runs, their metrics, and how the reader has chosen to see them.

const runs = JSON.parse(document.getElementById("data").textContent);
const isComparison = runs.length > 1;

const COLORS = [
  "#2f6fde",
  "#e8710a",
  "#1e9e6a",
  "#c2409b",
  "#7a5be0",
  "#9a8a12",
  "#12a5c4",
  "#d43f3f",
  "#8a6548",
  "#78838f",
];

function colorOf(index) {
  return COLORS[index] ?? `hsl(${(index * 137.5) % 360} 60% ${42 + (index % 3) * 8}%)`;
}

// Each metric's curves, one for each run that has it.
const metrics = new Map();

runs.forEach((run, index) => {
  Object.assign(run, { index, color: colorOf(index) });
  run.config = new Map(Object.entries(run.config));
  run.curveOf = new Map(run.curves.map((curve) => [curve.name, curve]));
  for (const curve of run.curves) {
    curve.run = run;
    if (!metrics.has(curve.name)) metrics.set(curve.name, []);
    metrics.get(curve.name).push(curve);
  }
});

// The epochs completed at a step, with the fraction of the current one. NaN if none has ended.
function epochAt({ epochs }, step) {
  if (epochs.length < 2) return epochs[0]?.[1] ?? NaN;
  let [low, high] = [0, epochs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (epochs[middle][0] <= step) low = middle;
    else high = middle;
  }
  const [[fromStep, from], [toStep, to]] = [epochs[low], epochs[high]];
  return from + ((step - fromStep) / (toStep - fromStep)) * (to - from);
}

const [TIME_UNIT, UNIT_SECONDS] = timeUnit(Math.max(...runs.map((run) => run.timeline.seconds)));

// For each x axis: where a point of a run lies on it.
const AXES = new Map([
  ["step", (_, { step }) => step],
  ["epoch", (run, { step }) => epochAt(run.timeline, step)],
  ["time", (_, { seconds }) => seconds / UNIT_SECONDS],
]);

const DEFAULT_VIEW = {
  filter: "",
  axis: "step",
  log: false,
  smoothing: 0.6,
  zoom: [], // The range of the x axis, on all charts.
  heights: [], // Pairs of a chart's title and the range of its y axis.
  wide: [], // The titles of enlarged charts.
  hidden: [], // The indices of runs that are switched off.
  sort: "", // The key of a column.
  descending: false,
  allMetrics: false,
  choices: [], // Pairs of a metric and "lowest", "highest" or "last".
};

// The view lives in the address, so it survives a reload and can be sent as a link.
const view = { ...DEFAULT_VIEW, ...savedView() };

function savedView() {
  const isRange = (range) => range?.length === 2 && range[0] < range[1];
  const isValid = new Map([
    ["axis", (axis) => AXES.has(axis)],
    ["smoothing", (weight) => weight >= 0 && weight < 1],
    ["zoom", isRange],
    ["heights", (pairs) => pairs.every((pair) => isRange(pair[1]))],
    ["choices", (pairs) => pairs.every((pair) => ["lowest", "highest", "last"].includes(pair[1]))],
  ]);
  const saved = {};
  for (const [key, text] of new URLSearchParams(location.hash.slice(1))) {
    try {
      const value = typeof DEFAULT_VIEW[key] === "string" ? text : JSON.parse(text);
      const hasType = value.constructor === DEFAULT_VIEW[key].constructor;
      if (hasType && (isValid.get(key)?.(value) ?? true)) saved[key] = value;
    } catch {
      // What was mistyped in the address keeps its default.
    }
  }
  return saved;
}

let saveTimer;

function saveView() {
  const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const changed = Object.entries(view)
    .map(([key, value]) => [key, asText(value)])
    .filter(([key, text]) => text !== asText(DEFAULT_VIEW[key]));
  // Browsers complain of an address that changes many times a second.
  clearTimeout(saveTimer);
  saveTimer = setTimeout(
    () => history.replaceState(null, "", `#${new URLSearchParams(changed)}`),
    200,
  );
}

// `list` with `item` in it or not.
function toggled(list, item, isIn) {
  return list.filter((other) => other !== item).concat(isIn ? [item] : []);
}

function isShown(run) {
  return !view.hidden.includes(run.index);
}

function passesFilter(name) {
  return name.toLowerCase().includes(view.filter.toLowerCase());
}

// A name such as `val/loss` or `eval_loss`, as the dataset and the quantity.
function splitName(name) {
  const [, dataset, quantity] =
    name.match(/^(train|val|valid|validation|eval|test)[/_](.+)$/s) ?? [];
  return { dataset, quantity: quantity?.replace(/(.)_(?:epoch|step)$/s, "$1") ?? name };
}

// The loss comes first, then what else is measured on a dataset, then plain names, then the rest.
function compareMetrics(a, b) {
  const key = (name) => {
    const { dataset, quantity } = splitName(name);
    const rank = quantity === "loss" ? 0 : dataset ? 1 : name.includes("/") ? 3 : 2;
    const order = dataset === "test" ? 2 : dataset && dataset !== "train" ? 1 : 0;
    return { rank, quantity, order };
  };
  const [left, right] = [key(a), key(b)];
  return (
    left.rank - right.rank ||
    compareText(left.quantity, right.quantity) ||
    left.order - right.order ||
    compareText(a, b)
  );
}

const compareText = new Intl.Collator("en", { numeric: true }).compare;
const metricNames = [...metrics.keys()].sort(compareMetrics);

// The table of runs: the settings in which they differ, and their best values.

const MAX_METRICS = 200;
const LOWER_IS_BETTER =
  /^(\w*loss(es)?|err|error|perplexity|ppl|nll|bp[bc]|mae|mape|r?mse|[cw]er|fid|ece|brier)\d*$/;
const HIGHER_IS_BETTER =
  /^(acc|accuracy|top|f1|f1score|auc|auroc|auprc|ap|map|precision|recall|m?iou|dice|r2|mcc|bleu|rouge\w*|psnr|ssim|ndcg|mrr|reward|return|score|pearson|spearman)\d*$/;

// The metrics that the runs' own hooks and schedulers follow, each with its "min" or "max".
const monitored = new Map(
  runs.flatMap(({ config }) =>
    [...config].flatMap(([key, metric]) => {
      const [, plugin] = key.match(/^((?:hook|scheduler)\.\d+)\.(?:config\.)?monitor$/) ?? [];
      const mode = plugin && config.get(`${plugin}.config.mode`);
      return mode ? [[metric, mode]] : [];
    }),
  ),
);

// Which value of a metric is its best: as the run monitors it, or else by the words of its name.
function guessChoice(name) {
  if (monitored.has(name)) return monitored.get(name) === "max" ? "highest" : "lowest";
  const words = name
    .replace(/([a-z])([A-Z][a-z])/g, "$1 $2")
    .toLowerCase()
    .split(/[^a-z0-9]+/);
  if (words.some((word) => ["scale", "std", "norm"].includes(word))) return "last";
  if (words.some((word) => LOWER_IS_BETTER.test(word))) return "lowest";
  return words.some((word) => HIGHER_IS_BETTER.test(word)) ? "highest" : "last";
}

function isHeldOut(name) {
  return ![undefined, "train"].includes(splitName(name).dataset);
}

// Results on validation and test data come first. Metrics such as `lr` are shown on request.
function tabledMetrics() {
  const names = metricNames.filter(passesFilter);
  const results = names.filter((name) => isHeldOut(name) || guessChoice(name) !== "last");
  const shown = view.allMetrics || view.filter || !results.length ? names : results;
  return shown.sort((a, b) => isHeldOut(b) - isHeldOut(a)).slice(0, MAX_METRICS);
}

const differingSettings = [...new Set(runs.flatMap((run) => [...run.config.keys()]))]
  .filter((key) => runs.some((run) => run.config.get(key) !== runs[0].config.get(key)))
  // The first column says which run it is, so its name and its folder would add nothing.
  .filter((key) => {
    const repeats = ({ config, name }) =>
      !config.has(key) ||
      (key === "name" ? config.get(key) === name : config.get(key).startsWith("/"));
    return !(["name", "out"].includes(key) && runs.every(repeats));
  })
  .sort(compareText);

// A column has a `key`, a `title`, and for each run a `cell` and the `value` that sorts it.
function factColumn(title, value, show) {
  const cell = (run) => element("td", {}, show(value(run), run));
  return { key: title, title, value, cell };
}

function nameColumn() {
  const cell = (run) => {
    const box = element("input", {
      type: "checkbox",
      checked: isShown(run),
      hidden: !isComparison,
    });
    box.onchange = () =>
      update({ hidden: toggled(view.hidden, run.index, !box.checked) }, showSections);
    const color = isComparison ? [swatch(run.color)] : [];
    const name = element("span", { className: "clipped" }, run.name);
    return element(
      "td",
      {},
      element("label", { title: `${run.name}\n${run.id}` }, box, color, name),
    );
  };
  return { key: "Run", title: "Run", value: (run) => run.name, cell };
}

function settingColumn(key) {
  const cell = ({ config }) => {
    const text = config.get(key);
    // Paths differ at their ends.
    const shown = /^\/.{32}/.test(text) ? `…${text.slice(-28)}` : text;
    const content =
      text === undefined ? faint("–") : element("div", { className: "clipped" }, shown);
    return element("td", { title: text ?? "Not set" }, content);
  };
  const value = ({ config }) => {
    const text = config.get(key);
    // A 64-bit seed has too many digits for a number, and sorts as a text does.
    const isNumber = text?.trim() && Number.isFinite(Number(text)) && !/^\d{16,}$/.test(text);
    return isNumber ? Number(text) : text;
  };
  return { key: `setting:${key}`, title: key, value, cell };
}

function metricColumn(name) {
  const choice = new Map(view.choices).get(name) ?? guessChoice(name);
  const pointOf = (run) => run.curveOf.get(name)?.[choice];
  const value = (run) => (Number.isFinite(pointOf(run)?.value) ? pointOf(run).value : undefined);
  const values = runs.map(value).filter((v) => v !== undefined);
  const best = { lowest: Math.min(...values), highest: Math.max(...values) }[choice];
  const cell = (run) => {
    const point = pointOf(run);
    if (!point) return element("td", {}, faint(run.curveOf.has(name) ? "not finite" : "–"));
    const className = values.length > 1 && point.value === best ? "best" : "";
    const title = `${point.value} at step ${number(point.step)}`;
    return element("td", { className, title }, number(point.value));
  };
  const options = ["lowest", "highest", "last"].map(
    (word) => new Option(word, word, false, word === choice),
  );
  const menu = element("select", { ariaLabel: `Which value of ${name}` }, options);
  menu.onchange = () =>
    update({ choices: [...new Map(view.choices).set(name, menu.value)] }, showTable);
  return {
    key: `metric:${name}`,
    title: name,
    value,
    cell,
    menu,
    startsDescending: choice === "highest",
  };
}

// Numbers come before texts, and runs without a value come last in both directions.
function sortedRuns(column) {
  const compare = (a, b) => {
    const [isNumber, isOtherNumber] = [typeof a === "number", typeof b === "number"];
    return isNumber && isOtherNumber ? a - b : isOtherNumber - isNumber || compareText(a, b);
  };
  return [...runs].sort((left, right) => {
    const [a, b] = [column?.value(left), column?.value(right)];
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return view.descending ? compare(b, a) : compare(a, b);
  });
}

function heading(column) {
  const isSorted = view.sort === column.key;
  // A long key may break after each of its parts.
  const parts = column.title.split(/(?<=\.)(?=\D)/).flatMap((part) => [element("wbr", {}), part]);
  const button = element("button", { title: "Sort by this column" }, parts.slice(1));
  button.dataset.key = column.key;
  const ariaSort = isSorted ? (view.descending ? "descending" : "ascending") : null;
  const onclick = ({ target }) => {
    if (target.closest("select")) return;
    const descending = isSorted ? !view.descending : Boolean(column.startsDescending);
    update({ sort: column.key, descending }, showTable);
    [...runsCard.querySelectorAll("th button")].find((b) => b.dataset.key === column.key).focus();
  };
  return element("th", { scope: "col", ariaSort, onclick }, button, column.menu ?? []);
}

function progressColumns() {
  const resumes = (count, { timeline }) => {
    const title = timeline.resumes.map(({ step }) => `At step ${number(step)}`).join("\n");
    return element("span", { title }, number(count));
  };
  return [
    factColumn("Status", (run) => run.status, statusBadge),
    factColumn(
      "Steps",
      (run) => run.timeline.step,
      (step) => number(step),
    ),
    factColumn("Time", (run) => run.timeline.seconds, duration),
    factColumn("Resumes", (run) => run.timeline.resumes.length, resumes),
  ].slice(0, runs.some((run) => run.timeline.resumes.length) ? 4 : 3);
}

const runsCard = element("div", { id: "runs", className: "card scroll" });

function showTable() {
  const groups = [
    ["", isComparison ? [nameColumn(), ...progressColumns()] : [nameColumn()]],
    ["Settings that differ", differingSettings.map(settingColumn)],
    ["Best values", tabledMetrics().map(metricColumn)],
  ].filter(([, columns]) => columns.length);
  const row = (cellOf) => {
    const cells = groups.flatMap(([, columns]) => {
      const own = columns.map(cellOf);
      own[0].classList.add("first");
      return own;
    });
    return element("tr", {}, cells);
  };
  const titles = groups.map(([title, { length }]) =>
    element("td", { colSpan: length, className: "first faint" }, title),
  );
  const head = element("thead", {}, element("tr", { className: "groups" }, titles), row(heading));
  const sorted = sortedRuns(
    groups.flatMap(([, columns]) => columns).find(({ key }) => key === view.sort),
  );
  const rows = sorted.map((run) =>
    focusOnHover(
      row((column) => column.cell(run)),
      run,
    ),
  );
  runsCard.replaceChildren(element("table", {}, head, element("tbody", {}, rows)));
}

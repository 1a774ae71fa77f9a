// Makes elements and formats numbers. Strings become text nodes, and never markup.

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

function faint(text) {
  return element("span", { className: "faint" }, text);
}

function swatch(color) {
  return element("span", { className: "swatch", style: `background: ${color}` });
}

function statusBadge(status) {
  return element("span", { className: `status ${status}` }, status);
}

function plainTable(columns, rows) {
  const row = (tag) => (cells) =>
    element(
      "tr",
      {},
      cells.map((cell) => element(tag, {}, cell === null ? "" : String(cell))),
    );
  const table = element("table", {}, row("th")(columns), rows.map(row("td")));
  return element("div", { className: "scroll" }, table);
}

const INTEGERS = new Intl.NumberFormat("en");

function number(value, digits = 5) {
  if (typeof value !== "number") return String(value);
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e15) return INTEGERS.format(value);
  const rounded = Number(value.toPrecision(digits));
  return size < 1e-3 || size >= 1e9 ? rounded.toExponential() : String(rounded);
}

// The unit that suits a span of time, and its seconds.
function timeUnit(seconds) {
  return seconds > 7200 ? ["h", 3600] : seconds > 120 ? ["min", 60] : ["s", 1];
}

function duration(seconds) {
  const [unit, size] = timeUnit(seconds);
  return `${(seconds / size).toFixed(seconds < 10 ? 2 : 1)} ${unit}`;
}

const tip = element("div", { id: "tip", hidden: true });

// Shows lines beside the pointer, or hides the tooltip if there are none.
function showTip(lines, event) {
  tip.replaceChildren(...lines.map((parts) => element("div", {}, parts)));
  tip.hidden = lines.length === 0;
  if (tip.hidden) return;
  const { clientX: x, clientY: y } = event;
  const fitsRight = x + tip.offsetWidth + 30 < innerWidth;
  tip.style.left = `${Math.max(0, fitsRight ? x + 14 : x - 14 - tip.offsetWidth)}px`;
  tip.style.top = `${Math.max(0, Math.min(y + 14, innerHeight - tip.offsetHeight - 4))}px`;
}

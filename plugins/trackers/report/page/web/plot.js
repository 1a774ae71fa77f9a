// Axes and lines on a canvas.

// Round values between two ends.
function ticks(low, high, { count = 5, minGap = 0 } = {}) {
  const rough = high / count - low / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(minGap, power * [1, 2, 5, 10].find((n) => n * power >= rough));
  const first = Math.ceil(low / gap);
  return Array.from({ length: count + 2 }, (_, i) => (first + i) * gap + 0).filter(
    (v) => v <= high,
  );
}

function logTicks(low, high) {
  if (high / low < 10) return ticks(low, high);
  const powers = ticks(Math.log10(low) - 0.5, Math.log10(high), { minGap: 1 }).map(
    (n) => 10 ** n,
  );
  const all = high / low < 100 ? powers.flatMap((p) => [0.3 * p, p, 3 * p]) : powers;
  return all.filter((v) => v >= low && v <= high);
}

function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (low > high) return [1, 2];
  const pad = low === high ? Math.abs(low) / 2 || 1 : 0;
  return [low - pad, Math.min(high + pad, Number.MAX_VALUE)];
}

// Maps values to pixels, and back with `invert`. Halving keeps the widest range finite.
function scale([low, high], [from, to], log) {
  const [forward, back] = log ? [Math.log, Math.exp] : [(v) => v / 2, (v) => v * 2];
  const [start, span] = [forward(low), forward(high) - forward(low)];
  const toPixel = (value) => from + ((forward(value) - start) / span) * (to - from);
  toPixel.invert = (pixel) => back(start + ((pixel - from) / (to - from)) * span);
  return toPixel;
}

// Clears a canvas and draws its grid. Gives the context, and where on it values lie.
function axes(canvas, xRange, yRange, { log = false, minXGap = 0, unit = "" } = {}) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const ctx = canvas.getContext("2d");
  const color = (name) => getComputedStyle(canvas).getPropertyValue(name);
  ctx.scale(devicePixelRatio, devicePixelRatio);
  ctx.font = "11px system-ui, sans-serif";
  ctx.fillStyle = color("--faint");
  ctx.strokeStyle = color("--rule");

  // With more digits than elsewhere, since ticks lie close together after a zoom.
  const label = (value) => number(Number(value.toPrecision(12)), 12);
  const yTicks = log ? logTicks(...yRange) : ticks(...yRange, { count: height > 300 ? 8 : 5 });
  const left = 8 + Math.max(20, ...yTicks.map((v) => ctx.measureText(label(v)).width));
  const [right, top, bottom] = [width - 8, 10, height - 22];
  const [x, y] = [scale(xRange, [left, right], false), scale(yRange, [bottom, top], log)];

  ctx.textAlign = "right";
  for (const value of yTicks) {
    ctx.strokeRect(left, Math.round(y(value)) + 0.5, right - left, 0);
    ctx.fillText(label(value), left - 6, y(value) + 4);
  }
  ctx.textAlign = "center";
  const count = Math.max(5, Math.round(width / 90));
  let free = 0;
  for (const value of ticks(...xRange, { count, minGap: minXGap })) {
    const text = label(value) + unit;
    const half = ctx.measureText(text).width / 2;
    const middle = Math.min(x(value), width - half);
    if (middle - half < free) continue;
    ctx.fillText(text, middle, height - 5);
    free = middle + half + 8;
  }
  return { ctx, x, y, left, right, top, bottom, color };
}

// Of the points in one column of pixels, only the first, the extremes and the last are drawn.
function line({ ctx, x, y, left, right }, points) {
  const columnOf = (point) => Math.round(Math.max(left - 5, Math.min(right + 5, x(point.x))));
  const lineTo = (point) => ctx.lineTo(x(point.x), y(point.value));
  ctx.beginPath();
  for (let first = 0, end = 0; first < points.length; first = end) {
    const column = columnOf(points[first]);
    let [low, high] = [first, first];
    for (; end < points.length && columnOf(points[end]) === column; end++) {
      if (points[end].value < points[low].value) low = end;
      if (points[end].value > points[high].value) high = end;
    }
    for (const index of new Set([first, Math.min(low, high), Math.max(low, high), end - 1])) {
      lineTo(points[index]);
    }
  }
  ctx.stroke();
}

function dot({ ctx, x, y }, point) {
  ctx.beginPath();
  ctx.arc(x(point.x), y(point.value), 2, 0, 2 * Math.PI);
  ctx.fill();
}

// A dashed line under a small triangle.
function resumeMark({ ctx, x, top, bottom }, place) {
  const at = Math.round(x(place)) + 0.5;
  ctx.fill(new Path2D(`M${at - 4} ${top - 8}h8l-4 7z`));
  ctx.save();
  ctx.lineWidth = 1;
  ctx.setLineDash([3, 3]);
  ctx.stroke(new Path2D(`M${at} ${top}V${bottom}`));
  ctx.restore();
}

// The pointer's place on a canvas.
function pointerOn(canvas, event) {
  const box = canvas.getBoundingClientRect();
  return { x: event.clientX - box.left, y: event.clientY - box.top };
}

function redraw(within = document) {
  for (const canvas of within.querySelectorAll("canvas")) canvas.redraw();
}

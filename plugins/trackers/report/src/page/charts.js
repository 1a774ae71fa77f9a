// Curves and histograms on a canvas.

const COLORS = ["#2f6fde", "#e8710a", "#1e9e6a", "#c2409b", "#7a5be0", "#9a8a12"];

function number(value) {
  if (typeof value !== "number") return String(value);
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e9) return value.toLocaleString("en");
  const rounded = Number(value.toPrecision(5));
  return size < 1e-3 || size >= 1e9 ? rounded.toExponential() : String(rounded);
}

function pairs(flat) {
  return Array.from({ length: flat.length / 2 }, (_, i) => [flat[2 * i], flat[2 * i + 1]]);
}

// A moving average whose early values are not pulled towards zero.
function smoothed(points, weight) {
  let total = 0;
  let share = 0;
  return points.map(([step, value]) => {
    total = total * weight + value * (1 - weight);
    share = share * weight + (1 - weight);
    return [step, total / share];
  });
}

// Round values between two ends.
function ticks(low, high, leastGap = 0) {
  const rough = high / 5 - low / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(leastGap, power * [1, 2, 5, 10].find((n) => n * power >= rough));
  const first = Math.ceil(low / gap);
  return Array.from({ length: 7 }, (_, i) => (first + i) * gap + 0).filter((v) => v <= high);
}

function logTicks(low, high) {
  if (high / low < 10) return ticks(low, high);
  const powers = ticks(Math.log10(low), Math.log10(high), 1).map((n) => 10 ** n);
  const all = high / low < 100 ? powers.flatMap((p) => [0.3 * p, p, 3 * p]) : powers;
  return all.filter((v) => v >= low && v <= high);
}

function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (low > high) return [1, 2];
  const pad = low === high ? Math.abs(low) / 2 || 1 : 0;
  return [low - pad, high + pad];
}

// Clears a canvas and draws its grid. Gives the context, and where on it values lie.
function axes(canvas, [x0, x1], [y0, y1], { log = false, leastXGap = 0 } = {}) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  const color = (name) => getComputedStyle(canvas).getPropertyValue(name);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.fillStyle = color("--faint");
  pen.strokeStyle = color("--rule");

  const yTicks = log ? logTicks(y0, y1) : ticks(y0, y1);
  const left = 8 + Math.max(20, ...yTicks.map((v) => pen.measureText(number(v)).width));
  const [right, top, bottom] = [width - 8, 8, height - 22];
  const scale = log ? Math.log : (v) => v / 2;
  const x = (v) => left + ((v - x0) / (x1 - x0)) * (right - left);
  const y = (v) => bottom - ((scale(v) - scale(y0)) / (scale(y1) - scale(y0))) * (bottom - top);

  pen.textAlign = "right";
  for (const value of yTicks) {
    pen.strokeRect(left, Math.round(y(value)) + 0.5, right - left, 0);
    pen.fillText(number(value), left - 6, y(value) + 4);
  }
  pen.textAlign = "center";
  let free = 0;
  for (const value of ticks(x0, x1, leastXGap)) {
    const half = pen.measureText(number(value)).width / 2;
    const middle = Math.min(x(value), width - half);
    if (middle - half < free) continue;
    pen.fillText(number(value), middle, height - 5);
    free = middle + half + 8;
  }
  return { pen, x, y, top, bottom, color };
}

function dot({ pen, x, y }, [step, value], radius) {
  pen.beginPath();
  pen.arc(x(step), y(value), radius, 0, 2 * Math.PI);
  pen.fill();
}

function line({ pen, x, y }, points, opacity) {
  pen.globalAlpha = opacity;
  pen.beginPath();
  for (const [step, value] of points) pen.lineTo(x(step), y(value));
  pen.stroke();
  pen.globalAlpha = 1;
}

// Draws curves, and marks the point of each that is nearest to `pointer`. Gives those points.
function drawCurves(canvas, curves, { log, smoothing }, pointer) {
  const shown = (flat) => pairs(flat).filter(([, value]) => !log || value > 0);
  const lines = curves.map((curve) => shown(curve.points));
  const gaps = curves.flatMap((curve) => curve.gaps[0]);
  const steps = extent(lines.flat().map(([step]) => step).concat(gaps));
  const values = extent(lines.flat().map(([, value]) => value));
  const plot = axes(canvas, steps, values, { log, leastXGap: 1 });
  const { pen, x, top, bottom } = plot;
  pen.fillStyle = plot.color("--bad");
  for (const step of gaps) pen.fillRect(x(step), top, 1, bottom - top);

  pen.lineWidth = 1.5;
  pen.lineJoin = "round";
  return lines.map((points, index) => {
    pen.strokeStyle = pen.fillStyle = COLORS[index % COLORS.length];
    const isSmoothed = smoothing > 0 && points.length > 40;
    line(plot, points, isSmoothed ? 0.25 : 1);
    const { means } = curves[index];
    if (isSmoothed) line(plot, smoothed(means.length ? shown(means) : points, smoothing), 1);
    if (points.length <= 40) for (const point of points) dot(plot, point, 2);
    if (!pointer || !points.length) return null;
    // Among points in one column of pixels, the pointer's height picks the spike or the floor.
    const distance = ([step, value]) =>
      Math.abs(x(step) - pointer.x) + Math.abs(plot.y(value) - pointer.y) / 50;
    const nearest = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    dot(plot, nearest, 4);
    return nearest;
  });
}

// Draws bars, and gives the index of the one under `pointer`.
function drawHistogram(canvas, { edges, counts }, pointer) {
  const { pen, x, y, bottom } = axes(canvas, extent(edges), [0, Math.max(1, extent(counts)[1])]);
  const under = counts.findIndex((_, i) => x(edges[i]) <= pointer?.x && pointer.x < x(edges[i + 1]));
  counts.forEach((count, i) => {
    pen.fillStyle = COLORS[i === under ? 1 : 0];
    const width = Math.max(1, x(edges[i + 1]) - x(edges[i]) - 0.5);
    pen.fillRect(x(edges[i]), y(count), width, bottom - y(count));
  });
  return under;
}


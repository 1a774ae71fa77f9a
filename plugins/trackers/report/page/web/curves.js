// Charts of scalars: their lines, tooltips, zoom and legends.

// A curve with no more points than this in view has a dot on each, and is not smoothed.
const FEW_POINTS = 40;
const TIP_LINES = 10;
// A drag of fewer pixels than these leaves that axis as it is.
const MIN_DRAG = { x: 6, y: 30 };

// The run whose row or legend is under the pointer.
let focusedRun = null;

function focusOnHover(node, run) {
  const focus = (target) => () => {
    focusedRun = target;
    // The pointer may sweep over many rows, so charts out of sight are left as they are.
    for (const canvas of document.querySelectorAll(".chart canvas")) {
      const { top, bottom } = canvas.getBoundingClientRect();
      if (canvas.hasFocus || (bottom > 0 && top < innerHeight)) canvas.redraw();
    }
  };
  if (isComparison) Object.assign(node, { onmouseenter: focus(run), onmouseleave: focus(null) });
  return node;
}

// The points of a flat list that the axes can show, each with its `x`.
function plottablePoints(run, flat) {
  const [points, xOf] = [[], AXES.get(view.axis)];
  for (let i = 0; i < flat.length; i += 3) {
    const point = { step: flat[i], seconds: flat[i + 1], value: flat[i + 2], x: 0 };
    point.x = xOf(run, point);
    if (!Number.isNaN(point.x) && (!view.log || point.value > 0)) points.push(point);
  }
  return points;
}

// An exponential moving average with bias correction.
function smoothed(points, weight) {
  let [total, share] = [0, 0];
  return points.map(({ x, value }) => {
    total = total * weight + value * (1 - weight);
    share = share * weight + (1 - weight);
    return { x, value: total / share };
  });
}

// What is drawn of a curve. It is kept until the view changes.
function traceOf(curve) {
  const key = [view.axis, view.log, view.smoothing].join();
  if (curve.trace?.key !== key) {
    const points = plottablePoints(curve.run, curve.points);
    const means = () => (curve.means.length ? plottablePoints(curve.run, curve.means) : points);
    const isSmoothed = view.smoothing > 0 && points.length > FEW_POINTS;
    curve.trace = { key, points, smooth: isSmoothed ? smoothed(means(), view.smoothing) : null };
  }
  return curve.trace;
}

// The places on the x axis of a run's resumes, or of its values that were not finite.
function marksOf(run, moments) {
  const marks = moments.map((moment) => ({ ...moment, x: AXES.get(view.axis)(run, moment) }));
  return marks.filter(({ x }) => !Number.isNaN(x));
}

function zoomTo(range) {
  // Beyond this, ticks would run out of digits.
  if (range[1] - range[0] > Math.abs(range[1]) * 1e-9) update({ zoom: range });
}

function resetZoom() {
  update({ zoom: [], heights: [] });
}

class CurveChart {
  // Each of `series` has a `curve`, a `label` and a `color`.
  constructor(title, series) {
    Object.assign(this, { title, series });
    this.canvas = element("canvas", { role: "img", ariaLabel: title, redraw: () => this.draw() });
    // Dots and the selection lie over the canvas, so the pointer never causes a redraw.
    this.overlay = element("div", { className: "overlay" });
    this.node = element("div", { className: "chart" }, this.canvas, this.overlay);
    Object.assign(this.canvas, {
      onpointerdown: (event) => this.beginDrag(event),
      onpointermove: (event) => (this.dragStart ? this.showSelection(event) : this.hover(event)),
      onpointerup: (event) => this.endDrag(event),
      onpointercancel: () => this.leave(),
      onpointerleave: () => this.leave(),
      ondblclick: resetZoom,
    });
    this.canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  draw() {
    const traces = this.series.map((series) => {
      const { run, nonFinite } = series.curve;
      const [resumes, faults] = [run.timeline.resumes, nonFinite.first].map((m) => marksOf(run, m));
      return { ...series, ...traceOf(series.curve), run, resumes, faults };
    });
    const places = traces.flatMap(({ points, faults }) => points.concat(faults).map(({ x }) => x));
    const [low, high] = view.zoom.length ? view.zoom : extent(places);
    const isInside = ({ x }) => x >= low && x <= high;
    for (const trace of traces) {
      trace.inside = trace.points.filter(isInside);
      [trace.resumes, trace.faults] = [
        trace.resumes.filter(isInside),
        trace.faults.filter(isInside),
      ];
    }
    // A sparse curve also needs the neighbours to which its line leads.
    const values = traces.flatMap(({ points, inside }) => {
      const next = points.findIndex(({ x }) => x > high);
      const ends = [points.findLast(({ x }) => x < low), points[next]];
      const crosses = inside.length > 0 || ends.every(Boolean);
      const neighbours = inside.length < 2 && crosses ? ends.filter(Boolean) : [];
      return inside.concat(neighbours).map(({ value }) => value);
    });
    const plot = axes(
      this.canvas,
      [low, high],
      new Map(view.heights).get(this.title) ?? extent(values),
      {
        log: view.log,
        minXGap: view.axis === "step" ? 1 : 0,
        unit: view.axis === "time" ? ` ${TIME_UNIT}` : "",
      },
    );
    Object.assign(this, { traces, plot });
    this.overlay.replaceChildren();
    const isFocused = ({ run }) => run === focusedRun;
    const hasFocus = (this.canvas.hasFocus = traces.some(isFocused));
    for (const trace of traces) trace.opacity = hasFocus && !isFocused(trace) ? 0.15 : 1;
    if (!values.length && !traces.some(({ faults }) => faults.length)) return this.sayWhyEmpty();
    this.drawMarks();
    for (const trace of [...traces].sort((a, b) => isFocused(a) - isFocused(b)))
      this.drawTrace(trace);
  }

  sayWhyEmpty() {
    const { ctx, left, right, top, bottom } = this.plot;
    const lacksEpochs = this.traces.every(({ run }) => !run.timeline.epochs.length);
    const why = view.axis === "epoch" && lacksEpochs ? "No epoch has ended" : "No values to show";
    ctx.clearRect(0, 0, this.canvas.clientWidth, this.canvas.clientHeight);
    ctx.fillText(why, (left + right) / 2, (top + bottom) / 2);
  }

  drawMarks() {
    const { ctx, x, top, bottom, color } = this.plot;
    for (const { run, resumes, faults, opacity } of this.traces) {
      ctx.globalAlpha = opacity;
      ctx.fillStyle = color("--bad");
      for (const fault of faults) ctx.fillRect(x(fault.x), top, 1, bottom - top);
      ctx.strokeStyle = ctx.fillStyle = isComparison ? run.color : color("--faint");
      for (const resume of resumes) resumeMark(this.plot, resume.x);
    }
  }

  drawTrace({ color, points, smooth, inside, opacity }) {
    const { ctx, left, right, top, bottom } = this.plot;
    ctx.save();
    ctx.clip(new Path2D(`M${left - 3} ${top - 3}H${right + 3}V${bottom + 3}H${left - 3}z`));
    Object.assign(ctx, { strokeStyle: color, fillStyle: color, lineWidth: 1.5, lineJoin: "round" });
    ctx.globalAlpha = opacity * (smooth ? 0.25 : 1);
    line(this.plot, points);
    if (inside.length <= FEW_POINTS) for (const point of inside) dot(this.plot, point);
    ctx.globalAlpha = opacity;
    if (smooth) line(this.plot, smooth);
    ctx.restore();
  }

  hover(event) {
    const [pointer, { x, y, top, bottom }] = [pointerOn(this.canvas, event), this.plot];
    // Among points in one column of pixels, the pointer's height picks the spike or the floor.
    const distance = (point) =>
      Math.abs(x(point.x) - pointer.x) + Math.abs(y(point.value) - pointer.y) / 50;
    const nearest = (points) => points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const found = this.traces
      .filter(({ inside }) => inside.length)
      .map((trace) => ({ ...trace, point: nearest(trace.inside) }))
      .sort((a, b) => distance(a.point) - distance(b.point))
      .slice(0, TIP_LINES)
      .sort((a, b) => b.point.value - a.point.value);
    const dots = found
      .filter(({ point }) => y(point.value) >= top - 1 && y(point.value) <= bottom + 1)
      .map(({ point, color }) => {
        const style = `left: ${x(point.x)}px; top: ${y(point.value)}px; background: ${color}`;
        return element("span", { className: "dot", style });
      });
    this.overlay.replaceChildren(...dots);

    const place = (point) => {
      const more = { epoch: `epoch ${number(point.x, 4)}, `, time: `${duration(point.seconds)}, ` };
      return `${more[view.axis] ?? ""}step ${number(point.step)}`;
    };
    const values = found.map(({ color, label, point }) => [
      swatch(color),
      `${label}, ${place(point)}: `,
      element("b", {}, number(point.value)),
    ]);
    const resumes = this.traces.flatMap(({ run, resumes }) =>
      resumes
        .filter((resume) => Math.abs(x(resume.x) - pointer.x) < 6)
        .map((resume) => `▾ ${run.name} resumed at ${place(resume)}`),
    );
    showTip([...values, ...new Set(resumes)], event);
  }

  leave() {
    this.dragStart = null;
    this.overlay.replaceChildren();
    showTip([]);
  }

  beginDrag(event) {
    if (event.button !== 0) return;
    this.dragStart = pointerOn(this.canvas, event);
    this.canvas.setPointerCapture(event.pointerId);
  }

  // The pixels that a drag covers on each axis, or null where it is too short to count.
  selection(event) {
    const [end, { left, right, top, bottom }] = [pointerOn(this.canvas, event), this.plot];
    const span = (axis, low, high) => {
      const ends = [this.dragStart[axis], end[axis]].map((v) => Math.max(low, Math.min(high, v)));
      return Math.abs(ends[1] - ends[0]) < MIN_DRAG[axis] ? null : ends.sort((a, b) => a - b);
    };
    return { across: span("x", left, right), down: span("y", top, bottom) };
  }

  showSelection(event) {
    const { across, down } = this.selection(event);
    const [left, right] = across ?? [this.plot.left, this.plot.right];
    const [top, bottom] = down ?? [this.plot.top, this.plot.bottom];
    const style = `left: ${left}px; top: ${top}px; width: ${right - left}px; height: ${bottom - top}px`;
    const box = element("div", { className: "selection", style, hidden: !across && !down });
    this.overlay.replaceChildren(box);
    showTip([]);
  }

  endDrag(event) {
    if (!this.dragStart) return;
    const [{ across, down }, { x, y }] = [this.selection(event), this.plot];
    this.dragStart = null;
    if (down) {
      const range = down.map(y.invert).reverse();
      update({ heights: [...new Map(view.heights).set(this.title, range)] });
    }
    if (across) zoomTo(across.map(x.invert));
  }

  // The plain wheel scrolls the page. A pinch on a touchpad arrives as the wheel with Ctrl.
  wheel(event) {
    if (!event.ctrlKey && !event.metaKey && !event.shiftKey) return;
    event.preventDefault();
    const { x, left, right } = this.plot;
    const turn = Math.max(-100, Math.min(100, event.deltaY || event.deltaX));
    const centre = pointerOn(this.canvas, event).x;
    const move = (edge) =>
      event.shiftKey ? edge + turn / 2 : centre + (edge - centre) * Math.exp(turn / 300);
    zoomTo([left, right].map(move).map(x.invert));
  }
}

function legendEntry({ curve: { run, last, nonFinite }, label, color }) {
  const parts = [swatch(color), `${label} `, element("b", {}, number(last.value))];
  if (nonFinite.count) {
    parts.push(element("span", { className: "bad" }, ` (${number(nonFinite.count)} not finite)`));
  }
  return focusOnHover(
    element("span", { title: `The last value, at step ${last.step}` }, parts),
    run,
  );
}

function curveCard(title, series) {
  const button = element("button", { className: "enlarge", title: "Enlarge or shrink" }, "⤢");
  const legend = element("div", { className: "legend" }, series.map(legendEntry));
  const node = card([title, button], new CurveChart(title, series).node, legend);
  node.classList.toggle("wide", view.wide.includes(title));
  button.onclick = () => update({ wide: toggled(view.wide, title, node.classList.toggle("wide")) });
  return node;
}

// With several runs, each metric has a chart and each run a color. With one, the training,
// validation and test values of a quantity share a chart.
function curveCards() {
  const charts = new Map();
  for (const curve of metricNames.flatMap((name) => metrics.get(name))) {
    if (!isShown(curve.run)) continue;
    const title = isComparison ? curve.name : splitName(curve.name).quantity;
    if (!charts.has(title)) charts.set(title, []);
    const series = charts.get(title);
    const { name: label, color } = isComparison
      ? curve.run
      : { ...curve, color: colorOf(series.length) };
    series.push({ curve, label, color });
  }
  // A chart with one point for each run says no more than the table, so it comes last.
  const isSparse = ([, series]) => series.every(({ curve }) => curve.points.length <= 3);
  return [...charts]
    .sort((a, b) => isSparse(a) - isSparse(b))
    .map(([title, series]) => ({
      names: series.map(({ curve }) => curve.name),
      make: () => curveCard(title, series),
    }));
}

import * as files from "./files.js";
import { WHOLE, host, refuse, requireStart } from "./host.js";

export function allTrackers() {
  requireStart("the tracker handle");
  return new TrackerHandle();
}

export class TrackerHandle {
  #log(kind, details, isValid = true) {
    if (!isValid) refuse(`the ${kind} "${details.name}" is malformed`);
    if (this.isActive()) host().tracked.push({ kind, step: host().inner.step ?? 0, ...details });
  }

  named(name) {
    return this.names().includes(name) ? this : refuse(`no tracker "${name}"; this run has csv`);
  }
  names() {
    return ["csv"];
  }
  isActive() {
    return host().run.rank === 0;
  }
  runId() {
    return host().run.id;
  }
  runFolder() {
    return host().run.folder;
  }
  logScalars(values) {
    this.#log("scalars", { values: Object.fromEntries(values) });
  }
  logConfig(values) {
    this.#log("config", { values: JSON.parse(values) });
  }
  logText(name, text) {
    this.#log("text", { name, text });
  }
  logImage(name, width, height, channels, file) {
    const isValid = [1, 3, 4].includes(channels) && file.length === width * height * channels;
    this.#log("image", { name, width, height, channels, file }, isValid);
  }
  logHistogram(name, edges, counts, sum, sum_of_squares) {
    const isRising = edges.every((edge, index) => index === 0 || edges[index - 1] <= edge);
    const lists = { edges: [...edges], counts: Array.from(counts, Number) };
    const isValid = isRising && edges.length === counts.length + 1;
    this.#log("histogram", { name, ...lists, sum, sum_of_squares }, isValid);
  }
  logTable(name, columns, json) {
    const rows = JSON.parse(json);
    const isValid = rows.every((row) => row.length === columns.length);
    this.#log("table", { name, columns, rows }, isValid);
  }
  logArtifact(name, file) {
    this.#log("artifact", { name, file });
  }
  logArtifactFile(name, path) {
    this.logArtifact(name, files.read(path, ...WHOLE));
  }
}

import { bytesOf } from "../plugin.js";
import { refuse } from "./host.js";
import { checkGrant } from "./system.js";

const countOf = (value) => (value === undefined ? undefined : BigInt(value));

export class Event {
  outcome = { requests: [], reports: {}, keep: undefined, frozen: {}, added: {} };
  #event;
  #declared;

  constructor(event, declared) {
    const defaults = { step: 0, epoch: 0, metrics: {}, numbers: {}, texts: {}, tensors: {}, lr: 0.1 };
    [this.#event, this.#declared] = [{ ...defaults, ...event }, declared];
  }

  #family(family) {
    checkGrant("tensors", "");
    return this.#event.tensors[family] ?? {};
  }

  name() {
    return this.#event.kind;
  }
  step() {
    return BigInt(this.#event.step);
  }
  epoch() {
    return BigInt(this.#event.epoch);
  }
  progress(counter) {
    const { step, epoch, numbers } = this.#event;
    return countOf({ step, epoch, ...numbers }[counter]);
  }
  number(key) {
    return countOf(this.#event.numbers[key]);
  }
  text(key) {
    return this.#event.texts[key];
  }
  metric(name) {
    return this.#event.metrics[name];
  }
  metrics() {
    return Object.entries(this.#event.metrics);
  }
  rates(key) {
    return key === "lr" ? [["default", this.#event.lr]] : [];
  }
  gradientNorm() {
    return this.#event.gradientNorm;
  }
  tensors(family) {
    return Object.entries(this.#family(family)).map(([name, { shape }]) => ({ name, shape }));
  }
  readTensor(family, name, first, count) {
    const { dtype, shape, values } = this.#family(family)[name] ?? refuse(`no ${family} "${name}"`);
    const part = Float64Array.from(values).slice(Number(first), Number(first + count));
    return { dtype: dtype ?? "float32", shape, values: part };
  }
  request(name) {
    if (!this.#declared.includes(name)) {
      throw new Error(`${name} is not declared for ${this.name()} in subscriptions`);
    }
    if (!this.outcome.requests.includes(name)) this.outcome.requests.push(name);
  }
  report(name, value, weight) {
    this.request("report");
    if (!(weight >= 0 && weight < Infinity)) throw new Error(`${name} has the weight ${weight}`);
    this.outcome.reports[name] = { value, weight };
  }
  keep(checkpoints) {
    this.request("keep");
    this.outcome.keep = [...checkpoints];
  }
  setFrozen(group, frozen) {
    this.request("freeze");
    this.outcome.frozen[group] = frozen;
  }
  frozenGroups() {
    return this.#event.frozen ?? [];
  }
  addToSum(name, values) {
    const earlier = this.outcome.added[name] ?? Array(values.length).fill(0);
    if (earlier.length !== values.length) throw new Error(`the sum "${name}" has another length`);
    this.outcome.added[name] = earlier.map((sum, index) => sum + values[index]);
  }
  sum(name) {
    this.request("sum");
    const sum = this.#event.sums?.[name];
    return sum && Float64Array.from(sum);
  }
  checkpointFiles(checkpoint) {
    checkGrant("checkpoints", "");
    if (checkpoint !== this.text("checkpoint")) refuse(`cannot open the checkpoint ${checkpoint}`);
    const files = Object.entries(this.#event.checkpointFiles ?? {});
    return files.map(([path, content]) => [path, BigInt(bytesOf(content).length)]);
  }
  readCheckpoint(checkpoint, file, offset, count) {
    if (!new Map(this.checkpointFiles(checkpoint)).has(file)) refuse(`cannot open ${file}`);
    return bytesOf(this.#event.checkpointFiles[file]).slice(Number(offset), Number(offset + count));
  }
}

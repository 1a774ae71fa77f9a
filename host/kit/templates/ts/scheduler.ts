import { type Group, Scheduler } from "./roundpen-sdk/scheduler.js";

export default class Halve extends Scheduler<{ every: number }> {
  static summary = "Halves the rate every few steps.";
  static settings = { every: { type: "integer", default: 100, doc: "Steps between two cuts" } };

  state = { steps: 0 };

  configure() {
    const { every } = this.settings;
    if (every < 1) throw new Error(`every is ${every}; give 1 or more`);
  }

  step(metric: number | undefined, groups: Group[]) {
    this.state.steps += 1;
    if (this.state.steps % this.settings.every === 0) {
      for (const group of groups) group.lr /= 2;
    }
  }
}

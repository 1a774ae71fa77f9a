import { Hook } from "./roundpen-sdk/hook.js";

export default class LowestLoss extends Hook {
  static summary = "Reports the lowest loss so far, and stops the run once it is below a goal.";
  static settings = { goal: { type: "number", optional: true, doc: "The loss at which to stop" } };

  state = { lowest: Infinity };

  subscriptions() {
    return { "batch-end": ["report", "stop"] };
  }

  onEvent(event) {
    const loss = event.metric("train/loss");
    if (!Number.isFinite(loss)) return;
    this.state.lowest = Math.min(this.state.lowest, loss);
    event.report("train/lowest_loss", this.state.lowest);
    if (this.state.lowest < (this.settings.goal ?? -Infinity)) event.request("stop");
  }
}

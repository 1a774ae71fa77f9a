import { type Event, Hook, type Subscriptions } from "./roundpen-sdk/hook.js";

export default class LowestLoss extends Hook<{ goal?: number }> {
  static summary = "Reports the lowest loss so far, and stops the run once it is below a goal.";
  static settings = { goal: { type: "number", optional: true, doc: "The loss at which to stop" } };

  state = { lowest: Infinity };

  subscriptions(): Subscriptions {
    return { "batch-end": ["report", "stop"] };
  }

  onEvent(event: Event) {
    const loss = event.metric("train/loss");
    if (loss === undefined || !Number.isFinite(loss)) return;
    this.state.lowest = Math.min(this.state.lowest, loss);
    event.report("train/lowest_loss", this.state.lowest);
    if (this.state.lowest < (this.settings.goal ?? -Infinity)) event.request("stop");
  }
}

import math

from roundpen_sdk import Event, Hook, export, setting


@export
class LowestLoss(Hook):
    """Reports the lowest loss so far, and stops the run once it is below a goal."""

    goal: float | None = setting("The loss at which to stop", default=None)

    def configure(self) -> None:
        self.state = math.inf

    def subscriptions(self) -> dict[str, list[str]]:
        return {"batch-end": ["report", "stop"]}

    def on_event(self, event: Event) -> None:
        loss = event.metric("train/loss")
        if loss is None or not math.isfinite(loss):
            return
        self.state = min(self.state, loss)
        event.report("train/lowest_loss", self.state)
        if self.goal is not None and self.state < self.goal:
            event.request("stop")

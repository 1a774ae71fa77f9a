"""Learning-rate schedulers."""

from dataclasses import dataclass
from typing import ClassVar

from ._plugin import Plugin


@dataclass(frozen=True)
class Plan:
    """How long the run is expected to be; None where it has no known end."""

    scheduler_steps: int | None
    updates: int | None
    updates_per_epoch: int | None


@dataclass
class Group:
    """A parameter group. Its `values` are `lr` and `momentum` (SGD's, or Adam's first beta)."""

    name: str
    values: dict[str, float]

    @property
    def lr(self) -> float:
        """The learning rate."""
        return self.values["lr"]

    @lr.setter
    def lr(self, lr: float) -> None:
        self.values["lr"] = lr

    @property
    def momentum(self) -> float | None:
        """The momentum, where the optimizer has one."""
        return self.values.get("momentum")

    @momentum.setter
    def momentum(self, momentum: float) -> None:
        self.values["momentum"] = momentum


class Scheduler(Plugin):
    """Sets the learning rates of one optimizer, by changing its parameter groups.

    It has a frozen clock, seeded randomness, no files and no grants. An exception ends the run.
    """

    all_values: ClassVar[bool] = False
    """Has the groups' `values` show `weight_decay` and the run file's `[values]` too."""

    def default_monitor(self) -> str | None:
        """The metric to follow where the run file names no `monitor`.

        With a `val/` metric, the default `interval` is "validation".
        """
        return None

    def start(self, plan: Plan, groups: list[Group]) -> None:
        """Called once, also on resume, with the run file's values. Sets the first update's."""

    def resume(self, groups: list[Group]) -> None:
        """Called after the state is restored, with the checkpoint's values."""

    def step(self, metric: float | None, groups: list[Group]) -> None:
        """Moves one step, on every rank. `metric` is the monitored value, if there is one."""

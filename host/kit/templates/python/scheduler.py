from roundpen_sdk import Group, Scheduler, export, setting


@export
class Halve(Scheduler):
    """Halves the rate every few steps."""

    every: int = setting("Steps between two cuts", default=100)

    def configure(self) -> None:
        if self.every < 1:
            raise ValueError(f"every is {self.every}; give 1 or more")
        self.state = 0

    def step(self, metric: float | None, groups: list[Group]) -> None:
        self.state += 1
        if self.state % self.every == 0:
            for group in groups:
                group.lr /= 2

"""The results of one workload, as JSON and as a Markdown table. It needs no PyTorch."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

TRAINERS = ["Roundpen", "Lightning", "Plain loop", "torch.compile"]


@dataclass
class Round:
    steps_per_second: float
    loss: float
    """The mean over the last logging interval."""


@dataclass
class TrainerResult:
    rounds: list[Round] = field(default_factory=list)
    status: str = "unfinished"
    """Or "measured", "failed", "not installed" or "not run"."""
    detail: str = ""

    def median_speed(self) -> float:
        return statistics.median(one.steps_per_second for one in self.rounds)


@dataclass
class Results:
    title: str
    device: str
    trainers: dict[str, TrainerResult]

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Results":
        trainers = {
            name: TrainerResult(**{**result, "rounds": [Round(**r) for r in result["rounds"]]})
            for name, result in saved["trainers"].items()
        }
        return cls(saved["title"], saved["device"], trainers)

    def save(self, path: Path) -> None:
        """Replaces the file in one step, since it is read while the benchmark runs."""
        temporary = path.with_suffix(".new")
        temporary.write_text(json.dumps(asdict(self)))
        temporary.replace(path)

    def losses_agree(self) -> bool:
        """Whether all did the same work. The margin is for kernels that round differently."""
        losses = [one.loss for result in self.trainers.values() for one in result.rounds]
        return all(math.isclose(loss, losses[0], rel_tol=0.05) for loss in losses)

    def markdown(self) -> str:
        lines = [f"{self.title}.", ""]
        if self.device == "cpu":
            lines += ["**The CPU stood in at tiny sizes, so these figures mean nothing.**", ""]
        lines += ["| Trainer | Steps a second | Range | Roundpen's speed over it | Loss | Status |"]
        lines += ["|---|---|---|---|---|---|"]
        lines += [f"| {name} | {' | '.join(self.cells(name))} |" for name in self.trainers]
        if not self.losses_agree():
            lines += [
                "",
                "**The losses differ by over 5%, so the trainers' work was not the same.**",
            ]
        for name, result in self.trainers.items():
            if result.status == "failed":
                lines += ["", f"{name} failed:", "", "````text", result.detail.strip(), "````"]
        return "\n".join(lines)

    def cells(self, name: str) -> list[str]:
        result, roundpen = self.trainers[name], self.trainers["Roundpen"]
        status = result.status
        if result.detail and status != "failed":
            status += f"; {result.detail}"
        if not result.rounds:
            return ["", "", "", "", status]
        speeds = [one.steps_per_second for one in result.rounds]
        return [
            f"{result.median_speed():,.1f}",
            f"{min(speeds):,.1f} to {max(speeds):,.1f}",
            f"{roundpen.median_speed() / result.median_speed():.2f}x" if roundpen.rounds else "",
            f"{result.rounds[-1].loss:.4f}",
            f"{status}; rounds: {len(speeds)}",
        ]

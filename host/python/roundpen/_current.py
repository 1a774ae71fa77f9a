"""Where the run is, for the model's and the dataset's own code."""

import dataclasses
import os

from roundpen._trackers import Trackers


@dataclasses.dataclass
class Current:
    """The run in this process. Outside a run it is at step 0, and its trackers take nothing."""

    rank: int = 0
    """This process's rank, from 0."""
    ranks: int = 1
    """How many ranks there are on all nodes."""
    step: int = 0
    """The updates made so far."""
    epoch: int = 0
    """The epoch, from 0."""
    batch: int = 0
    """The number of the batch in its epoch or evaluation, from 0."""
    samples: int = 0
    """This rank's samples in the batch. It is 0 for a stand-in, which counts for nothing."""
    trackers: Trackers = dataclasses.field(default_factory=Trackers)
    """The tracker handle, which works on every rank."""


_running: Current | None = None


def current() -> Current:
    """The step, the rank and the tracker handle of the run in this process."""
    if _running is not None:
        return _running
    return Current(int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1))


def set_current(running: Current | None) -> None:
    global _running
    _running = running

"""`roundpen.current`: the run's progress, for the code of models and datasets."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NoReturn

from roundpen._errors import RunError
from roundpen._trackers import Trackers


def _refuse_backward(*_: Any, **__: Any) -> NoReturn:
    raise RunError(
        "backward is for the training step of a model with automatic_optimization = False"
    )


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
    values: dict[str, float] = dataclasses.field(default_factory=dict)
    """The run file's `[values]`, as schedulers have set them for this step."""
    optimizers: list[Any] = dataclasses.field(default_factory=list)
    """In manual optimization: the optimizers, for the model to step."""
    schedulers: list[Any] = dataclasses.field(default_factory=list)
    """In manual optimization: torch's schedulers and then the plugins. Each has `step`."""
    backward: Callable[..., None] = _refuse_backward
    """In manual optimization: `backward(loss, weight=None)` takes the place of `loss.backward()`."""


_running: Current | None = None
_rank_and_world_size: tuple[int, int] | None = None


def current() -> Current:
    """The step, the rank and the tracker handle of the run in this process."""
    if _running is not None:
        return _running
    if _rank_and_world_size is not None:
        return Current(*_rank_and_world_size)
    return Current(int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1))


def set_place(rank: int, ranks: int) -> None:
    """Records the rank that a launcher gave this process, since srun and mpiexec set no `RANK`."""
    global _rank_and_world_size
    _rank_and_world_size = rank, ranks


def set_current(running: Current | None) -> None:
    global _running
    _running = running

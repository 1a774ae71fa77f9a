"""The tracker handle."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np

from roundpen._native import tracking
from roundpen._values import as_count, as_json, as_numbers, as_pixels, as_scalar

Count = SupportsIndex | None


class Steps:
    """Gives records their step and epoch. This base class takes those of the Trainer's loop."""

    def apply(self, handle: Any, step: Count, epoch: Count) -> Any:
        if step is not None or epoch is not None:
            raise ValueError("roundpen.Trainer logs at its own step and epoch; leave them out")
        return handle


class NamedSteps(Steps):
    """Takes the step and the epoch that the caller passes."""

    def apply(self, handle: Any, step: Count, epoch: Count, is_side_count: bool = False) -> Any:
        step = None if step is None else as_count(step, "step")
        return handle.at(step, None if epoch is None else as_count(epoch, "epoch"), is_side_count)


class Trackers:
    """Logs to the run's trackers.

    Every rank has the whole handle. Where no tracker runs, a call checks its arguments and does
    nothing else, so no code needs a rank check, and a mistake is the same ValueError on every rank.

    `step` and `epoch` are for `roundpen.track`, where each stays as it was if it is left out. Under
    `roundpen.Trainer` they are the loop's.
    """

    def __init__(self, handle: Any = None) -> None:
        self._native_handle = handle
        self._steps = NamedSteps() if handle is None else Steps()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy in another process belongs to no run.
        return Trackers, ()

    def __deepcopy__(self, _: Any) -> "Trackers":
        # A copy of a model that holds a handle logs to the same run.
        return self

    @property
    def _handle(self) -> Any:
        if self._native_handle is None:
            self._native_handle = tracking().Trackers()
        return self._native_handle

    def _at(self, step: Count, epoch: Count) -> Any:
        return self._steps.apply(self._handle, step, epoch)

    @property
    def run_id(self) -> str:
        """The run's id, which is the same on every rank."""
        return self._handle.run_id()

    @property
    def names(self) -> list[str]:
        """The names of the run's trackers."""
        return self._handle.names()

    @property
    def is_active(self) -> bool:
        """Whether records go anywhere. Where not, costly preparation can be skipped."""
        return self._handle.is_active()

    def named(self, name: str) -> "Trackers":
        """A handle for one tracker alone."""
        one = Trackers(self._handle.named(name))
        one._steps = self._steps
        return one

    def log_scalars(
        self, values: Mapping[str, SupportsFloat], step: Count = None, epoch: Count = None
    ) -> None:
        """Logs this rank's numbers, or arrays or tensors of one element."""
        self._at(step, epoch).log_scalars(as_scalars(values))

    def log_config(self, values: Any) -> None:
        """Adds to the run's settings, from a mapping, a dataclass or an `argparse.Namespace`."""
        text = as_json(values)
        if not text.startswith("{"):
            raise ValueError(f"the config is a {type(values).__name__}; give a dict")
        self._at(None, None).log_config(text)

    def log_text(self, name: str, text: str, step: Count = None, epoch: Count = None) -> None:
        self._at(step, epoch).log_text(name, text)

    def log_image(self, name: str, image: Any, step: Count = None, epoch: Count = None) -> None:
        """Logs a Pillow image, or an array or tensor of bytes or of numbers from 0 to 1.

        A tensor has its 1, 3 or 4 channels first, as in PyTorch, and an array has them last. Either
        may have them at the other end, or have none.
        """
        pixels = as_pixels(image, name)
        self._at(step, epoch).log_image(name, pixels.shape, pixels.tobytes())

    def log_histogram(
        self, name: str, values: Any, step: Count = None, epoch: Count = None, *, bins: int = 64
    ) -> None:
        """Logs the distribution of the finite numbers in an array or a tensor."""
        numbers = as_numbers(values, f'histogram "{name}"').astype(np.float64)
        numbers = numbers[np.isfinite(numbers)]
        counts, edges = np.histogram(numbers, bins)
        sums = numbers.sum(), np.square(numbers).sum()
        self._at(step, epoch).log_histogram(name, edges.tolist(), counts.tolist(), *sums)

    def log_table(
        self,
        name: str,
        columns: Iterable[str],
        rows: Iterable[Iterable[Any]],
        step: Count = None,
        epoch: Count = None,
    ) -> None:
        """Logs a table, whose cells are strings, numbers, booleans or None."""
        cells = as_json([list(row) for row in rows])
        self._at(step, epoch).log_table(name, [str(column) for column in columns], cells)

    def log_artifact(
        self, name: str, file: str | os.PathLike[str], step: Count = None, epoch: Count = None
    ) -> None:
        """Logs a copy of `file` under `name`, a relative path such as `plots/roc.svg`."""
        self._at(step, epoch).log_artifact(name, file)


def as_scalars(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    if not hasattr(values, "items"):
        raise ValueError(f'scalars are a dict such as {{"loss": 0.3}}, not {values!r}')
    return {
        name: value if type(value) is float else as_scalar(value, name)
        for name, value in values.items()
    }

"""Hooks, their events, and their handle for the run's trackers."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from . import _host
from ._host import call
from ._plugin import Plugin, Run
from .records import Histogram, Table

Family = Literal["input", "output", "weight", "gradient"]
Request = Literal["stop", "save", "validate", "end-epoch", "skip-update"]


@dataclass(frozen=True)
class Tensor:
    """Some or all of a tensor's elements in row-major order, with the shape of the whole."""

    dtype: str
    shape: list[int]
    values: list[float]


class Event:
    """One moment in the run. It lasts for one call of `on_event`."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.name: str = inner.name()
        """Which event this is, such as `batch-end`."""
        self.step: int = inner.step()
        """Updates so far. During `before-update` the coming one is not yet counted."""
        self.epoch: int = inner.epoch()
        """The current epoch, from 0."""

    @property
    def is_sanity(self) -> bool:
        """Whether this validation is the sanity pass, whose metrics count for nothing."""
        return self.number("sanity") == 1

    def progress(self, counter: str) -> int | None:
        """A counter, such as `validations` or `batches.epoch.completed`."""
        return self._inner.progress(counter)

    def number(self, key: Literal["batch", "set", "optimizer", "sanity"]) -> int | None:
        """A number that only some events have."""
        return self._inner.number(key)

    def text(self, key: Literal["checkpoint", "error", "set", "optimizer"]) -> str | None:
        """A text that only some events have."""
        return self._inner.text(key)

    def metric(self, name: str) -> float | None:
        """The latest value of a metric, the same on every rank."""
        return self._inner.metric(name)

    def metrics(self) -> dict[str, float]:
        """The latest value of every metric."""
        return dict(self._inner.metrics())

    def rates(self, key: str = "lr") -> dict[str, float]:
        """One value of the coming update, `lr` or `momentum`, for each parameter group."""
        return dict(self._inner.rates(key))

    def gradient_norm(self) -> float | None:
        """The 2-norm of all reduced gradients before clipping, during `before-update` alone."""
        return call(self._inner.gradient_norm)

    def shapes(self, family: Family) -> dict[str, list[int]]:
        """The tensors of one family. Needs `grant = { tensors = true }`."""
        return {info.name: list(info.shape) for info in call(self._inner.tensors, family)}

    def tensor(self, family: Family, name: str, first: int = 0, count: int = 2**62) -> Tensor:
        """Up to `count` elements from element `first`. Needs `grant = { tensors = true }`."""
        part = call(self._inner.read_tensor, family, name, first, count)
        return Tensor(part.dtype, list(part.shape), list(part.values))

    def request(self, name: Request) -> None:
        """Asks the host for something that the subscription declared."""
        self._inner.request(name)

    def report(self, name: str, value: float, weight: float = 1.0) -> None:
        """Reports a metric, averaged over ranks. The subscription must declare `report`."""
        self._inner.report(name, float(value), float(weight))

    def keep(self, checkpoints: Iterable[str]) -> None:
        """Names the checkpoints to spare. The subscription must declare `keep`."""
        self._inner.keep(list(checkpoints))


class Hook(Plugin):
    """Watches the loop on every rank, and asks the host for changes. An exception ends the run."""

    def subscriptions(self) -> Mapping[str, Sequence[str]]:
        """Each event that it wants, with the requests that it may make there."""
        return {"batch-end": []}

    def start(self, run: Run) -> None:
        """Called once on every rank, also on resume, before the state is restored."""

    def on_event(self, event: Event) -> None:
        """Called on every rank, for each subscribed event. Training waits for it."""


class Trackers:
    """Logs to trackers. Where none runs, calls check their arguments and do nothing else."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.names: list[str] = inner.names()
        self.is_active: bool = inner.is_active()
        """Whether records go anywhere; where not, costly preparation can be skipped."""
        self.run_id: str = inner.run_id()
        self.run_folder: str = inner.run_folder()

    def named(self, name: str) -> "Trackers":
        """A handle for one tracker alone."""
        return Trackers(call(self._inner.named, name))

    def log_scalars(self, values: Mapping[str, float]) -> None:
        """Logs numbers at the current step."""
        call(self._inner.log_scalars, [(name, float(value)) for name, value in values.items()])

    def log_config(self, values: Mapping[str, object]) -> None:
        """Adds to the run's settings."""
        call(self._inner.log_config, json.dumps(dict(values)))

    def log_text(self, name: str, text: str) -> None:
        """Logs a text."""
        call(self._inner.log_text, name, text)

    def log_image(self, name: str, width: int, height: int, channels: int, pixels: bytes) -> None:
        """Logs a picture from 8-bit `pixels`, row by row, with 1, 3 or 4 interleaved channels."""
        call(self._inner.log_image, name, width, height, channels, bytes(pixels))

    def log_histogram(self, histogram: Histogram) -> None:
        """Logs a histogram."""
        edges = [float(edge) for edge in histogram.edges]
        sums = float(histogram.sum), float(histogram.sum_of_squares)
        call(self._inner.log_histogram, histogram.name, edges, list(histogram.counts), *sums)

    def log_table(self, table: Table) -> None:
        """Logs a table."""
        call(self._inner.log_table, table.name, list(table.columns), json.dumps(table.rows))

    def log_artifact(self, name: str, content: bytes) -> None:
        """Logs a file under `name`, a relative path such as `plots/roc.svg`."""
        call(self._inner.log_artifact, name, bytes(content))

    def log_artifact_file(self, name: str, path: str) -> None:
        """Like `log_artifact`, for a file in the plugin's own folder."""
        call(self._inner.log_artifact_file, name, path)


def trackers() -> Trackers:
    """A handle for all of the run's trackers, from `start` on."""
    return Trackers(call(_host.trackers.all_trackers))

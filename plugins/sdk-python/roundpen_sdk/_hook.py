"""Hooks, their events, and their handle for the run's trackers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from . import _host
from ._encoding import bytes_of, json_of
from ._host import call
from ._plugin import Plugin, Run
from ._records import Histogram, Table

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

    @property
    def kind(self) -> str:
        """Which event this is, such as `batch-end`."""
        return self._inner.name()

    @property
    def step(self) -> int:
        """Updates so far. During `before-update` the coming one is not yet counted."""
        return self._inner.step()

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._inner.epoch()

    @property
    def batch(self) -> int | None:
        """The batch's number from 0: in its epoch, or in its evaluation set."""
        return self.number("batch")

    @property
    def split(self) -> int | None:
        """The number from 0 of the batch's part, where batches are split along time."""
        return self.number("split")

    @property
    def checkpoint(self) -> str | None:
        """The checkpoint saved or loaded.

        In an event that allows `keep`, it is the name under which the current weights would be saved.
        """
        return self.text("checkpoint")

    @property
    def is_sanity(self) -> bool:
        """Whether this validation is the sanity pass, whose metrics count for nothing."""
        return self.number("sanity") == 1

    def progress(self, counter: str) -> int | None:
        """A counter, such as `validations` or `batches.epoch.completed`."""
        return self._inner.progress(counter)

    def number(self, key: Literal["batch", "split", "set", "optimizer", "sanity"]) -> int | None:
        """A number that only some events have."""
        return self._inner.number(key)

    def text(self, key: Literal["checkpoint", "error", "set", "optimizer"]) -> str | None:
        """A text that only some events have."""
        return self._inner.text(key)

    def metric(self, name: str) -> float | None:
        """The latest value of a metric, the same on every rank."""
        return self._inner.metric(name)

    def require_metric(self, name: str) -> float:
        """Like `metric`, but a missing one raises a `LookupError` that lists those there are."""
        value = self.metric(name)
        if value is None:
            names = ", ".join(self.metrics()) or "none yet"
            raise LookupError(f'no metric "{name}"; this run has {names}')
        return value

    def metrics(self) -> dict[str, float]:
        """The latest value of every metric."""
        return dict(self._inner.metrics())

    def rates(self, key: str = "lr") -> dict[str, float]:
        """One value of the coming update for each group: `lr`, `momentum` or `weight_decay`."""
        return dict(self._inner.rates(key))

    def gradient_norm(self) -> float | None:
        """The 2-norm of all reduced gradients before clipping, during `before-update` alone."""
        return call(self._inner.gradient_norm)

    def shapes(self, family: Family) -> dict[str, list[int]]:
        """The tensors of one family. Needs `grant = { tensors = true }`."""
        return {info.name: list(info.shape) for info in call(self._inner.tensors, family)}

    def tensor(self, family: Family, name: str) -> Tensor:
        """A whole tensor; read a large one with `tensor_part`. Needs the same grant."""
        return self.tensor_part(family, name, 0, 2**62)

    def tensor_part(self, family: Family, name: str, first: int, count: int) -> Tensor:
        """Up to `count` elements from element `first`; fewer at the tensor's end."""
        part = call(self._inner.read_tensor, family, name, first, count)
        return Tensor(part.dtype, list(part.shape), list(part.values))

    def request(self, name: Request) -> None:
        """Asks the host for something that the subscription declared."""
        self._inner.request(name)

    def report(self, name: str, value: float, weight: float = 1.0) -> None:
        """Reports a metric, averaged over ranks. The subscription must declare `report`."""
        self._inner.report(name, float(value), float(weight))

    def keep(self, checkpoints: Iterable[str]) -> None:
        """Names the checkpoints to protect from deletion. The subscription must declare `keep`."""
        self._inner.keep(list(checkpoints))

    def freeze(self, group: str) -> None:
        """Freezes a parameter group from the next step on. The subscription must declare `freeze`."""
        self._inner.set_frozen(group, True)

    def unfreeze(self, group: str) -> None:
        """Lets a frozen group train again. The subscription must declare `freeze`."""
        self._inner.set_frozen(group, False)

    def frozen_groups(self) -> list[str]:
        """The groups that hooks have frozen."""
        return list(self._inner.frozen_groups())

    def add_to_sum(self, name: str, values: Iterable[float]) -> None:
        """Adds `values`, element by element, to the array `name` on this rank. Any event may."""
        self._inner.add_to_sum(name, [float(value) for value in values])

    def sum(self, name: str) -> list[float] | None:
        """What all ranks have added to `name` since the last event that declared `sum`.

        This one must declare it too. Returns None if no rank has added anything.
        """
        return self._inner.sum(name)

    def checkpoint_files(self, checkpoint: str) -> dict[str, int]:
        """The size of each file in a saved checkpoint, by path; empty except on the main rank.

        Needs `grant = { checkpoints = true }`.
        """
        return dict(call(self._inner.checkpoint_files, checkpoint))

    def read_checkpoint(self, checkpoint: str, file: str, offset: int, count: int) -> bytes:
        """Up to `count` bytes of such a file from `offset`; fewer at its end."""
        return call(self._inner.read_checkpoint, checkpoint, file, offset, count)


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
        """The names of the run's trackers."""
        self.is_active: bool = inner.is_active()
        """Whether records go anywhere; where not, costly preparation can be skipped."""
        self.run_id: str = inner.run_id()
        """The main rank's run id."""
        self.run_folder: str = inner.run_folder()
        """The main rank's run folder."""

    def named(self, name: str) -> "Trackers":
        """A handle for one tracker alone."""
        return Trackers(call(self._inner.named, name))

    def log_scalars(self, values: Mapping[str, float]) -> None:
        """Logs numbers at the current step."""
        call(self._inner.log_scalars, [(name, float(value)) for name, value in values.items()])

    def log_config(self, values: Mapping[str, object]) -> None:
        """Adds to the run's settings."""
        call(self._inner.log_config, json_of(values))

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
        call(self._inner.log_table, table.name, list(table.columns), json_of(table.rows))

    def log_artifact(self, name: str, content: str | bytes) -> None:
        """Logs a file under `name`, a relative path such as `plots/roc.svg`."""
        call(self._inner.log_artifact, name, bytes_of(content))

    def log_artifact_file(self, name: str, path: str) -> None:
        """Like `log_artifact`, for a file in the plugin's own folder."""
        call(self._inner.log_artifact_file, name, path)


@cache
def trackers() -> Trackers:
    """The handle for all of the run's trackers, from `start` on."""
    return Trackers(call(_host.trackers.all_trackers))

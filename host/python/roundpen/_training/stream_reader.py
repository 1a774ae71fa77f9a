"""Reads one copy of an IterableDataset, in a rank or in one of its workers."""

import dataclasses
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data

from roundpen._current import current
from roundpen._training import seeds
from roundpen._training.batches import Collate, Counted, count_samples, digest

_SAMPLES_COMPARED = 8


class Snapshot(NamedTuple):
    groups: int
    """The groups of samples that the pass had read. With 0, it had read one sample."""
    state: bytes
    """The pickled `state_dict`."""


@dataclasses.dataclass(frozen=True)
class Mark:
    """How far one copy of the dataset has come."""

    epoch: int = -1
    groups: int = 0
    has_ended: bool = False
    snapshots: tuple[Snapshot, ...] = ()
    """The one to resume from, and the latest. Samples were read after the first, since a dataset
    that is restored with none left may take that for the start of another pass."""


class Record(NamedTuple):
    worker: int
    mark: Mark
    batch: Counted | None


@dataclasses.dataclass(frozen=True)
class Split:
    """What is divided by reading everything and keeping a part, since the dataset does not do it."""

    by_rank: bool = False
    by_worker: bool = False


@dataclasses.dataclass
class StreamReader(data.IterableDataset[Record | None]):
    """It reads a group of samples at a time: this rank's part of a batch or, where it splits the
    stream between ranks, a whole batch. The generators are seeded for each group."""

    dataset: Any
    collate: Collate | None
    is_batched: bool
    batch_size: int
    drop_last: bool
    seed: int
    rank: int
    ranks: int
    split: Split
    marks: list[Mark]
    """One for each worker."""
    epoch: int = 0
    first_worker: int = 0
    """The worker whose batch comes next."""
    is_at_marks: bool = False
    """Whether the dataset itself has read up to its mark, in an earlier pass."""

    def __iter__(self) -> Iterator[Record | None]:
        info = data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if info:
            _unshare_epoch(self.dataset)
        if worker < self.first_worker:
            # The DataLoader always begins with worker 0.
            yield None
        mark, samples = self._resume(self.marks[worker], worker)
        groups = mark.groups
        while not mark.has_ended:
            group = []
            if groups == 0:
                # A pass of one group needs a snapshot from its middle too.
                group = list(itertools.islice(samples, 1))
                mark = Mark(self.epoch, snapshots=tuple(self._snapshot(samples, 0)))
            group += self._read_group(samples, self.epoch, groups, worker)
            has_ended, groups = len(group) < self._group_size(), groups + 1
            is_for_worker = not self.split.by_worker or (groups - 1) % workers == worker
            if not (is_for_worker or has_ended):
                continue
            earlier = mark.snapshots[-1:] if group else mark.snapshots[:1]
            snapshots = (*earlier, *self._snapshot(samples, groups))
            mark = Mark(self.epoch, groups, has_ended, snapshots)
            is_kept = is_for_worker and not (has_ended and self.drop_last)
            yield Record(worker, mark, self._batch(group, groups, worker) if is_kept else None)

    def _resume(self, mark: Mark, worker: int) -> tuple[Mark, Iterator[Any]]:
        """Brings the dataset to `mark`, and from there into this pass."""
        current().epoch = self.epoch
        if mark.epoch == self.epoch and not mark.has_ended:
            return mark, self._replay(mark, mark.snapshots[:1], worker)
        if mark.snapshots and not self.is_at_marks:
            # Reading on from the earlier snapshot ends the pass as the dataset's own code
            # does, so that it starts the next one as it would have.
            self._replay(mark, mark.snapshots[:1], worker)
        if mark.epoch == self.epoch:
            return mark, iter(())
        return Mark(self.epoch), self._replay(Mark(self.epoch), (), worker)

    def _replay(self, mark: Mark, start: tuple[Snapshot, ...], worker: int) -> Iterator[Any]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(mark.epoch)
        self._seed("start", mark.epoch, 0, worker)
        if start and _is_stateful(self.dataset):
            self.dataset.load_state_dict(pickle.loads(start[0].state))
        samples = iter(self.dataset)
        if start and not _is_stateful(self.dataset):
            samples.load_state_dict(pickle.loads(start[0].state))
        if mark.groups and not start:
            next(samples, None)
        for number in range(start[0].groups if start else 0, mark.groups):
            self._read_group(samples, mark.epoch, number, worker)
        return samples

    def _snapshot(self, samples: Iterator[Any], groups: int) -> list[Snapshot]:
        owners: list[Any] = [owner for owner in (self.dataset, samples) if _is_stateful(owner)]
        return [Snapshot(groups, pickle.dumps(owner.state_dict())) for owner in owners[:1]]

    def _group_size(self) -> int:
        return self.batch_size if self.split.by_rank else len(self._share(self.batch_size))

    def _share(self, samples: int) -> range:
        """As the host divides a batch: the first ranks take the odd samples."""
        even, odd = divmod(samples, self.ranks)
        start, end = (rank * even + min(rank, odd) for rank in (self.rank, self.rank + 1))
        return range(start, end)

    def _read_group(
        self, samples: Iterator[Any], epoch: int, number: int, worker: int
    ) -> list[Any]:
        """Group 0 lacks the first sample of the pass, which is read apart."""
        self._seed("group", epoch, number, worker)
        return list(itertools.islice(samples, self._group_size() - (number == 0)))

    def _seed(self, purpose: str, epoch: int, number: int, worker: int) -> None:
        # Copies between which the stream is split must all see the same one.
        copy = (0 if self.split.by_rank else self.rank, 0 if self.split.by_worker else worker)
        seeds.seed_all(seeds.derive(purpose, self.seed, epoch, number, *copy))

    def _batch(self, group: list[Any], number: int, worker: int) -> Counted | None:
        samples = [group[i] for i in self._share(len(group))] if self.split.by_rank else group
        if not samples:
            return None
        if self.collate is not None:
            self._seed(f"collate {self.rank}", self.epoch, number, worker)
        batch = (self.collate or data.default_collate)(samples[0] if self.is_batched else samples)
        return batch, count_samples(batch) if self.is_batched else len(samples)


def _unshare_epoch(dataset: Any) -> None:
    """A Hugging Face stream keeps its epoch in shared memory, but a worker that resumes passes through
    the last epoch while another may have begun the next."""
    for name, value in list(getattr(dataset, "__dict__", {}).items()):
        if isinstance(value, torch.Tensor) and name == "_epoch":
            setattr(dataset, name, value.clone())
        elif isinstance(value, data.IterableDataset):
            _unshare_epoch(value)


def _is_stateful(owner: Any) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


@dataclasses.dataclass
class Probe(data.IterableDataset[bytes]):
    """Gives a digest of the first samples, with the same seed in every copy."""

    dataset: Any

    def __iter__(self) -> Iterator[bytes]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(0)
        seeds.seed_all(seeds.derive("probe"))
        yield b"".join(map(digest, itertools.islice(self.dataset, _SAMPLES_COMPARED)))

"""Reads batches of a map-style dataset, with the global generators seeded for each sample."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from roundpen._current import current
from roundpen._training import seeds
from roundpen._training.batches import Counted, count_samples
from roundpen._training.loading import Loading
from roundpen._training.seeds import GENERATORS

_ALL = frozenset(range(len(GENERATORS)))
_SENTINEL_SEED = 0x5EED_BA17_0000_0001
"""A watched generator gets this seed. If its next draw is not the seed's first, it was used."""


class Request(NamedTuple):
    indices: list[int]
    numbers: list[int]
    """What each sample's seed follows from: its index, or its place in a sampler's order."""
    seed: int
    epoch: int


class SampleReader(data.Dataset[Counted]):
    """Seeding all three generators costs more than reading a small sample. So it seeds those that
    the dataset is known to use, and watches the others. If one of those was used, it reads the batch
    again with that one seeded too. The result is the same as with all seeded."""

    def __init__(self, loading: Loading) -> None:
        self.dataset, self.collate = loading.dataset, loading.collate
        self.is_batched = loading.is_batched
        self.used: frozenset[int] | None = None
        self.inner, self.subsets = self.dataset, []
        while type(self.inner) is data.Subset:
            self.subsets.append(self.inner.indices)
            self.inner = self.inner.dataset
        self.is_tensor_dataset = (
            type(self.inner) is data.TensorDataset
            and self.collate is None
            and not self.is_batched
            and all(t.is_cpu and t.layout == torch.strided for t in self.inner.tensors)
        )
        self.reads_together = (
            bool(getattr(self.inner, "__getitems__", None)) and not self.is_batched
        )
        self.gives_samples: bool | None = None

    def __getitem__(self, request: Request) -> Counted:
        indices = request.indices
        for subset in self.subsets:
            indices = [int(subset[index]) for index in indices]
        if self.is_tensor_dataset:
            rows = torch.from_numpy(np.array(indices))
            return [table.index_select(0, rows) for table in self.inner.tensors], len(indices)
        current().epoch = request.epoch
        if self.used is None:
            seeder = _UsageDetector()
            batch, used = self._read(indices, request, seeder), seeder.finish()
            self.used = used
            if used and self.gives_samples:
                return self[request]
        else:
            batch = self._read_watching(indices, request, self.used)
        return batch, count_samples(batch) if self.is_batched else len(indices)

    def _read_watching(self, indices: list[int], request: Request, used: frozenset[int]) -> Any:
        watched, expected = _ALL - used, _first_draws()
        for number in watched:
            GENERATORS[number].seed(_SENTINEL_SEED)
        batch = self._read(indices, request, _Seeder(used))
        moved = {number for number in watched if GENERATORS[number].draw() != expected[number]}
        if not moved:
            return batch
        self.used = used | moved
        return self._read_watching(indices, request, self.used)

    def _read(self, indices: list[int], request: Request, seeder: "_Seeder") -> Any:
        def seeded(read: Any, argument: Any, number: int) -> Any:
            seeder.seed(seeds.nth(request.seed, number))
            return read(argument)

        inner, numbered = self.inner, zip(indices, request.numbers, strict=True)
        if self.reads_together:
            samples = self._read_together(indices, request, seeded)
        elif seeder.generators:
            samples = [seeded(inner.__getitem__, index, n) for index, n in numbered]
        else:
            samples = [inner[index] for index in indices]
        if self.is_batched:
            samples = samples[0]
        return seeded(self.collate or data.default_collate, samples, -1 - request.numbers[0])

    def _read_together(self, indices: list[int], request: Request, seeded: Any) -> Any:
        """Where `__getitems__` draws numbers and gives a list of samples, each needs its own seed."""
        read = self.inner.__getitems__
        if self.used and self.gives_samples:
            numbered = zip(indices, request.numbers, strict=True)
            return [seeded(read, [index], number)[0] for index, number in numbered]
        samples = seeded(read, indices, request.numbers[0])
        if self.gives_samples is None:
            self.gives_samples = isinstance(samples, list) and len(samples) == len(indices)
        return samples


class _Seeder:
    def __init__(self, numbers: frozenset[int]) -> None:
        self.generators = [GENERATORS[number] for number in numbers]

    def seed(self, seed: int) -> None:
        for generator in self.generators:
            generator.seed(seed)


class _UsageDetector(_Seeder):
    """Seeds all generators, and finds out which are used."""

    def __init__(self) -> None:
        super().__init__(_ALL)
        self.latest: int | None = None
        self.used: set[int] = set()

    def seed(self, seed: int) -> None:
        self.finish()
        super().seed(seed)
        self.latest = seed

    def finish(self) -> frozenset[int]:
        for number in _ALL - self.used if self.latest is not None else ():
            drawn = GENERATORS[number].draw()
            if drawn != _first_draw(number, self.latest or 0):
                self.used.add(number)
        return frozenset(self.used)


def _first_draw(number: int, seed: int) -> float:
    GENERATORS[number].seed(seed)
    return GENERATORS[number].draw()


@functools.cache
def _first_draws() -> list[float]:
    return [_first_draw(number, _SENTINEL_SEED) for number in range(len(GENERATORS))]

"""A map-style dataset. The host shuffles and divides its batches, and asks for them by index."""

from collections.abc import Iterator
from typing import Any

import torch

from roundpen._errors import SettingsError
from roundpen._native import warn
from roundpen._training import seeds
from roundpen._training.batches import Counted, digest
from roundpen._training.context import Context
from roundpen._training.loading import Loading
from roundpen._training.samples import Request, SampleReader
from roundpen._training.source import Source
from roundpen._training.workers import Workers


class MapSource(Source):
    def __init__(self, loading: Loading, name: str, context: Context) -> None:
        super().__init__(loading, name, context)
        self.reader = SampleReader(loading)
        self.order: list[int] | None = None
        self.length = self._measure()
        self.ordered_epochs = 0
        self.epoch: int | None = None
        self.plan: Iterator[list[int]] = iter(())
        self.results: Iterator[Any] = iter(())

    def open(self, epoch: int) -> int:
        """Collective: readies a pass, and gives its length."""
        if self.epoch is None:
            self._compare_ranks()
        # Every evaluation sees the same samples.
        self.epoch = epoch if self.trains else 0
        if self.loading.sampler is not None and self.ordered_epochs <= self.epoch:
            self._draw_order(self.epoch)
        self.length = self._measure()
        return self.length

    def start(self, plan: Iterator[list[int]]) -> None:
        self.plan = plan
        if not self.loading.workers:
            self.results = map(self.reader.__getitem__, self)
            return
        self.workers = self.workers or Workers(self.reader, self.loading, self)
        self.results = self.workers.start()

    def next(self) -> Counted:
        batch, samples = next(self.results)
        return batch, samples

    def __iter__(self) -> Iterator[Request]:
        """The requests of the current pass."""
        epoch, order = self.epoch or 0, self.order
        seed = seeds.derive("sample", self.context.seed, epoch)
        for numbers in self.plan:
            indices = numbers if order is None else [order[number] for number in numbers]
            yield Request(indices, numbers, seed, epoch)

    def peek(self, indices: list[int]) -> Counted:
        """Reads a batch outside any pass."""
        return self.reader[
            Request(indices, indices, seeds.derive("sample", self.context.seed, 0), 0)
        ]

    def _measure(self) -> int:
        loading = self.loading
        ordered = loading.sampler if self.order is None else self.order
        length = len(loading.dataset if ordered is None else ordered)
        # In training, the host drops the last batch itself.
        return (
            length - length % loading.batch_size
            if loading.drop_last and not self.trains
            else length
        )

    def _draw_order(self, epoch: int) -> None:
        """A sampler may have a generator or other state, so a resume draws the earlier orders too."""
        sampler, generator = self.loading.sampler, self.loading.generator
        for earlier in range(self.ordered_epochs, epoch + 1):
            seeds.seed_all(seeds.derive("sampler", self.context.seed, earlier))
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(earlier)
            if generator is not None:
                # A DataLoader draws its workers' seed from it first.
                torch.empty((), dtype=torch.int64).random_(generator=generator)
            self.order = [int(index) for index in sampler]
        self.ordered_epochs = epoch + 1
        if len(set(self.context.all_gather(digest(self.order)))) > 1:
            raise SettingsError(
                f"the sampler of {self.name} gives each rank another order. Roundpen divides each "
                "batch between the ranks itself, so give all ranks the same sampler over the whole "
                "dataset, and seed its generator"
            )

    def _compare_ranks(self) -> None:
        """Finds a split or data that each rank has drawn for itself, without running user code."""
        reader = self.reader
        if self.context.seat.ranks == 1:
            return
        first = [table[:1] for table in reader.inner.tensors] if reader.is_tensor_dataset else None
        if len(set(self.context.all_gather(digest((reader.subsets, first))))) > 1:
            warn(
                f"{self.name} holds other samples on each rank, so some may be in two sets, and a "
                "resume may differ; seed torch before random_split or before making the data"
            )

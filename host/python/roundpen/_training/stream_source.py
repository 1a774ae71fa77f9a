"""An IterableDataset. Each rank reads its own, and saves how far it has come."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from roundpen._errors import SettingsError
from roundpen._native import log
from roundpen._training.batches import Counted
from roundpen._training.context import Context, dump
from roundpen._training.loading import Loading
from roundpen._training.source import Source
from roundpen._training.stream_reader import Mark, Probe, Record, Snapshot, Split, StreamReader
from roundpen._training.workers import Workers


@dataclasses.dataclass(frozen=True)
class _Position:
    marks: tuple[Mark, ...]
    """One for each worker."""
    batches: int = 0
    """How many batches this pass has given."""
    next_worker: int = 0
    epoch: int = -1


class StreamSource(Source):
    def __init__(self, loading: Loading, name: str, context: Context) -> None:
        super().__init__(loading, name, context)
        if loading.batch_size < context.seat.ranks:
            raise SettingsError(
                f"{name} is a stream, and a batch of {loading.batch_size} leaves some of the "
                f"{context.seat.ranks} ranks nothing to read; raise data.batch_size"
            )
        # Each pass starts its workers from the state that the last ones ended with.
        loading.worker_settings.pop("persistent_workers", None)
        self.start = _Position((Mark(),) * max(loading.workers, 1))
        # The host reads one batch ahead, and saves from before that one.
        self.positions = collections.deque([self.start], maxlen=2)
        self.split: Split | None = None
        self.is_at_marks = False
        self.records: Iterator[Record | None] = iter(())
        self.ahead: list[tuple[Counted | None, _Position]] = []
        self.spare: Counted | None = None

    def open(self, epoch: int) -> None:
        """Collective: begins a pass, or goes on with the one that was saved."""
        loading, seat = self.loading, self.context.seat
        self.close()
        self.split = self.split or self._find_split()
        # Every evaluation sees the same samples.
        epoch, position = (epoch, self.positions[-1]) if self.trains else (0, self.start)
        if position.epoch != epoch:
            position, self.spare = _Position(position.marks, epoch=epoch), None
        reader = StreamReader(
            loading.dataset,
            loading.collate,
            loading.is_batched,
            loading.batch_size,
            loading.drop_last,
            self.context.seed,
            seat.rank,
            seat.ranks,
            self.split,
            list(position.marks),
            epoch,
            position.next_worker,
            self.is_at_marks,
        )
        if loading.workers:
            self.workers = Workers(reader, loading)
            self.records = self.workers.start()
        else:
            self.records, self.is_at_marks = iter(reader), True
        self.positions.clear()
        self.positions.append(position)
        self.ahead = []
        if seat.ranks > 1:
            self._find_spare()

    def next(self) -> Counted | None:
        batch, position = self.ahead.pop() if self.ahead else self._read()
        self.positions.append(position)
        self.spare = batch or self.spare
        if batch is None:
            self.ahead = [(None, position)]
            self.positions.append(position)
        return batch

    def stand_in(self) -> Counted | None:
        return self.spare

    def _read(self) -> tuple[Counted | None, _Position]:
        position = self.positions[-1]
        for worker, mark, batch in filter(None, self.records):
            marks = list(position.marks)
            is_shared = self.split is not None and self.split.by_worker
            for number in range(len(marks)) if is_shared else [worker]:
                marks[number] = mark
            position = _Position(
                tuple(marks),
                position.batches + (batch is not None),
                (worker + 1) % len(marks),
                position.epoch,
            )
            if batch is not None:
                return (batch[0], batch[1]), position
            if is_shared and mark.has_ended:
                break
        return None, position

    def _find_spare(self) -> None:
        """Collective: a rank without any batch borrows one, to stand in while the others train."""
        self.ahead = [self._read()]
        batch = self.ahead[0][0] or self.spare
        have_one = self.context.all_gather(batch is not None)
        if any(have_one) and not all(have_one):
            lender = have_one.index(True)
            lent = self.context.all_gather(batch if self.context.seat.rank == lender else None)
            self.spare = batch or lent[lender]

    def _find_split(self) -> Split:
        """Collective: copies that begin with the same samples do not divide the stream themselves."""
        ranks, workers = self.context.seat.ranks, self.loading.workers
        if ranks == 1 and workers <= 1:
            return Split()
        # In processes of their own, so that the dataset stays as it is.
        probe = Workers(Probe(self.loading.dataset), self.loading)
        try:
            digests = list(probe.start())
        finally:
            probe.stop()
        every = self.context.all_gather(digests)
        split = Split(
            by_rank=ranks > 1 and all(other == digests for other in every),
            by_worker=workers > 1 and all(len(set(other)) == 1 for other in every),
        )
        for is_split, copy in [(split.by_rank, "rank"), (split.by_worker, "worker")]:
            if is_split:
                log(
                    f"{self.name} gives every {copy} the same samples, so each reads all and keeps "
                    "its own part; a stream that divides itself is read faster"
                )
        return split

    def _layout(self) -> dict[str, int]:
        return {"num_workers": len(self.start.marks), "batch_size": self.loading.batch_size}

    def save(self, used: int | None) -> bytes:
        """The position after `used` batches of this pass, or else after all that were read."""
        fitting = [
            position for position in self.positions if used is None or position.batches <= used
        ]
        position = fitting[-1]
        has_ended = all(mark.has_ended for mark in position.marks)
        needs_spare = used is not None and has_ended and self.context.seat.ranks > 1
        marks = [
            (
                mark.epoch,
                mark.groups,
                mark.has_ended,
                [tuple(snapshot) for snapshot in mark.snapshots],
            )
            for mark in position.marks
        ]
        return dump(
            {
                "layout": self._layout(),
                "split": dataclasses.astuple(self.split) if self.split else None,
                "marks": marks,
                "position": (position.batches, position.next_worker, position.epoch),
                "spare": self.spare if needs_spare else None,
                "is_in_pass": used is not None,
            }
        )

    def restore(self, state: bytes) -> None:
        if not state:
            return
        saved: dict[str, Any] = self.context.load(state)
        for key, value in self._layout().items():
            if saved["layout"][key] == value:
                continue
            if saved["is_in_pass"] or any(snapshots for *_, snapshots in saved["marks"]):
                raise SettingsError(
                    f"the checkpoint has a position in a stream that was read with {key} = "
                    f"{saved['layout'][key]}, and it is now {value}; change it back"
                )
            return
        marks = [
            Mark(epoch, groups, has_ended, tuple(Snapshot(*snapshot) for snapshot in snapshots))
            for epoch, groups, has_ended, snapshots in saved["marks"]
        ]
        self.positions.append(_Position(tuple(marks), *saved["position"]))
        self.split = saved["split"] and Split(*saved["split"])
        self.spare = saved["spare"]

"""What the host asks of every Python dataset."""

from collections.abc import Sequence
from typing import Any

import torch

from roundpen._training import batches
from roundpen._training.context import Context
from roundpen._training.loading import Loading
from roundpen._training.workers import Workers


class Source:
    length: int | None = None
    """The samples of a pass; None for a stream."""
    is_read = False
    """Whether the host reads the batches' tensors."""
    tuple_names: Sequence[str] = ("x", "y")
    """The names under which the host reads the items of a tuple batch."""

    def __init__(self, loading: Loading, name: str, context: Context) -> None:
        self.loading, self.name, self.context = loading, name, context
        self.trains = name == "train"
        self.own_batch_size = loading.batch_size
        self.workers: Workers | None = None

    def tensors(self, batch: Any) -> dict[str, torch.Tensor]:
        return batches.named_tensors(batch, self.tuple_names)

    def save(self, used: int | None) -> bytes:
        return b""

    def restore(self, state: bytes) -> None:
        pass

    def close(self) -> None:
        if self.workers is not None:
            self.workers.stop()

"""What all the parts of one run need to know."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from typing import Any

import torch

from roundpen._current import Current
from roundpen._errors import SettingsError, describe

Values = dict[str, float]
"""What schedulers may set in a parameter group: `lr`, `momentum` and `weight_decay`."""


@dataclasses.dataclass(frozen=True)
class Seat:
    """This process's rank, node and device, as the host has assigned them."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    threads: int
    device: str
    host: str
    uses_nccl: bool


@dataclasses.dataclass
class Context:
    seat: Seat
    settings: dict[str, Any]
    """The run file's tables, with the defaults filled in."""
    current: Current
    peers: Any = None
    """The other ranks, after the rendezvous."""

    @property
    def device(self) -> torch.device:
        return torch.device(self.seat.device)

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def is_sharded(self) -> bool:
        return self.settings["trainer"].get("strategy") == "fsdp"

    def all_gather(self, value: Any) -> list[Any]:
        """Collective: each rank's `value`."""
        if self.seat.ranks == 1:
            return [value]
        return [self.load(message) for message in self.peers.all_gather(dump(value))]

    @contextlib.contextmanager
    def on_all_ranks(self) -> Iterator[None]:
        """Collective: if the block fails on one rank it does on all, and none is left waiting."""
        try:
            yield
        except Exception as error:
            self.all_gather(describe(error))
            raise
        for rank, cause in enumerate(self.all_gather(None)):
            if cause is not None:
                raise SettingsError(f"rank {rank} refused its input: {cause}")

    def load(self, data: bytes) -> Any:
        """The value that `dump` was given. What was on any GPU comes to this rank's device."""

        def map_location(storage: Any, saved_on: str) -> Any:
            return storage if saved_on == "cpu" else storage.to(device=self.device)

        return torch.load(io.BytesIO(data), map_location=map_location, weights_only=False)


def dump(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()

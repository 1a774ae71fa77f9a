"""Batches, which may be any Python objects."""

import copy
import dataclasses
import hashlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

Collate = Callable[[Any], Any]
Counted = tuple[Any, int]
"""A batch, with the number of its samples."""


def to_device(value: Any, device: torch.device) -> Any:
    """`value` with each tensor in it on `device`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        moved.update({key: to_device(inner, device) for key, inner in value.items()})
        return moved
    if callable(getattr(value, "to", None)):
        return value.to(device)
    if isinstance(value, list | tuple):
        items = [to_device(inner, device) for inner in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(
            value, **{n: to_device(getattr(value, n), device) for n in fields}
        )
    return value


def named_tensors(batch: Any, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """The tensors at the top of a batch. `names` name a tuple's items."""
    if isinstance(batch, Mapping):
        entries = dict(batch)
    else:
        values = batch if isinstance(batch, list | tuple) else [batch]
        entries = {names[i] if i < len(names) else str(i): v for i, v in enumerate(values)}
    return {
        str(name): torch.as_tensor(value).detach()
        for name, value in entries.items()
        if isinstance(value, torch.Tensor)
        or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    }


def count_samples(batch: Any) -> int:
    """For a batch that came ready made: the length of its first tensor."""
    return next(_lengths(batch), 1)


def _lengths(value: Any) -> Iterator[int]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from value.shape[:1]
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _lengths(inner)


class _ByContent(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A pickled tensor holds the address of its memory.
        if isinstance(value, torch.Tensor):
            elements = value.detach().cpu().to_dense().reshape(-1).contiguous()
            return tuple, ([tuple(value.shape), elements.view(torch.uint8).numpy().tobytes()],)
        return NotImplemented


def digest(value: Any) -> bytes:
    """A hash that is the same for equal samples, in any process."""
    buffer = io.BytesIO()
    pickler = _ByContent(buffer)
    pickler.fast = True
    pickler.dump(value)
    return hashlib.sha256(buffer.getvalue()).digest()

"""Truncated backpropagation through time: a batch's splits, and the hidden state between them."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from roundpen import _outputs
from roundpen._errors import RunError
from roundpen._training import batches


def split(batch: Any, names: list[str], trainer: Mapping[str, Any]) -> list[tuple[Any, int]]:
    """The parts of a batch along dimension 1, each with its length. `names` name a tuple's items."""
    tensors, listed = batches.named_tensors(batch, names), trainer.get("truncated_bptt_inputs")
    lengths = {name: tensor.shape[1] for name, tensor in tensors.items() if tensor.dim() > 1}
    if missing := [name for name in listed or [] if name not in lengths]:
        raise RunError(
            f'the batch has no tensor "{missing[0]}" with a dimension 1; it has {", ".join(lengths)}'
        )
    longer = {name: length for name, length in lengths.items() if length > 1}
    lengths = {name: lengths[name] for name in listed} if listed else longer or lengths
    if not lengths:
        raise RunError("no tensor has time steps; those lie along dimension 1")
    if len(set(lengths.values())) > 1:
        raise RunError(
            f"the tensors' lengths in dimension 1 are {lengths}; list those that run along time in "
            "trainer.truncated_bptt_inputs"
        )
    length, steps = max(lengths.values()), trainer["truncated_bptt_steps"]

    def part(time: slice) -> Any:
        def cut(name: Any, value: Any) -> Any:
            return torch.as_tensor(value)[:, time].contiguous() if str(name) in lengths else value

        if isinstance(batch, Mapping):
            parts = copy.copy(batch) if hasattr(batch, "update") else {}
            parts.update({name: cut(name, value) for name, value in batch.items()})
            return parts
        if not isinstance(batch, list | tuple):
            return batch[:, time].contiguous()
        items = [cut(names[i] if i < len(names) else i, value) for i, value in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)

    starts = range(0, length, steps)
    return [(part(slice(start, start + steps)), min(steps, length - start)) for start in starts]


class HiddenState:
    """The entries of a result that have the name of an argument which the batch does not give."""

    def __init__(self) -> None:
        self.incoming: dict[str, Any] = {}
        self.outgoing: dict[str, Any] = {}
        self.samples = 0
        """The size of the batch that the state came from."""

    def carry(self, continues: bool) -> None:
        """Before a batch: goes on from the last one, or starts anew."""
        self.incoming = self.outgoing = self.outgoing if continues else {}

    def call(
        self,
        function: Callable[..., Any],
        free: Collection[inspect.Parameter],
        samples: int,
    ) -> Any:
        """Calls `function` with the state for the `free` arguments. At the start those that have no
        default are None."""
        state = self.incoming if samples == self.samples else {}
        required = {p.name: None for p in free if p.default is p.empty}
        result = function(**required | state)
        if samples > 0:
            entries = _outputs.entries_of(result) or {}
            kept = {p.name: entries[p.name] for p in free if p.name in entries}
            self.outgoing = tree_map_only(torch.Tensor, torch.Tensor.detach, kept)
            self.incoming, self.samples = state, samples
        return result

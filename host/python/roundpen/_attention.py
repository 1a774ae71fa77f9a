"""Lets `transformers` models leave out attention masks that hide nothing, as they do in eager mode.

While traced they always build a mask, since they would have to read values to see that none is
needed. FlashAttention takes no mask, and with one the heads of keys and values are copied. Here a
mask is left out only where the graph so far proves that eager mode would do so for every batch.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from roundpen import _graphs

aten = torch.ops.aten

_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout)
_KNOWN_ARGUMENTS = {
    "padding_mask",
    "q_length",
    "query_length",
    "kv_length",
    "q_offset",
    "kv_offset",
    "local_attention_size",
}


class Masks:
    """Leaves out needless masks, and notes whether there were any."""

    def __init__(self) -> None:
        self.were_skipped = False

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """Patches the functions that this version of `transformers` has, if it is in use."""
        masking = sys.modules.get("transformers.masking_utils")
        with ExitStack() as stack:
            for name, replacement in [
                ("_ignore_causal_mask_sdpa", self._can_skip),
                ("_ignore_bidirectional_mask_sdpa", self._can_skip),
                ("find_packed_sequence_indices", _packed_sequences),
            ]:
                if original := getattr(masking, name, None):
                    patched = functools.partial(replacement, original)
                    stack.enter_context(mock.patch.object(masking, name, patched))
            yield

    def _can_skip(self, original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        if _hides_nothing(inspect.signature(original).bind(*args, **kwargs).arguments):
            self.were_skipped = True
            return True
        return original(*args, **kwargs)


def _hides_nothing(given: dict[str, Any]) -> bool:
    """Whether there is no padding, no cache, and no window that a sequence may outgrow."""
    if not {"padding_mask", "kv_length"} <= given.keys() <= _KNOWN_ARGUMENTS:
        return False
    padding, keys = given["padding_mask"], given["kv_length"]
    queries = given.get("q_length", given.get("query_length", keys))
    window = given.get("local_attention_size")
    conditions = [queries == keys, given.get("kv_offset", 0) == 0, window is None or keys < window]
    if not all(not torch.is_tensor(c) and statically_known_true(c) for c in conditions):
        return False
    ones = (aten.ones.default, aten.ones_like.default, aten.new_ones.default)
    return padding is None or _origin(padding, _keeps_values) in ones


def _packed_sequences(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Positions that count up hold one sequence a row. Any others may hold several."""
    positions, *others = (*args, *kwargs.values())
    if not others and _origin(positions, _keeps_steps) in (aten.arange.default, aten.arange.start):
        return None
    return original(*args, **kwargs)


def _origin(tensor: torch.Tensor, is_harmless: Callable[[Node], bool]) -> Any:
    """The last operator that had a part in a tensor's values, apart from harmless ones."""
    node = _graphs.node_of(tensor)
    while node is not None and not _was_written(node):
        if not is_harmless(node):
            return node.target
        node = node.args[0]
    return None


def _keeps_values(node: Node) -> bool:
    return node.target in (*_CASTS, aten.view.default, aten.reshape.default, aten.expand.default)


def _keeps_steps(node: Node) -> bool:
    """Whether each row of the result counts up by one, given that each of the input's does."""
    if node.target is aten.add.Tensor:
        return isinstance(node.args[1], int)
    if node.target is aten.unsqueeze.default:
        return bool(node.args[1] == 0)
    if node.target is aten.expand.default:
        before, after = node.args[0].meta["val"], node.meta["val"]
        return before.dim() > 0 and statically_known_true(before.shape[-1] == after.shape[-1])
    return node.target in _CASTS and node.meta["val"].dtype == torch.int64


def _was_written(node: Node) -> bool:
    """Whether an operator has changed the node's tensor in place, directly or through a view."""
    for user in node.users:
        if isinstance(user.target, torch._ops.OpOverload):
            if user.target._schema.is_mutable or (user.target.is_view and _was_written(user)):
                return True
        elif _was_written(user):
            return True
    return False

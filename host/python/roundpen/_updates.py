"""Keeps the updates that a trace would lose: `self.buffer = ...`, and writes through `.data`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.modules.module import register_module_buffer_registration_hook

from roundpen import _graphs, _source
from roundpen._caveats import TRAINS_IN_PYTHON, Caveats, with_lines
from roundpen._errors import ExportError


class Buffers:
    """Turns the assignment of a buffer into a copy at the end of the graph."""

    def __init__(self, caveats: Caveats) -> None:
        self.caveats = caveats
        self.assigned: set[str] = set()
        """The buffers that traces have assigned so far. A trace that adds one is to be repeated."""

    @contextmanager
    def kept(self, model: nn.Module, batch: Iterable[Tensor]) -> Iterator[None]:
        """Goes around one traced call of the model."""
        before = {(module, key): buffer for _, module, key, buffer in _buffers(model)}
        changing = {_graphs.node_of(tensor) for tensor in (*batch, *model.parameters())}
        for name, module, key, buffer in _buffers(model):
            if name in self.assigned and buffer is not None:
                # The backward pass may need the value that the copy overwrites.
                module._buffers[key] = buffer.clone()
        lines = {}

        def note_line(module: nn.Module, key: str, _: Tensor | None) -> None:
            lines[module, key] = _source.running()

        with register_module_buffer_registration_hook(note_line):
            yield
        for name, module, key, new in _buffers(model):
            old = before.get((module, key))
            if new is old:
                continue
            if old is not None and new is not None and _fits(new, old):
                self.assigned.add(name)
                old.copy_(new.detach())
            # What follows from sizes and constants alone is a cache, and the graph computes it.
            elif new is None or _graphs.sources(_graphs.node_of(new)) & (changing | _node(old)):
                self.caveats.add(
                    f'forward gives the buffer "{name}" another shape or type, and a graph loses that '
                    "update. Register it with the shape and type that it keeps, whatever the batch size",
                    lines.get((module, key)),
                    changes_results=True,
                )
            if (module, key) in before:
                module._buffers[key] = old
            else:
                del module._buffers[key]


def _buffers(model: nn.Module) -> list[tuple[str, nn.Module, str, Tensor | None]]:
    """Unlike `named_buffers`, this includes those that are `None`."""
    return [
        (f"{prefix}.{key}".lstrip("."), module, key, buffer)
        for prefix, module in model.named_modules()
        for key, buffer in module._buffers.items()
    ]


def _node(tensor: Tensor | None) -> set[torch.fx.Node | None]:
    return set() if tensor is None else {_graphs.node_of(tensor)}


def _fits(new: Tensor, old: Tensor) -> bool:
    sizes = zip(new.shape, old.shape, strict=False)
    same_shape = new.dim() == old.dim() and all(statically_known_true(a == b) for a, b in sizes)
    return same_shape and torch.can_cast(new.dtype, old.dtype)


def data(tensor: Tensor) -> Tensor:
    """`tensor.data` as a node. Unlike with `detach`, autograd does not notice writes to it."""
    return torch.ops.aten.data.default(tensor)


def set_data(model: nn.Module, tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, where the tensor is one of the model's weights."""
    is_weight = any(tensor is weight for weight in (*model.parameters(), *model.buffers()))
    if not (is_weight and _fits(value, tensor)):
        text = (
            "a graph can assign to .data only for a parameter or buffer, and only in its own shape and "
            "type. For a straight-through gradient, write x + (new - x).detach()."
        )
        raise ExportError(with_lines(f"{text} {TRAINS_IN_PYTHON}", _source.running()))
    data(tensor).copy_(value.detach())

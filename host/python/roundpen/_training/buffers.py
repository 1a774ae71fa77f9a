"""A module's state beyond its parameters, kept where the host can save it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


class Buffers:
    """The host holds the persistent buffers that exist at the start, and shares and saves them. All
    else is each rank's own: other buffers once they change, and what `get_extra_state` gives."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.held = [
            (name, owner._buffers, key, tensor, tensor.shape)
            for name, owner, key, tensor in _buffers(module)
            if tensor is not None and key not in owner._non_persistent_buffers_set
        ]
        self.at_start = {name: (tensor, _version(tensor)) for name, *_, tensor in _buffers(module)}

    def named(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, tensor) for name, _, _, tensor, _ in self.held]

    def take_back(self) -> None:
        """Copies buffers that were assigned anew into the host's tensors, and puts those back.

        It must wait until after the backward pass, which may need the old values.
        """
        for _, table, key, tensor, shape in self.held:
            if tensor.shape != shape:
                if table.get(key) is tensor:
                    table[key] = tensor.detach()
                tensor.data = tensor.new_zeros(shape)
            new = table.get(key)
            if (
                new is not tensor
                and new is not None
                and (new.shape, new.dtype) == (shape, tensor.dtype)
            ):
                tensor.detach().copy_(new.detach())
                table[key] = tensor

    def reshaped(self) -> list[tuple[str, torch.Tensor]]:
        """The persistent buffers that are not the host's tensors."""
        local = self._rank_local().items()
        return [(name, t) for name, (t, is_persistent) in local if is_persistent and t is not None]

    def _rank_local(self) -> dict[str, tuple[torch.Tensor | None, bool]]:
        held, local = dict(self.named()), {}
        for name, owner, key, tensor in _buffers(self.module):
            first, version = self.at_start.get(name, (None, 0))
            if tensor is not first or (name not in held and _version(tensor) != version):
                local[name] = (tensor, key not in owner._non_persistent_buffers_set)
        return local

    def state(self) -> dict[str, Any]:
        extra = {
            name: module.get_extra_state()
            for name, module in self.module.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        return {
            key: part for key, part in [("buffers", self._rank_local()), ("extra", extra)] if part
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, (tensor, is_persistent) in state.get("buffers", {}).items():
            path, _, key = name.rpartition(".")
            self.module.get_submodule(path).register_buffer(key, tensor, is_persistent)
        for name, extra in state.get("extra", {}).items():
            self.module.get_submodule(name).set_extra_state(extra)
        self.take_back()


def _buffers(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor | None]]:
    for path, owner in module.named_modules(remove_duplicate=False):
        for key, tensor in owner._buffers.items():
            yield f"{path}.{key}" if path else key, owner, key, tensor


def _version(tensor: torch.Tensor | None) -> int:
    """It rises with each change in place."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version

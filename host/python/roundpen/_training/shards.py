"""Connects a model under FSDP2 to the host, which sees each rank's shard as a plain parameter."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from roundpen._errors import RunError, SettingsError

Extent = tuple[int, int, bool]
"""A shard's first row, the rows of the whole, and whether no lower rank holds the same."""


class _Sharded:
    """One parameter."""

    def __init__(self, name: str, parameter: Any) -> None:
        mesh, self.name, self.parameter = parameter.device_mesh, name, parameter
        is_plain = parameter.placements in ((Shard(0),), (Replicate(), Shard(0)))
        if not is_plain or mesh.size() != dist.get_world_size():
            raise SettingsError(
                f"{name} has the placements {parameter.placements} on {mesh.size()} ranks; only "
                "fully_shard's default, along dimension 0 and over all ranks, is supported"
            )
        *replica, position = mesh.get_coordinate()
        rows = parameter.shape[0]
        self.extent = (min(position * -(-rows // mesh.shape[-1]), rows), rows, not any(replica))
        # It stays the same object from run to run, since an optimizer in Python may hold it.
        self.local: torch.Tensor = vars(parameter).setdefault("_roundpen_shard", torch.empty(0))
        self.local.requires_grad_(False).data = parameter._local_tensor.detach()
        self.local.requires_grad_(parameter.requires_grad)
        self.is_watched = self.has_gradient = False


class Shards(contextlib.ExitStack):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.units = [part for part in module.modules() if isinstance(part, FSDPModule)]
        self.fills_unused = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
        for unit in self.units:
            # The host weights each rank's loss, and divides the sum.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if self.fills_unused:
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            # It may move the shards once, and must see which parameters train before a hook freezes any.
            unit._get_fsdp_state()._lazy_init()
        self.reshard()
        named = module.named_parameters()
        self.all = {id(p): _Sharded(name, p) for name, p in named if isinstance(p, DTensor)}
        for unit in self.units:
            slots = [
                (t, key, self.all[id(t[key])]) for t, key in _slots(unit) if id(t[key]) in self.all
            ]
            watch = torch.compiler.disable(functools.partial(self._watch, slots))
            self.enter_context(unit.register_forward_pre_hook(watch))
        self.callback(self._release)
        self.weight: torch.Tensor | float = 1.0
        """The loss weight of the latest training pass."""

    def _release(self) -> None:
        self.reshard()
        for shard in self.all.values():
            shard.local.grad = None

    def tensor_of(self, parameter: torch.Tensor) -> tuple[torch.Tensor, Extent | None]:
        """What the host holds of a parameter."""
        shard = self.all.get(id(parameter))
        return (parameter, None) if shard is None else (shard.local, shard.extent)

    def begin_training_pass(self) -> None:
        """Follows the host, which freezes the shards and clears their gradients."""
        for shard in self.all.values():
            shard.has_gradient = False
            shard.parameter.requires_grad = shard.local.requires_grad
            if shard.local.grad is None:
                shard.parameter.grad = None

    def note_outputs(self, outputs: dict[str, torch.Tensor], samples: int) -> None:
        self.weight = outputs.get("weight", 1.0) if samples else 0.0
        if not any(output.requires_grad for output in outputs.values()):
            raise RunError(
                "the loss has no gradient, but with a sharded model every rank must run every backward "
                'pass; to skip a batch, return the loss together with "weight": 0'
            )

    def _watch(self, slots: list[tuple[dict[str, Any], str, _Sharded]], *_: Any) -> None:
        """Inside a unit's forward pass, its modules hold the gathered parameters."""
        for table, key, shard in slots:
            if (
                not shard.is_watched
                and table[key].requires_grad
                and table[key] is not shard.parameter
            ):
                shard.is_watched = True
                self.enter_context(table[key].register_hook(functools.partial(self._filter, shard)))

    def through_root(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """`method`, run as if it were the model's forward, around which FSDP has its hooks."""
        attributes = vars(self.module)

        def forward(*arguments: Any, **options: Any) -> Any:
            del attributes["forward"]
            return method(*arguments, **options)

        def call(*arguments: Any, **options: Any) -> Any:
            attributes["forward"] = forward
            return self.module(*arguments, **options)

        return call

    def _filter(self, shard: _Sharded, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """A mean over nothing is NaN, and so is its gradient, even times 0."""
        shard.has_gradient = gradient is not None
        self.weight = float(self.weight)
        return torch.zeros_like(gradient) if gradient is not None and self.weight == 0 else None

    def end_training_pass(self) -> None:
        """Collective: hands the host the shards' gradients. One that no rank used gets none."""
        shards, ranks = list(self.all.values()), dist.get_world_size()
        counts = torch.tensor(
            [shard.has_gradient for shard in shards], dtype=torch.int32, device="cpu"
        )
        if ranks > 1:
            dist.all_reduce(counts)
        for shard, count in zip(shards, counts.tolist(), strict=True):
            if 0 < count < ranks and not self.fills_unused:
                raise RunError(
                    f"only some ranks used {shard.name}, which FSDP cannot reduce before torch 2.13; "
                    "upgrade torch, or let every parameter take part in the loss"
                )
            if count:
                shard.local.grad = shard.parameter.grad._local_tensor
            elif shard.local.grad is None:
                shard.parameter.grad = None

    def reshard(self) -> None:
        """Frees the gathered parameters, which would otherwise outlast a change of their shards."""
        for unit in self.units:
            unit.reshard()

    @contextlib.contextmanager
    def root_gathered(self) -> Iterator[None]:
        """Collective: lets the model's own code use the parameters that are in no inner unit."""
        if isinstance(self.module, FSDPModule):
            self.module.unshard()
        try:
            yield
        finally:
            self.reshard()


def _slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Where the parameters are that belong to this unit, and to no inner one."""
    yield from ((module._parameters, key) for key in module._parameters)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _slots(child)

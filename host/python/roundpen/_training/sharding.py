"""Applies `[fsdp]` to a model: activation checkpointing, and `fully_shard` on each unit."""

import collections
import fnmatch
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from roundpen._errors import SettingsError
from roundpen._native import log
from roundpen._training.context import Context
from roundpen._training.meta import Materializer

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_meshes: dict[tuple[Any, ...], DeviceMesh] = {}
"""Meshes are reused, because each has process groups that are never freed."""


def shard(
    module: nn.Module, context: Context, materializer: Materializer
) -> dict[int, nn.Parameter]:
    """Collective. Gives the parameter that has taken the place of each earlier one, by its id."""
    table = context.settings.get("fsdp", {})
    earlier_ids = {name: id(parameter) for name, parameter in module.named_parameters()}
    is_sharded = any(isinstance(part, FSDPModule) for part in module.modules())
    with context.on_all_ranks():
        for part in _matching(
            module, table.get("activation_checkpointing", []), "activation_checkpointing"
        ):
            _checkpoint_activations(part)
        units = [] if is_sharded else _units(module, table.get("units", []))
        shape = _mesh_shape(table, context)
    if is_sharded:
        _fill_shards(module, context, materializer)
        return {}

    key = (context.device.type, shape, dist.group.WORLD)
    if key not in _meshes:
        _meshes[key] = init_device_mesh(
            key[0], shape, mesh_dim_names=("replicate", "shard")[-len(shape) :]
        )
    options: dict[str, Any] = {"mesh": _meshes[key]}
    if dtype := table.get("param_dtype"):
        options["mp_policy"] = MixedPrecisionPolicy(getattr(torch, dtype), torch.float32)
    for unit in [*units, module]:
        with context.on_all_ranks():
            materializer.fill(unit)
        unsharded = [
            parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)
        ]
        for parameter in unsharded:
            if id(parameter) not in materializer.on_meta:
                _broadcast_from_rank_0(parameter)
        # FSDP cannot shard a scalar parameter, so the host reduces those gradients itself.
        scalars = {parameter for parameter in unsharded if parameter.dim() == 0}
        reshards = table.get("reshard_after_forward") is not False and unit is not module
        del unsharded
        fully_shard(unit, reshard_after_forward=reshards, ignored_params=scalars or None, **options)
    kinds = collections.Counter(type(unit).__name__.removeprefix("FSDP") for unit in units)
    described = "".join(f"{count} {kind}, " for kind, count in kinds.items())
    copies = f", in {shape[0]} replicas" if len(shape) > 1 else ""
    log(
        f"sharded over {shape[-1]} ranks{copies}; the units are {described}and the rest of the model"
    )
    return {earlier_ids[name]: parameter for name, parameter in module.named_parameters()}


def _matching(root: nn.Module, patterns: list[str], key: str) -> list[nn.Module]:
    """The outermost modules that each pattern matches, by their name or their class."""
    found: dict[str, nn.Module] = {}
    for pattern in patterns:
        matched: dict[str, nn.Module] = {}
        for name, module in list(root.named_modules())[1:]:
            kind = type(module).__name__.removeprefix("FSDP")
            matches = fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(kind, pattern)
            is_inside = any(name.startswith(f"{outer}.") for outer in matched)
            if matches and not is_inside and not isinstance(module, _CONTAINERS):
                matched[name] = module
        if not matched:
            names = [
                name for name, _ in root.named_modules() if 0 < len(name.split(".")) < 4 and name
            ]
            raise SettingsError(
                f'fsdp.{key}: "{pattern}" matches no module that has a forward, by name or by class; '
                f"there are {', '.join(names[:12])}"
            )
        found |= matched
    return list(found.values())


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The classes that a `transformers` model names, or else the items of the outermost lists."""
    kinds = getattr(module, "_no_split_modules", None) or ()
    if named := [part for part in list(module.modules())[1:] if type(part).__name__ in kinds]:
        return named
    blocks = []
    for child in module.children():
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(
            child, _CONTAINERS
        )
        blocks += [child] if is_item else _blocks(child)
    return blocks


def _units(root: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """Inner ones first. A module that shares a parameter with one outside it stays with its parent."""
    chosen = set(_matching(root, patterns, "units") if patterns else _blocks(root))

    def uses(module: nn.Module) -> collections.Counter[int]:
        return collections.Counter(
            id(p) for _, p in module.named_parameters(remove_duplicate=False)
        )

    everywhere = uses(root)
    ordered = [part for part in reversed(list(root.modules())) if part in chosen]
    return [
        part
        for part in ordered
        if uses(part) and all(everywhere[i] == n for i, n in uses(part).items())
    ]


def _checkpoint_activations(module: nn.Module) -> None:
    """Changes its forward, which leaves the names of its weights as they are."""
    if getattr(vars(module).get("forward"), "func", None) is not checkpoint:
        module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


def _mesh_shape(table: dict[str, Any], context: Context) -> tuple[int, ...]:
    ranks = context.seat.ranks
    shards = (
        context.seat.local_ranks if table.get("within_node") else table.get("shard_ranks") or ranks
    )
    if ranks % shards:
        raise SettingsError(f"[fsdp] shards over {shards} ranks, which must divide all {ranks}")
    return (shards,) if shards == ranks else (ranks // shards, shards)


def _broadcast_from_rank_0(parameter: nn.Parameter) -> None:
    """As without sharding, all ranks start from the weights of rank 0."""
    if dist.get_world_size() > 1 and parameter.numel():
        parameter.data = parameter.data.contiguous()
        dist.broadcast(parameter.detach().reshape(-1).view(torch.uint8), 0)


def _fill_shards(module: nn.Module, context: Context, materializer: Materializer) -> None:
    """Gives memory to a model that the program has sharded while it was on the meta device."""
    shards = [p for p in module.parameters() if isinstance(p, DTensor) and p.is_meta]
    if shards and not materializer.loads_all:
        raise SettingsError(
            "the model was sharded on the meta device, so it needs model.weights; or call to_empty "
            "and initialize it; or leave the sharding to trainer.strategy"
        )
    if shards:

        def allocate(tensor: torch.Tensor) -> torch.Tensor:
            is_shard = isinstance(tensor, DTensor) and tensor.is_meta
            return torch.full_like(tensor, torch.nan, device=context.device) if is_shard else tensor

        module._apply(allocate)
    materializer.fill(module)

"""The example batch, and which of its dimensions vary."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from roundpen._errors import ExportError

Dimensions = int | Iterable[int]

IGNORED_LABEL = -100
"""The default `ignore_index` of PyTorch's losses."""


class Example:
    """The part of an example batch that a model takes, in the form that tracing needs."""

    def __init__(
        self,
        model: torch.nn.Module,
        batch: Mapping[str, Any],
        dynamic: Mapping[str, Dimensions] | Dimensions | None,
        values: Mapping[str, float],
    ) -> None:
        if not isinstance(batch, Mapping) or not all(isinstance(name, str) for name in batch):
            raise ExportError(
                f"the example batch ({type(batch).__name__}) has no names; give a dict of tensors "
                'under the names of forward\'s arguments, such as {"x": x, "y": y}'
            )
        if invalid := [name for name in values if name in batch or not takes(model, name)]:
            raise ExportError(
                f'`values` has "{invalid[0]}", which must be an argument of forward and no part of '
                "the example batch"
            )
        names = [name for name in _taken(model, {**batch, **values}) if name not in values]
        taken = {name: _converted(name, batch[name]) for name in names}
        tensors = {name: value for name, value in taken.items() if torch.is_tensor(value)}
        self.constants = {name: value for name, value in taken.items() if name not in tensors}
        self.description = ", ".join(_described(name, value) for name, value in taken.items())
        if not tensors:
            raise ExportError(
                "the example batch has no tensor that the model's forward takes; convert lists and "
                "data frames with torch.tensor"
            )
        _check_rows(tensors)
        if isinstance(dynamic, Mapping):
            dynamic = {name: d for name, d in dynamic.items() if name in taken or name not in batch}
        self.varying = _varying(tensors, dynamic)
        self.tensors = {name: _widened(t, self.varying[name]) for name, t in tensors.items()}
        device = next(iter(tensors.values())).device
        for name, value in values.items():
            self.tensors[name] = torch.tensor(float(value), dtype=torch.float32, device=device)
            self.varying[name] = set()

    def dynamic_shapes(self) -> dict[str, dict[int, Any]]:
        """The varying dimensions as `torch.export` takes them."""
        dynamic = torch.export.Dim.DYNAMIC
        return {name: dict.fromkeys(self.varying[name], dynamic) for name in self.tensors}


def by_rows(
    batch: Mapping[str, torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The batch with `change` made to each tensor that has rows."""
    return {name: change(tensor) if tensor.dim() else tensor for name, tensor in batch.items()}


def takes(model: torch.nn.Module, name: str) -> bool:
    """Whether the model's forward accepts a keyword argument."""
    parameters = inspect.signature(model.forward).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _taken(model: torch.nn.Module, batch: Mapping[str, Any]) -> list[str]:
    names = [name for name in batch if takes(model, name)]
    signature = inspect.signature(model.forward)
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise ExportError(
            f"the model's forward takes ({', '.join(signature.parameters)}), but the example batch "
            f"has {', '.join(batch) or 'nothing'}: {error}. Each tensor is passed by its name, as in "
            "model(**example_batch); rename them, or export a module around the model that takes "
            "them and returns the loss"
        ) from None
    return names


def _converted(name: str, value: Any) -> Any:
    """A NumPy array as a tensor. A container of tensors is refused, or it would become a constant."""
    if is_array(value):
        if value.dtype.kind not in "biufc":
            raise ExportError(
                f'"{name}" of the example batch holds {value.dtype.name}; encode it as numbers'
            )
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if not torch.is_tensor(value) and _holds_tensors(value):
        raise ExportError(
            f'"{name}" of the example batch is a {type(value).__name__} of tensors; stack them, or '
            "give each a name of its own, in the batch and among forward's arguments"
        )
    return value


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return torch.is_tensor(value) or is_array(value)


def is_array(value: Any) -> bool:
    # NumPy is optional, and whoever has an array has imported it.
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _described(name: str, value: Any) -> str:
    if torch.is_tensor(value):
        return f"{name} as {str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"{name} as a fixed {type(value).__name__}, since it is no tensor"


def _check_rows(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() == 0 or tensor.numel() == 0:
            raise ExportError(
                f'"{name}" of the example batch has shape {list(tensor.shape)}; give it one row or '
                f"more in dimension 0, as {name}[:1] has and {name}[0] has not. A number that is "
                "scheduled goes in `values`"
            )
    rows = {name: tensor.shape[0] for name, tensor in tensors.items()}
    if len(set(rows.values())) > 1:
        raise ExportError(
            f"dimension 0 is the rows, but the example batch's differ: {rows}; give each tensor the "
            "same number, and keep what has no rows in a buffer of the model"
        )


def _varying(
    tensors: Mapping[str, torch.Tensor], dynamic: Mapping[str, Dimensions] | Dimensions | None
) -> dict[str, set[int]]:
    varying = {name: {0} for name in tensors}
    if dynamic is None:
        return varying
    if not isinstance(dynamic, Mapping):
        shared = _listed(dynamic)
        for d in shared:
            if not any(_has(tensor, d) for tensor in tensors.values()):
                raise ExportError(f"`dynamic` names dimension {d}, which no example tensor has")
        dynamic = {name: [d for d in shared if _has(t, d)] for name, t in tensors.items()}
    for name, dimensions in dynamic.items():
        if name not in tensors:
            known = ", ".join(tensors)
            raise ExportError(f'`dynamic` names "{name}", but the example batch has {known}')
        for d in _listed(dimensions):
            if not _has(tensors[name], d):
                shape = list(tensors[name].shape)
                raise ExportError(f'`dynamic` names dimension {d} of "{name}", of shape {shape}')
            varying[name].add(d % tensors[name].dim())
    return varying


def _listed(dimensions: Dimensions) -> list[int]:
    listed = list(dimensions) if isinstance(dimensions, Iterable) else [dimensions]
    if not all(isinstance(d, int) and not isinstance(d, bool) for d in listed):
        raise ExportError(
            f'`dynamic` has {dimensions!r}; give dimensions by number, as in {{"input_ids": 1}}'
        )
    return listed


def _has(tensor: torch.Tensor, dimension: int) -> bool:
    return -tensor.dim() <= dimension < tensor.dim()


def _widened(tensor: torch.Tensor, varying: set[int]) -> torch.Tensor:
    # Tracing specializes any size of 1, and a length of 2 becomes 1 when labels are shifted. Copying
    # also separates one tensor under two names, such as input_ids and labels, into two inputs.
    repeats = [math.ceil(3 / size) if d in varying else 1 for d, size in enumerate(tensor.shape)]
    with torch.inference_mode(False):
        return tensor.detach().repeat(repeats).contiguous()

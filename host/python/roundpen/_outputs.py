"""What a model's `forward` may return."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

_NUMBERS = int | float | torch.SymInt | torch.SymFloat


def entries_of(result: Any) -> Mapping[str, Any] | None:
    """The parts of a model's result, or None if they have no names."""
    if isinstance(result, Mapping):
        return result
    if hasattr(result, "_asdict"):
        return result._asdict()
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return None


def named_tensors(result: Any) -> dict[str, torch.Tensor] | None:
    """The tensors and numbers in a model's result, or None if they have no names."""
    if isinstance(result, torch.Tensor):
        return {"loss": result} if result.dim() == 0 else None
    if (entries := entries_of(result)) is None:
        return None
    return {
        str(name): value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value)
        for name, value in entries.items()
        if isinstance(value, torch.Tensor | _NUMBERS)
    }


def advice(result: Any, training: bool) -> str:
    """The message for a result whose tensors have no names."""
    what = f"a {type(result).__name__}"
    if result is None or torch.is_tensor(result):
        what = "None" if result is None else "a tensor that is no scalar"
    return (
        f"{'' if training else 'in evaluation mode, '}the model returned {what}; compute the loss "
        "in forward, or in a module around the model, and return a dict such as "
        '{"loss": loss, "logits": logits}'
    )

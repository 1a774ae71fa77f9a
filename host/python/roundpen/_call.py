"""The module that is traced: it calls the user's model and keeps the tensors of its result."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from roundpen import _tracing, _transformers
from roundpen._errors import ExportError

PREFIX = "model."
"""What tracing puts before the names of the user's weights."""


class Call(torch.nn.Module):
    """Takes a dict of tensors and returns a flat dict of tensors, whatever the model's own form."""

    def __init__(
        self, model: torch.nn.Module, constants: Mapping[str, Any], outputs: Iterable[str] | None
    ) -> None:
        super().__init__()
        self.model = model
        arguments = {**_transformers.default_arguments(model), **constants}
        kept = [outputs] if isinstance(outputs, str) else outputs
        # Tracing copies and restores a module's containers, but leaves other objects alone.
        self.settings = _Settings(arguments, None if kept is None else list(kept))

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        result = self.model(**batch, **self.settings.arguments)
        tensors = _tensors(result)
        if (weight := _transformers.loss_weight(result, batch)) is not None:
            tensors.setdefault("weight", weight)
        if self.training:
            _check_loss(tensors)
            self.settings.caveats += _tracing.custom_gradients(tensors.values())
        return _selected(tensors, self.settings.outputs, self.training)


@dataclasses.dataclass
class _Settings:
    arguments: dict[str, Any]
    outputs: list[str] | None
    caveats: list[str] = dataclasses.field(default_factory=list)


def _tensors(result: Any) -> dict[str, torch.Tensor]:
    if torch.is_tensor(result) and result.dim() == 0:
        return {"loss": result}
    if isinstance(result, Mapping):
        entries = dict(result)
    elif hasattr(result, "_asdict"):
        entries = result._asdict()
    elif dataclasses.is_dataclass(result):
        entries = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    else:
        raise ExportError(
            f"the model returned a {type(result).__name__}; compute the loss in forward, or in a "
            'module around the model, and return a dict such as {"loss": loss, "logits": logits}'
        )
    numbers = int | float | torch.SymInt | torch.SymFloat
    return {
        str(name): value if torch.is_tensor(value) else torch.scalar_tensor(value)
        for name, value in entries.items()
        if torch.is_tensor(value) or isinstance(value, numbers)
    }


def _check_loss(tensors: Mapping[str, torch.Tensor]) -> None:
    if "loss" in tensors and tensors["loss"].dim() > 0:
        raise ExportError(f'"loss" has {tensors["loss"].dim()} dimensions; return its mean')
    # With several optimizers, each names its own loss.
    if not any(t.dim() == 0 and t.is_floating_point() for t in tensors.values()):
        raise ExportError(
            f'the model returned no "loss", only {", ".join(tensors) or "an empty dict"}. '
            "A transformers model computes one if the example batch has labels"
        )


def _selected(
    tensors: dict[str, torch.Tensor], outputs: list[str] | None, training: bool
) -> dict[str, torch.Tensor]:
    if outputs is None:
        return tensors
    if not training and (unknown := [name for name in outputs if name not in tensors]):
        known = ", ".join(tensors)
        raise ExportError(f'`outputs` names "{unknown[0]}", but the model returned {known}')
    return {name: t for name, t in tensors.items() if name in ("loss", "weight", *outputs)}

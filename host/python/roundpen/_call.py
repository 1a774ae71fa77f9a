"""The module that is traced: it calls the user's model and keeps the tensors of its result."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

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
        # Weights that were made in inference mode train well, but show no gradient while traced.
        learns = any(w.requires_grad and not w.is_inference() for w in model.parameters())
        # Tracing copies and restores a module's containers, but leaves other objects alone.
        self.settings = _Settings(arguments, None if kept is None else list(kept), learns)

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        # Entered here, the recorder sees the model's calls before PyTorch's own modes do.
        with self.settings.recorder:
            result = self.model(**batch, **self.settings.arguments)
        tensors = _tensors(result, self.training)
        if (weight := _transformers.loss_weight(result, batch)) is not None:
            tensors.setdefault("weight", weight)
        _check_scalars(tensors)
        kept = _selected(tensors, self.settings.outputs, self.training)
        if self.training:
            _check_loss(tensors, kept, self.settings.learns)
            self.settings.caveats += _tracing.custom_gradients(tensors.values())
        return kept


@dataclasses.dataclass
class _Settings:
    arguments: dict[str, Any]
    outputs: list[str] | None
    learns: bool
    caveats: list[str] = dataclasses.field(default_factory=list)
    recorder: AbstractContextManager[Any] = dataclasses.field(default_factory=nullcontext)


def _tensors(result: Any, training: bool) -> dict[str, torch.Tensor]:
    if torch.is_tensor(result) and result.dim() == 0:
        return {"loss": result}
    if isinstance(result, Mapping):
        entries = dict(result)
    elif hasattr(result, "_asdict"):
        entries = result._asdict()
    elif dataclasses.is_dataclass(result):
        entries = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    else:
        what = f"a {type(result).__name__}"
        if result is None or torch.is_tensor(result):
            what = "None" if result is None else "a tensor that is no scalar"
        raise ExportError(
            f"{'' if training else 'in evaluation mode, '}the model returned {what}; compute the "
            "loss in forward, or in a module around the model, and return a dict such as "
            '{"loss": loss, "logits": logits}'
        )
    numbers = int | float | torch.SymInt | torch.SymFloat
    return {
        str(name): value if torch.is_tensor(value) else torch.scalar_tensor(value)
        for name, value in entries.items()
        if torch.is_tensor(value) or isinstance(value, numbers)
    }


def _check_scalars(tensors: Mapping[str, torch.Tensor]) -> None:
    if "loss" in tensors and tensors["loss"].dim() > 0:
        raise ExportError('"loss" is no scalar; return its mean')
    if "weight" in tensors and not statically_known_true(tensors["weight"].numel() == 1):
        raise ExportError(
            '"weight" is no scalar; it says what the loss is a mean over, so return its sum, or '
            "give this output another name"
        )


def _check_loss(
    tensors: Mapping[str, torch.Tensor], kept: Mapping[str, torch.Tensor], learns: bool
) -> None:
    # With several optimizers each names its own loss, so any scalar with a gradient may be one.
    scalars = [name for name, t in tensors.items() if t.dim() == 0 and t.is_floating_point()]
    losses = [name for name in scalars if tensors[name].requires_grad or not learns]
    if "loss" in tensors and "loss" not in losses:
        raise ExportError(
            '"loss" has no gradient, so nothing would be learnt; compute it from the parameters '
            "without .item(), .detach(), argmax or torch.no_grad"
        )
    if not losses:
        raise ExportError(
            f'the model returned no "loss", only {", ".join(tensors) or "an empty dict"}; add the '
            "scalar to minimise. A transformers model computes it if the example batch has labels"
        )
    if kept.keys().isdisjoint(losses):
        raise ExportError(f"`outputs` leaves out the model's losses; add {', '.join(losses)}")


def _selected(
    tensors: dict[str, torch.Tensor], outputs: list[str] | None, training: bool
) -> dict[str, torch.Tensor]:
    if outputs is None:
        return tensors
    if not training and (unknown := [name for name in outputs if name not in tensors]):
        known = ", ".join(tensors)
        raise ExportError(f'`outputs` names "{unknown[0]}", but the model returned {known}')
    return {name: t for name, t in tensors.items() if name in ("loss", "weight", *outputs)}

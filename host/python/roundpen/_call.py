"""The module that is traced: it calls the user's model and keeps the tensors of its result."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from roundpen import _observer, _outputs, _transformers
from roundpen._batch import IGNORED_LABEL, Example
from roundpen._caveats import Caveats
from roundpen._errors import ExportError
from roundpen._means import Means
from roundpen._updates import Buffers

PREFIX = "model."
"""What tracing puts before the names of the user's weights."""


class ModelFailure(Exception):
    """Carries the model's error through `torch.export`, which prints the whole graph for some."""


class Call(torch.nn.Module):
    """Takes a dict of tensors and returns a flat dict of tensors, whatever the model's own form."""

    def __init__(
        self, model: torch.nn.Module, example: Example, outputs: Iterable[str] | None
    ) -> None:
        super().__init__()
        self.model = model
        kept = [outputs] if isinstance(outputs, str) else outputs
        labels = [t for t in example.tensors.values() if t.dtype == torch.int64]
        caveats = Caveats()
        # Tracing copies and restores a module's containers, but leaves other objects alone.
        self.settings = _Settings(
            arguments={**_transformers.default_arguments(model), **example.constants},
            outputs=None if kept is None else list(kept),
            # Weights that were made in inference mode train well, but show no gradient while traced.
            learns=any(w.requires_grad and not w.is_inference() for w in model.parameters()),
            example_ignores_labels=any(bool((t == IGNORED_LABEL).any()) for t in labels),
            caveats=caveats,
            buffers=Buffers(caveats),
        )

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        settings = self.settings
        means = Means(batch, settings.example_ignores_labels)
        result = self._traced_result(batch, means)
        tensors = _tensors(result, self.training)
        if (weight := _transformers.loss_weight(result, batch)) is not None:
            tensors.setdefault("weight", weight)
        _check_scalars(tensors)
        kept = _selected(tensors, settings.outputs, self.training)
        if self.training:
            _check_loss(tensors, kept, settings.learns)
            _observer.report_custom_gradients(tensors.values(), settings.caveats)
        if "weight" not in kept:
            weight = means.weight(kept, settings.caveats if self.training else None)
            kept |= {} if weight is None else {"weight": weight}
        return kept

    def _traced_result(self, batch: dict[str, torch.Tensor], means: Means) -> Any:
        settings = self.settings
        try:
            with (
                settings.buffers.kept(self.model, batch.values()),
                _observer.checkpointing_noted(settings.caveats if self.training else Caveats()),
                _observer.ranks_noted(settings.caveats),
                _observer.seeding_noted(settings.caveats),
                _observer.Observer(self.model, means, settings.caveats),
                # Entered last, the recorder sees the model's calls before any other mode does.
                settings.recorder,
            ):
                return self.model(**batch, **settings.arguments)
        except Exception as error:
            raise ModelFailure from error

    def eager(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The outputs of the model as it is written."""
        tensors = _tensors(self.model(**batch, **self.settings.arguments), self.training)
        return _selected(tensors, self.settings.outputs, self.training)


@dataclasses.dataclass
class _Settings:
    arguments: dict[str, Any]
    outputs: list[str] | None
    learns: bool
    example_ignores_labels: bool
    caveats: Caveats
    buffers: Buffers
    recorder: AbstractContextManager[Any] = dataclasses.field(default_factory=nullcontext)


def _tensors(result: Any, training: bool) -> dict[str, torch.Tensor]:
    tensors = _outputs.named_tensors(result)
    if tensors is None:
        raise ExportError(_outputs.advice(result, training))
    return tensors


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

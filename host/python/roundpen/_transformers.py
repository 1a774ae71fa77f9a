"""The conventions of `transformers` models, recognised without importing that package."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from roundpen._batch import IGNORED_LABEL, takes

_NEXT_TOKEN_RESULT = "CausalLMOutput"
_EACH_TOKEN_RESULTS = (
    "MaskedLMOutput",
    "Seq2SeqLMOutput",
    "Seq2SeqMoEOutput",
    "TokenClassifierOutput",
)


def default_arguments(model: torch.nn.Module) -> dict[str, Any]:
    """Turns off the cache of keys and values, which training would fill and never read."""
    caches = getattr(getattr(model, "config", None), "use_cache", False)
    return {"use_cache": False} if caches and takes(model, "use_cache") else {}


def needs_asking_for_loss(model: torch.nn.Module) -> bool:
    """Whether it computes a loss only under `return_loss=True`, as CLIP does."""
    model = getattr(model, "get_base_model", lambda: model)()
    is_from_transformers = type(model).__module__.startswith("transformers.")
    return is_from_transformers and "return_loss" in inspect.signature(model.forward).parameters


def loss_weight(result: Any, batch: Mapping[str, Any]) -> torch.Tensor | None:
    """The number of tokens that a language model's loss is the mean over."""
    labels, kind = batch.get("labels"), type(result)
    is_from_transformers = kind.__module__.startswith("transformers.")
    if not (is_from_transformers and isinstance(labels, torch.Tensor) and labels.dim() == 2):
        return None
    if _NEXT_TOKEN_RESULT in kind.__name__ and "input_ids" in batch:
        return (labels[:, 1:] != IGNORED_LABEL).sum()
    if kind.__name__.startswith(_EACH_TOKEN_RESULTS):
        return (labels != IGNORED_LABEL).sum()
    return None

"""The conventions of `transformers` models, recognised without importing that package."""

from collections.abc import Mapping
from typing import Any

import torch

from roundpen._batch import takes

_IGNORED_LABEL = -100
_NEXT_TOKEN_RESULTS = ("CausalLMOutput", "MoeCausalLMOutput")
_EACH_TOKEN_RESULTS = ("MaskedLMOutput", "Seq2SeqLMOutput", "TokenClassifierOutput")


def default_arguments(model: torch.nn.Module) -> dict[str, Any]:
    """Turns off the cache of keys and values, which training would fill and never read."""
    caches = getattr(getattr(model, "config", None), "use_cache", False)
    return {"use_cache": False} if caches and takes(model, "use_cache") else {}


def loss_weight(result: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    """The number of tokens that a language model's loss is the mean over."""
    labels, kind = batch.get("labels"), type(result)
    if labels is None or labels.dim() != 2 or not kind.__module__.startswith("transformers."):
        return None
    if kind.__name__.startswith(_NEXT_TOKEN_RESULTS) and "input_ids" in batch:
        return (labels[:, 1:] != _IGNORED_LABEL).sum()
    if kind.__name__.startswith(_EACH_TOKEN_RESULTS):
        return (labels != _IGNORED_LABEL).sum()
    return None

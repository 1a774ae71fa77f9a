"""Finds why a model and its example batch do not go together, and says what to change."""

import re
from collections.abc import Callable

import torch

from roundpen import _source
from roundpen._batch import Example
from roundpen._caveats import TRAINS_IN_PYTHON, with_lines
from roundpen._errors import ExportError
from roundpen._tracing import readable_sizes

_TYPE_FAULT = re.compile(r"dtype|scalar type|type \(|not implemented for '(?!Half)", re.IGNORECASE)
_LAYERDROP = re.compile(r"layer_?drop", re.IGNORECASE)


def first_line(error: Exception) -> str:
    """An error's type, and the first line of its message."""
    return f"{type(error).__name__}: {readable_sizes(str(error).strip())}".splitlines()[0]


def explain(
    error: Exception, model: torch.nn.Module, example: Example, runs_in_python: Callable[[], bool]
) -> str:
    """The message for a trace that failed: the model's line, the fix, and PyTorch's own words."""
    text, cause, line = readable_sizes(str(error)), first_line(error), _source.raising(error)
    if "data-dependent" in text and line and _LAYERDROP.search(line.text(before=4)):
        advice = (
            "LayerDrop skips layers at random, which a trace cannot follow. Set "
            f"{_layerdrop_settings(model)} to 0 when you make or load the model. {TRAINS_IN_PYTHON}"
        )
    elif "data-dependent" in text:
        advice = (
            "Python branches or loops on a tensor's values, or an operator's shapes depend on them, "
            f"which a trace cannot follow. Use torch.where, a mask or torch.cond. {TRAINS_IN_PYTHON}"
        )
    elif "specializ" in text:
        cause = " ".join(re.findall(r"You marked .*?\(\d+\)\.", text)) or cause
        advice = (
            "The model fixes a size that must vary. Write x.shape[0] in place of len(x) or a "
            "number, and do not loop over rows. Dimension 0 must be the rows, so give one sample "
            "as x[None]. Name in `dynamic` only what may vary, for every tensor that shares it. "
            "A model that must read sizes in Python trains as it is under roundpen.Trainer."
        )
    elif ".numpy()" in text:
        advice = (
            "A trace has no values to give to NumPy. Compute with tensors, or return the logits "
            f"and name a [[metric]] in the run file. {TRAINS_IN_PYTHON}"
        )
    elif runs_in_python():
        advice = f"It runs in Python, but torch.export cannot follow it. {TRAINS_IN_PYTHON}"
    else:
        advice = (
            "See that model(**example_batch) runs in Python, and for any number of rows. The batch "
            f"has {example.description}."
        )
    mode = "training" if model.training else "evaluation"
    return with_lines(f"cannot trace the model in {mode} mode. {advice}", line, cause)


def _layerdrop_settings(model: torch.nn.Module) -> str:
    configs = [getattr(module, "config", None) for module in model.modules()]
    settings = [item for config in configs for item in getattr(config, "__dict__", {}).items()]
    names = {name for name, value in settings if _LAYERDROP.search(name) and value}
    return " and ".join(sorted(names)) or "its layerdrop"


def check_types(error: Exception, example: Example, model: torch.nn.Module) -> None:
    """Raises if the eager model failed on a type of the example, such as NumPy's float64.

    Tracing lets many such pairs of types pass.
    """
    usual = {torch.int64, torch.bool, *(weight.dtype for weight in model.parameters())}
    is_unusual = any(tensor.dtype not in usual for tensor in example.tensors.values())
    if is_unusual and _TYPE_FAULT.search(str(error)):
        text = (
            f"the model does not take the example's types: {example.description}. Give it those "
            "that forward needs, as with x.float() or y.long(); the data is then converted to them."
        )
        raise ExportError(with_lines(text, _source.raising(error), first_line(error))) from error

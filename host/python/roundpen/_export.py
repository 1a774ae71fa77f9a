"""`export`: traces a model once for training and once for evaluation."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from roundpen import _archive, _diagnosis, _tracing
from roundpen._batch import Dimensions, Example
from roundpen._call import Call
from roundpen._errors import ExportError, ExportWarning


def export(
    model: torch.nn.Module,
    example_batch: Mapping[str, Any],
    path: str | os.PathLike[str],
    dynamic: Mapping[str, Dimensions] | Dimensions | None = None,
    *,
    outputs: Iterable[str] | None = None,
) -> Path:
    """Writes `model` with its weights to `path`, for a run file's `[model] file`.

    The model is called as `model(**example_batch)` and returns a dict: `loss`, a mean; optionally
    `weight`, what that mean is over; other scalars, which become metrics; and larger tensors.
    Entries that are not tensors are left out. The model's weights and mode stay as they are.

    Args:
        model: Any module that `torch.export` can trace.
        example_batch: Tensors or NumPy arrays by name, of one row or more, in the types that the
            model takes. Other values, such as a flag, are fixed in the graphs.
        path: The file to write, whole or not at all. Missing folders are made.
        dynamic: The dimensions that vary besides the rows: `{"input_ids": 1, "labels": 1}`, with a
            list for several; or just `1`, for that dimension of every tensor that has it.
        outputs: The outputs to keep besides `loss` and `weight`; by default all.

    Returns:
        The path of the file.

    Raises:
        ExportError: If an argument is wrong, the model cannot be traced, or it returns no loss that
            has a gradient.

    Warns:
        ExportWarning: Where the graphs may behave differently from the model.
    """
    _check_model(model)
    example = Example(model, example_batch, dynamic)
    file = _archive.destination(path)
    call = Call(model, example.constants, outputs)
    with _tracing.prepared(model):
        programs = {
            "training": _trace(call, example, training=True),
            "evaluation": _trace(call, example, training=False),
        }
        _diagnosis.check_types(programs["training"], example)
    for caveat in dict.fromkeys(call.settings.caveats):
        warnings.warn(caveat, ExportWarning, stacklevel=2)
    _archive.write(file, programs)
    return file


def _check_model(model: object) -> None:
    if isinstance(model, type):
        raise ExportError(f"the model is a class; give an instance, as {model.__name__}()")
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"the model is of type {type(model).__name__}; give a torch.nn.Module")
    if model.forward == torch.nn.Module.forward.__get__(model):
        raise ExportError(
            f"{type(model).__name__} has no forward; write one that takes the batch's tensors by "
            'name and returns a dict such as {"loss": loss}'
        )
    if any(torch.nn.parameter.is_lazy(p) or p.is_meta for p in model.parameters()):
        raise ExportError(
            "the model has parameters without values; load them, or run lazy modules once"
        )


def _trace(call: Call, example: Example, training: bool) -> torch.export.ExportedProgram:
    call.train(training)
    try:
        program = torch.export.export(
            call, (example.tensors,), dynamic_shapes=(example.dynamic_shapes(),), strict=False
        )
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(_diagnosis.explain(error, example, training)) from error
    call.settings.caveats += _tracing.size_assumptions(program)
    return program

"""`export`: traces a model for training and for evaluation."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from roundpen import (
    _archive,
    _attention,
    _autocast,
    _diagnosis,
    _dtypes,
    _precision,
    _stand_ins,
    _tracing,
)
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
        programs = _programs(call, example, "training") | _programs(call, example, "evaluation")
        _diagnosis.check_types(programs["training"], example)
    for caveat in dict.fromkeys(call.settings.caveats):
        warnings.warn(caveat, ExportWarning, stacklevel=2)
    _archive.write(file, programs, _archive.special_tokens(model))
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


def _programs(call: Call, example: Example, mode: str) -> dict[str, ExportedProgram]:
    """The graphs of one mode, by their names in the archive."""
    call.train(mode == "training")
    tracer = _Tracer(call, example)
    try:
        plain = tracer.trace()
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(_diagnosis.explain(error, example, call.training)) from error
    variants = _precision.variants(plain, tracer.trace, call.settings.caveats)
    return {mode: plain[0]} | {f"{mode}.{suffix}": graph for suffix, graph in variants.items()}


class _Tracer:
    """Traces the model in its present mode, in any precision."""

    def __init__(self, call: Call, example: Example) -> None:
        self.call = call
        self.example = example
        self.device = next(iter(example.tensors.values())).device.type

    def trace(self, autocast: torch.dtype | None = None) -> _precision.Trace:
        usage, masks = _stand_ins.Usage(), _attention.Masks()
        recorder = _dtypes.Recorder(usage, follows=autocast is not None)
        try:
            with masks.skipped():
                return self._trace(autocast, usage, recorder), usage
        except ExportError:
            raise
        except Exception:
            if not (masks.were_skipped or (autocast is None and recorder.has_rewritten)):
                raise
        # The model may trace only as it is written. Nothing then sees what it reads.
        usage.read = True
        return self._trace(autocast, usage, recorder if autocast else nullcontext()), usage

    def _trace(
        self,
        autocast: torch.dtype | None,
        usage: _stand_ins.Usage,
        recorder: AbstractContextManager[Any],
    ) -> ExportedProgram:
        settings = self.call.settings
        settings.recorder = recorder
        with ExitStack() as stack:
            if autocast is not None:
                stack.enter_context(torch.autocast(self.device, autocast))
                stack.enter_context(mock.patch.object(torch, "finfo", _stand_ins.finfo))
            stack.enter_context(_autocast.redirected(self.device, usage, settings.caveats))
            shapes = (self.example.dynamic_shapes(),)
            program = torch.export.export(
                self.call, (self.example.tensors,), dynamic_shapes=shapes, strict=False
            )
        _dtypes.keep_dtypes_in_moves(program)
        settings.caveats += _tracing.size_assumptions(program)
        return program

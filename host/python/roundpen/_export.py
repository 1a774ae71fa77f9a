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
    _check,
    _diagnosis,
    _dtypes,
    _observer,
    _precision,
    _stand_ins,
    _tracing,
)
from roundpen._batch import Dimensions, Example
from roundpen._call import Call, ModelFailure
from roundpen._errors import ExportError, ExportWarning
from roundpen._modes import Modes
from roundpen._progress import Progress
from roundpen._state import Snapshot


def export(
    model: torch.nn.Module,
    example_batch: Mapping[str, Any],
    path: str | os.PathLike[str],
    dynamic: Mapping[str, Dimensions] | Dimensions | None = None,
    *,
    outputs: Iterable[str] | None = None,
    check: bool = True,
    values: Mapping[str, float] | None = None,
) -> Path:
    """Writes `model` with its weights to `path`, for a run file's `[model] file`.

    The model is called as `model(**example_batch)` and returns a dict: `loss`, a mean; optionally
    `weight`, what that mean is over; other scalars, which become metrics; and larger tensors.
    Entries that are not tensors are left out. The model and the random generators stay as they are.

    Args:
        model: Any module that `torch.export` can trace.
        example_batch: Tensors or NumPy arrays by name, of one row or more, in the types that the
            model takes. Other values, such as a flag, are fixed in the graphs.
        path: The file to write, whole or not at all. Missing folders are made.
        dynamic: The dimensions that vary besides the rows: `{"input_ids": 1, "labels": 1}`, with a
            list for several; or just `1`, for that dimension of every tensor that has it.
        outputs: The outputs to keep besides `loss` and `weight`; by default all.
        check: Whether to run the model and its graphs side by side for a few steps. That takes
            memory for a copy of the weights, and for the gradients and activations of four samples.
        values: Arguments of `forward` that come from the run file's `[values]`, each with an example.
            The model gets them as tensors without dimensions, and schedulers can change them.

    Returns:
        The path of the file.

    Raises:
        ExportError: If an argument is wrong, the model cannot be traced, or it returns no loss that
            has a gradient.

    Warns:
        ExportWarning: Where the graphs may behave differently from the model.
    """
    _check_model(model)
    example = Example(model, example_batch, dynamic, values or {})
    file = _archive.destination(path)
    call = Call(model, example, outputs)
    progress = Progress()
    with progress:
        programs = _Exporter(call, example, progress, check).programs()
        for caveat in call.settings.caveats.messages:
            warnings.warn(caveat, ExportWarning, stacklevel=2)
        progress.stage = f"writing {file}"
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


class _Exporter:
    """Traces and checks a model in each mode."""

    def __init__(self, call: Call, example: Example, progress: Progress, check: bool) -> None:
        self.call = call
        self.example = example
        self.progress = progress
        self.check = check
        self.caveats = call.settings.caveats
        self.modes = Modes(call.model)
        self.has_hooks = _observer.report_hooks(call.model, self.caveats)

    def programs(self) -> dict[str, ExportedProgram]:
        """The graphs, by their names in the archive."""
        model = self.call.model
        tensors = [*model.parameters(), *self.example.tensors.values()]
        with ExitStack() as stack:
            stack.enter_context(_tracing.prepared(model))
            stack.enter_context(_tracing.generators_restored(tensors))
            stack.callback(Snapshot(model).restore)
            stack.callback(self.modes.restore)
            return self._programs("training") | self._programs("evaluation")

    def _programs(self, mode: str) -> dict[str, ExportedProgram]:
        self.call.training = mode == "training"
        self.modes.set(self.call.training)
        if self.call.training:
            self.modes.report_doubts(self.caveats)
        self.progress.stage = f"tracing the model for {mode}"
        tracer = _Tracer(self.call, self.example)
        try:
            plain = tracer.trace()
        except ExportError:
            raise
        except Exception as error:
            message = _diagnosis.explain(error, self.call, self.example, self._runs_in_python)
            raise ExportError(message) from error
        if self.check:
            self.progress.stage = f"checking the graph for {mode}, which check=False skips"
            _archive.check_tensors(plain[0])
            # A hook may do anything, such as step an optimizer, and it is known to be lost.
            _check.Check(self.call, self.modes, plain[0], self.example, not self.has_hooks).run()
        self.progress.stage = f"tracing the model for {mode} in mixed precision"
        variants = _precision.variants(plain, tracer.trace, self.caveats)
        return {mode: plain[0]} | {f"{mode}.{suffix}": graph for suffix, graph in variants.items()}

    def _runs_in_python(self) -> bool:
        return self.check and _check.runs_in_python(self.call, self.modes, self.example)


class _Tracer:
    """Traces the model in its present mode, in any precision, and each time from the same state."""

    def __init__(self, call: Call, example: Example) -> None:
        self.call = call
        self.example = example
        self.device = next(iter(example.tensors.values())).device.type
        self.state = Snapshot(call.model)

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
        known_buffers = len(settings.buffers.assigned)
        with ExitStack() as stack:
            stack.callback(self.state.restore)
            if autocast is not None:
                stack.enter_context(torch.autocast(self.device, autocast))
                stack.enter_context(mock.patch.object(torch, "finfo", _stand_ins.finfo))
            stack.enter_context(_autocast.redirected(self.device, usage, settings.caveats))
            program = self._export()
        if len(settings.buffers.assigned) > known_buffers:
            return self._trace(autocast, usage, recorder)
        _dtypes.keep_dtypes_in_moves(program)
        for guard, line in _tracing.branches_on_sizes(program).items():
            settings.caveats.add(
                f"the graph follows the path that Python took where {guard}, and takes it for every "
                "size. Write the branch with torch.cond, unless all batches meet that condition",
                line,
            )
        return program

    def _export(self) -> ExportedProgram:
        batch, shapes = (self.example.tensors,), (self.example.dynamic_shapes(),)
        try:
            return torch.export.export(self.call, batch, dynamic_shapes=shapes, strict=False)
        except ModelFailure as failure:
            error = failure.__cause__ or failure
        raise error

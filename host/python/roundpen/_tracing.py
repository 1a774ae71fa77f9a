"""Where `torch.export` needs help to capture a model for training, and what it cannot capture."""

import math
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributions import Distribution
from torch.export._patches import _register_rnn_while_loop_decomposition as _decomposed_as

from roundpen import _source

_SIZE = re.compile(r"L\['batch'\]\['(.*?)'\]\.size\(\)\[(\d+)\]")
# A remainder, or a size that must exceed or differ from a number above 2. The other conditions are
# upper bounds and equal sizes, which runs check, or come from tracing's distrust of sizes 0 and 1.
_BRANCH = re.compile(r"% \d+\) [=!]=|^\S+ (>|>=|!=) ([3-9]|\d\d+)$|^([3-9]|\d\d+) <=? \S+$")
_ENFORCED = re.compile(r"\S+ <=? \d+|\d+ >=? \S+|\S+ == \S+")


@contextmanager
def prepared(model: torch.nn.Module) -> Iterator[None]:
    """Sets PyTorch up for tracing, and afterwards puts it back."""
    aten = torch.ops.aten
    with ExitStack() as stack:
        # Inference mode hides gradients, but weights that were made in it can be traced only in it.
        stack.enter_context(torch.inference_mode(any(w.is_inference() for w in model.parameters())))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=r"(?s).*(_flat_weights|assigned during export)")
        # Distributions check their arguments by branching on values, which no trace can hold.
        stack.enter_context(mock.patch.object(Distribution, "_validate_args", False))
        for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            stack.enter_context(_shapes_from(layer.input, _recurrent_shapes))
        stack.enter_context(_shapes_from(aten.ctc_loss.Tensor, _ctc_shape))
        # transformers leaves out its full-precision regions unless autocast is on, as it may be
        # when the graph runs.
        for name in {type(module).__module__ for module in model.modules()}:
            source = sys.modules.get(name)
            if name.startswith("transformers.") and hasattr(source, "maybe_autocast"):
                stack.enter_context(mock.patch.object(source, "maybe_autocast", torch.autocast))
        yield


@contextmanager
def _shapes_from(operator: Any, shapes: Callable[..., Any]) -> Iterator[None]:
    """Has tracing, but not eager mode, call `shapes` in place of an operator's implementation."""
    # The operator remembers what it dispatched to, and a later torch.compile must not get `shapes`.
    forget = getattr(operator, "_dispatch_cache", {}).clear
    forget()
    try:
        with _decomposed_as(operator, shapes):
            yield
    finally:
        forget()


def _recurrent_shapes(
    x: torch.Tensor,
    state: Any,
    weights: list[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """Results with the shapes of a recurrent layer's; the graph keeps the layer's own operator.

    PyTorch finds these shapes by unrolling the sequence, which fixes its length.
    """
    states = [state] if torch.is_tensor(state) else list(state)
    x = x.transpose(0, 1) if batch_first else x
    width = states[0].shape[2] * (2 if bidirectional else 1)
    link = x.sum() + sum(weight.sum() for weight in weights)
    output = x.new_zeros(x.shape[0], x.shape[1], width) + link
    return (output.transpose(0, 1) if batch_first else output, *(s + link for s in states))


def _ctc_shape(
    log_probabilities: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor,
    target_lengths: torch.Tensor,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> torch.Tensor:
    """A result with the shape of `ctc_loss`'s, which PyTorch cannot find without the lengths' values."""
    losses = log_probabilities.sum((0, -1))
    return losses.sum() if reduction else losses


def generators_restored(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[Any]:
    """Afterwards puts back PyTorch's generators for the CPU and the tensors' devices."""
    devices = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
    kind = next((device.type for device in devices), "cuda")
    return torch.random.fork_rng(list(devices), device_type=kind)


def readable_sizes(text: str) -> str:
    """Spells the sizes of the batch's tensors as the model's author would: `x.shape[0]`."""
    return _SIZE.sub(r"\1.shape[\2]", text)


def holds_for(program: torch.export.ExportedProgram, batch: Mapping[str, torch.Tensor]) -> bool:
    """Whether a batch meets the conditions on sizes that PyTorch wrote down, as Python, in a trace."""
    names = {"L": {"batch": batch}, "math": math, "torch": torch}
    try:
        return all(eval(guard, names) for guard in program._guards_code)
    except (ArithmeticError, LookupError, NameError):
        return False


def branches_on_sizes(program: torch.export.ExportedProgram) -> dict[str, _source.Line | None]:
    """The conditions on sizes that the model branched on and no run refuses, with their lines."""
    guards = [readable_sizes(guard) for guard in program._guards_code]
    lines = _guard_lines(program)
    if len(lines) != len(guards):
        return {guard: None for guard in guards if _BRANCH.search(guard)}
    return {
        guard: line
        for guard, line in zip(guards, lines, strict=True)
        if _source.is_model_file(line.file)
        and (_BRANCH.search(guard) or (_source.is_user_file(line.file) and _is_branch(guard, line)))
    }


def _is_branch(guard: str, line: _source.Line) -> bool:
    """A line that calls an operator is also named for the conditions of that operator's shapes."""
    return not _ENFORCED.fullmatch(guard) and bool(re.search(r"\b(if|elif|while)\b", line.text()))


def _guard_lines(program: torch.export.ExportedProgram) -> list[_source.Line]:
    """Where each guard arose; nothing if this version of PyTorch does not say."""
    try:
        inputs = program.graph.find_nodes(op="placeholder")
        guards = inputs[-1].meta["val"].shape[0].node.shape_env.guards
        places = [guard.sloc.framework_loc for guard in guards]
        return [_source.Line(place.filename, place.lineno) for place in places]
    except (AttributeError, LookupError):
        return []

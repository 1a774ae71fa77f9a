"""Where `torch.export` needs help to capture a model for training, and what it cannot capture."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributions import Distribution
from torch.export._patches import _register_rnn_while_loop_decomposition as _decomposed_as

_SIZE = re.compile(r"L\['batch'\]\['(.*?)'\]\.size\(\)\[(\d+)\]")
# A remainder, or a size that must exceed or differ from a number above 2. The other conditions are
# upper bounds and equal sizes, which runs check, or come from tracing's distrust of sizes 0 and 1.
_BRANCH = re.compile(r"% \d+\) [=!]=|^\S+ (>|>=|!=) ([3-9]|\d\d+)$|^([3-9]|\d\d+) <=? \S+$")


@contextmanager
def prepared(model: torch.nn.Module) -> Iterator[None]:
    """Sets PyTorch up for tracing, and afterwards puts it and each module's mode back."""
    aten = torch.ops.aten
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        # Inference mode hides gradients, but weights that were made in it can be traced only in it.
        stack.enter_context(torch.inference_mode(any(w.is_inference() for w in model.parameters())))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=r"(?s).*_flat_weights")
        # Distributions check their arguments by branching on values, which no trace can hold.
        stack.enter_context(mock.patch.object(Distribution, "_validate_args", False))
        for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            stack.enter_context(_decomposed_as(layer.input, _recurrent_shapes))
        # transformers leaves out its full-precision regions unless autocast is on, as it may be
        # when the graph runs.
        for name in {type(module).__module__ for module in model.modules()}:
            source = sys.modules.get(name)
            if name.startswith("transformers.") and hasattr(source, "maybe_autocast"):
                stack.enter_context(mock.patch.object(source, "maybe_autocast", torch.autocast))
        yield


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


def custom_gradients(outputs: Iterable[torch.Tensor]) -> list[str]:
    """A caveat for each kind of `autograd.Function` that the outputs pass through."""
    waiting = [tensor.grad_fn for tensor in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    kinds = {node._forward_cls for node in seen if hasattr(node, "_forward_cls")}
    names = {k.__name__ for k in kinds if not k.__module__.startswith("torch._higher_order_ops")}
    return [
        f"{name}.backward is not exported: training uses the derivative of its forward. For another "
        "gradient, write it with detach, as in x + (x.round() - x).detach()"
        for name in sorted(names)
    ]


def readable_sizes(text: str) -> str:
    """Spells the sizes of the batch's tensors as the model's author would: `x.shape[0]`."""
    return _SIZE.sub(r"\1.shape[\2]", text)


def size_assumptions(program: torch.export.ExportedProgram) -> list[str]:
    """A caveat for each condition on sizes that the trace holds for and no run checks."""
    return [
        f"the graph follows the path that Python took where {guard}, and takes it for every size"
        for guard in map(readable_sizes, program._guards_code)
        if _BRANCH.search(guard)
    ]

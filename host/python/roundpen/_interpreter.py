"""Runs a traced graph in Python, in the way that the trainer runs it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_unflatten

aten, higher_order = torch.ops.aten, torch.ops.higher_order

_RESHAPES = {aten.view.default: aten.reshape.default, aten.view_as.default: aten.reshape_as.default}


def run(
    program: ExportedProgram,
    weights: Mapping[str, Tensor],
    batch: Mapping[str, Tensor],
    on_result: Callable[[Any], None] | None = None,
) -> dict[str, Tensor]:
    """The outputs for a batch. `weights` has the parameters, buffers and constants by name."""
    tensors = iter(batch.values())
    inputs = [
        next(tensors) if spec.kind is InputKind.USER_INPUT else weights[spec.target]
        for spec in program.graph_signature.input_specs
    ]
    outputs = _Interpreter(program.graph_module, on_result).run(*inputs)
    return tree_unflatten(outputs, program.call_spec.out_spec)


def plain_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """`torch.cond` without the seconds that it takes to compile its branches."""
    return true_fn(*operands) if pred else false_fn(*operands)


class _Interpreter(torch.fx.Interpreter):
    def __init__(
        self, graph: torch.fx.GraphModule, on_result: Callable[[Any], None] | None
    ) -> None:
        super().__init__(graph)
        self.on_result = on_result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is aten._assert_tensor_metadata.default:
            return None
        if target is higher_order.cond:
            return self._nested(args[1] if args[0] else args[2], args[3])
        if target is higher_order.wrap_with_set_grad_enabled:
            with torch.set_grad_enabled(args[0]):
                return self._nested(args[1], args[2:])
        if target is higher_order.wrap_with_autocast:
            with torch.autocast(*args[:4]):
                return self._nested(args[4], args[5:])
        result = _RESHAPES.get(target, target)(*args, **kwargs)
        if self.on_result:
            self.on_result(result)
        return result

    def _nested(self, graph: torch.fx.GraphModule, operands: Any) -> Any:
        return _Interpreter(graph, self.on_result).run(*operands)

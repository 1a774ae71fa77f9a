"""Keeps the dtypes of a trace out of its graph, since autocast decides them when the graph runs.

A trace records `x.to(h.dtype)` as a cast to the dtype that `h` happened to have. That dtype depends
on the precision, and on the device too: softmax gives float32 on CUDA and 16 bits on the CPU. So the
cast is recorded as `x.type_as(h)`, which is right everywhere.
"""

import dis
import functools
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from roundpen import _graphs
from roundpen._stand_ins import Dtype, Number, StandIn, Usage, real

aten = torch.ops.aten

_GET_DTYPE = Tensor.dtype.__get__
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
# These pass float32 through on every device, as views and pointwise operators do.
_KEEP_FLOAT32 = (aten.embedding, aten.dropout, aten.layer_norm, aten.cat, aten.index)
# These take a scalar tensor wherever they take a number.
_TAKE_TENSORS = {"where", "add", "sub", "mul", "div", "rsub", "lt", "le", "gt", "ge", "eq", "ne"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
_DTYPE_NAMES = ("dtype", "float32", "float", "bfloat16", "float16", "half")


class Recorder(TorchFunctionMode):
    """Rewrites a model's calls so that their dtypes follow the tensors that they came from.

    Unless `follows`, the model gets real dtypes, and `usage` only says whether it read any.
    """

    def __init__(self, usage: Usage, follows: bool) -> None:
        super().__init__()
        self.usage = usage
        self.follows = follows
        self.has_rewritten = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch.cond compiles its branches, and would compile this method with them.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func == _GET_DTYPE:
            return self._dtype(args[0], sys._getframe(1))
        name = getattr(func, "__name__", "")
        if name in _CASTS and args and func is getattr(Tensor, name):
            return self._cast(func, args, kwargs)
        if self.follows and any(isinstance(leaf, StandIn) for leaf in tree_leaves((args, kwargs))):
            return _call_with_stand_ins(func, name, args, kwargs)
        if name == "__setitem__" and isinstance(args[2], int | float) and _can_vary(args[0]):
            self.has_rewritten = True
            return _assign_number(*args)
        if name in ("new_tensor", "new") and "dtype" not in kwargs and _can_vary(args[0]):
            return self._new(func, *args, **kwargs)
        if name == "result_type":
            self.usage.read = self.usage.inspected = True
        return func(*args, **kwargs)

    def _dtype(self, tensor: Tensor, caller: FrameType) -> Any:
        if not (is_model_code(caller) and _can_vary(tensor)):
            return tensor.dtype
        self.usage.read = True
        if not self.follows:
            return tensor.dtype
        dtype = Dtype(tensor, self.usage)
        return dtype.inspect() if _needs_real_dtypes(caller.f_code) else dtype

    def _cast(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, given = args[0], [*args[1:], *kwargs.values()]
        if func is Tensor.type and not given:
            if _can_vary(tensor):
                self.usage.read = self.usage.inspected = True
            return tensor.type()
        for value in given:
            source = value.source if isinstance(value, Dtype) else value
            if torch.is_tensor(source) and _can_vary(source):
                self.has_rewritten = True
                # A weight that stays the same object can still be assigned back to its module.
                keeps_identity = not self.follows and not _can_vary(tensor)
                result = tensor.type_as(source) if keeps_identity else _like(tensor, source)
                options = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
                return result.to(**options) if options else result
        if _can_vary(tensor):
            self.has_rewritten = True
            tensor = _graphs.untraced_alias(tensor)
        return func(tensor, *real(args[1:]), **real(kwargs))

    def _new(self, func: Any, like: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.usage.read = True
        if not self.follows or any(torch.is_tensor(value) for value in args):
            return func(like, *args, **kwargs)
        return func(like.new_empty(0, dtype=torch.float32), *args, **kwargs).type_as(like)


def is_model_code(frame: FrameType) -> bool:
    """Whether a frame belongs to the model or its layers, and not to PyTorch's tracing."""
    module = frame.f_globals.get("__name__", "")
    return module.startswith(("torch.nn.", "torch.distributions.")) or not module.startswith(
        "torch."
    )


def keep_dtypes_in_moves(program: torch.export.ExportedProgram) -> None:
    """Takes the dtype out of `x.cpu()`, `x.to(device)` and the like, where PyTorch fills it in."""
    for node in _graphs.operations(program):
        if node.target is aten.to.dtype_layout and "dtype" in node.kwargs:
            moved = node.args[0].meta.get("val")
            if torch.is_tensor(moved) and moved.dtype == node.kwargs["dtype"]:
                node.kwargs = {key: value for key, value in node.kwargs.items() if key != "dtype"}
    for module in _graphs.modules(program):
        module.recompile()


def _can_vary(tensor: Tensor) -> bool:
    """Whether autocast, on some device, may give this tensor another dtype."""
    node = _graphs.node_of(tensor)
    if node is None or node.op != "call_function":
        return False
    if tensor.dtype != torch.float32:
        return tensor.dtype in (torch.bfloat16, torch.float16)
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        if node.op != "call_function" or _has_fixed_dtype(node):
            continue
        if not _keeps_float32(node.target):
            return True
        waiting += [earlier for earlier in node.all_input_nodes if earlier not in seen]
        seen.update(node.all_input_nodes)
    return False


def _has_fixed_dtype(node: Node) -> bool:
    value = node.meta.get("val")
    if torch.is_tensor(value) and not value.is_floating_point():
        return True
    return isinstance(value, torch.SymInt) or node.target in (aten.to.dtype, aten.to.device)


def _keeps_float32(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload):
        return False
    is_pointwise = torch.Tag.pointwise in target.tags and target.overloadpacket is not aten.prelu
    return target.is_view or is_pointwise or target.overloadpacket in _KEEP_FLOAT32


@functools.cache
def _needs_real_dtypes(code: CodeType) -> bool:
    """Whether code has a test such as `dtype is torch.float16`, or has imported `finfo` by name."""
    for earlier, later in itertools.pairwise(dis.get_instructions(code)):
        if later.opname == "IS_OP" and earlier.argval in _DTYPE_NAMES:
            return True
        if earlier.opname == "LOAD_GLOBAL" and earlier.argval == "finfo":
            return True
    return False


def _like(tensor: Tensor, source: Tensor) -> Tensor:
    return _graphs.untraced_alias(tensor).type_as(source)


def _assign_number(tensor: Tensor, index: Any, number: float) -> None:
    """`tensor[index] = number`, without the constant of the traced dtype that PyTorch would make."""
    if torch.is_tensor(index) and index.dtype == torch.bool:
        # An assignment of a tensor through a mask would wait for the GPU to count the mask.
        trailing = (None,) * (tensor.dim() - index.dim())
        tensor.masked_fill_(index[(..., *trailing)], number)
    else:
        tensor[index] = tensor.new_full((), number)


def _call_with_stand_ins(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    dtypes = [value for value in (*args, *kwargs.values()) if isinstance(value, Dtype)]
    if not dtypes:
        return _call_with_numbers(func, name, args, kwargs)
    if name in ("view", "promote_types", "can_cast"):
        return func(*real(args), **real(kwargs))
    # float32 holds every value of the dtypes that the source can have.
    args, kwargs = tree_map_only(Dtype, lambda _: torch.float32, (args, kwargs))
    result = _call_with_numbers(func, name, args, kwargs)
    return tree_map_only(Tensor, lambda tensor: _like(tensor, dtypes[0].source), result)


def _call_with_numbers(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the operator with each limit as a tensor, or with its traced value if it takes none."""
    stem = name.strip("_")
    values = (*args, *kwargs.values())
    number = next((value for value in values if isinstance(value, Number)), None)
    if number is None:
        return func(*real(args), **real(kwargs))
    if stem in _TAKE_TENSORS and "alpha" not in kwargs:
        return _call_converted(func, args, kwargs, functools.partial(_operand, values))
    if stem in _CLAMPS and args:
        return _call_converted(func, args, kwargs, functools.partial(_bound, args[0]))
    if stem == "masked_fill" and args:
        # Given a tensor as its value, masked_fill waits for the GPU to read it.
        tensor, mask = args[0], kwargs["mask"] if "mask" in kwargs else args[1]
        filled = torch.where(mask, number.tensor().type_as(tensor), tensor)
        return tensor.copy_(filled) if name.endswith("_") else filled
    if stem in ("full", "full_like", "new_full", "tensor", "scalar_tensor", "new_tensor", "fill"):
        result = _call_converted(func, args, kwargs, lambda v: 0.0 if v is number else real(v))
        return result.copy_(number.tensor())
    if stem == "setitem":
        return func(args[0], args[1], number.tensor().type_as(args[0]))
    return func(*real(args), **real(kwargs))


def _call_converted(
    func: Any, args: Any, kwargs: dict[str, Any], convert: Callable[[Any], Any]
) -> Any:
    return func(*map(convert, args), **{key: convert(value) for key, value in kwargs.items()})


def _operand(operands: tuple[Any, ...], value: Any) -> Any:
    """A number as a tensor that, like the number, leaves the result's dtype to the other operand."""
    if not isinstance(value, Number):
        return value
    for other in operands:
        if torch.is_tensor(other) and other.is_floating_point() and other.dim() == 0:
            return value.tensor().type_as(other)
    return value.tensor()


def _bound(clamped: Tensor, value: Any) -> Any:
    """A bound as a tensor: clamp takes two numbers or two tensors, but not one of each."""
    if isinstance(value, Number):
        return value.tensor().type_as(clamped)
    return clamped.new_full((), value) if isinstance(value, int | float) else value

"""What a traced model gets for `x.dtype` and `torch.finfo(x.dtype)`: values that remember `x`.

PyTorch's functions accept any object that has `__torch_function__`, so `_dtypes.Recorder` sees where
these are used. To all other code they act as the real values, and note that it looked.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_FINFO = torch.finfo
_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclasses.dataclass
class Usage:
    """How one trace used what autocast decides."""

    read: bool = False
    """The model asked for a dtype that depends on the precision, or for autocast's state."""
    inspected: bool = False
    """Python code acted on the answer, so the graph holds for the traced precision alone."""


class StandIn:
    """A value as it is in this trace, for which the graph can compute the value in any run."""

    # PyTorch's own finfo reads the first field of its argument without checking the type. With
    # slots, that is a pointer, which it refuses as a dtype; without, it lies outside the object.
    __slots__ = ("usage", "value")

    def __init__(self, value: Any, usage: Usage) -> None:
        self.value = value
        self.usage = usage

    def inspect(self) -> Any:
        self.usage.inspected = True
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Satisfies isinstance(x.dtype, torch.dtype).
        return type(self.value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = real((args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inspect(), name)

    def __eq__(self, other: object) -> bool:
        return bool(self.inspect() == real(other))

    def __hash__(self) -> int:
        return hash(self.inspect())

    def __repr__(self) -> str:
        return repr(self.inspect())

    def __format__(self, specification: str) -> str:
        return format(self.inspect(), specification)

    def __deepcopy__(self, memo: object) -> "StandIn":
        return self


def real(values: Any) -> Any:
    """Nested values, with the traced value in place of each stand-in."""
    return tree_map_only(StandIn, StandIn.inspect, values)


class Dtype(StandIn):
    """The dtype of `source`."""

    is_floating_point = True
    is_complex = False

    def __init__(self, source: torch.Tensor, usage: Usage) -> None:
        super().__init__(source.dtype, usage)
        self.source = source

    def __eq__(self, other: object) -> bool:
        # A test for bool or an integer type has the same answer in every precision.
        return real(other) in _AUTOCAST_DTYPES and super().__eq__(other)

    __hash__ = StandIn.__hash__


class Number(StandIn):
    """A limit of a dtype, or the result of arithmetic on one."""

    def __init__(self, value: float, usage: Usage, tensor: Callable[[], torch.Tensor]) -> None:
        super().__init__(value, usage)
        self.tensor = tensor
        """Adds the number's computation to the graph, and gives it as a float32 scalar."""

    def __float__(self) -> float:
        return float(self.inspect())

    def __int__(self) -> int:
        return int(self.inspect())

    def __bool__(self) -> bool:
        return bool(self.inspect())


def _arithmetic(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(number: Number, *others: Any) -> Any:
        operands = (*others, number) if reflected else (number, *others)
        if any(torch.is_tensor(other) for other in others):
            return NotImplemented
        if not all(isinstance(other, int | float) for other in others):
            return operation(*real(operands))
        value = operation(*tree_map_only(Number, lambda each: each.value, operands))
        return Number(value, number.usage, lambda: operation(*map(_as_tensor, operands)))

    return method


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda number, other: operation(number.inspect(), real(other))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs"):
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _name in ("lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _comparison(getattr(operator, _name)))


def _as_tensor(value: Any) -> Any:
    return value.tensor() if isinstance(value, Number) else value


def _min(like: torch.Tensor) -> torch.Tensor:
    return like.new_full((), -math.inf).nan_to_num().float()


def _max(like: torch.Tensor) -> torch.Tensor:
    return like.new_full((), math.inf).nan_to_num().float()


def _eps(like: torch.Tensor) -> torch.Tensor:
    return like.new_ones(()).nextafter(like.new_full((), 2)).float() - 1


def _tiny(like: torch.Tensor) -> torch.Tensor:
    # In each binary format, max * tiny = 4 - 2 * eps.
    return (4 - 2 * _eps(like)) / _max(like)


_LIMITS = {"min": _min, "max": _max, "eps": _eps, "tiny": _tiny, "smallest_normal": _tiny}


class _Limits(StandIn):
    def __init__(self, dtype: Dtype) -> None:
        super().__init__(_FINFO(dtype.value), dtype.usage)
        self.source = dtype.source

    def __getattr__(self, name: str) -> Any:
        if name not in _LIMITS:
            return super().__getattr__(name)
        return Number(getattr(self.value, name), self.usage, lambda: _LIMITS[name](self.source))


def finfo(*args: Any, **kwargs: Any) -> Any:
    """Replaces `torch.finfo`, which takes no stand-in."""
    given = [*args, *kwargs.values()]
    return _Limits(given[0]) if given and isinstance(given[0], Dtype) else _FINFO(*args, **kwargs)

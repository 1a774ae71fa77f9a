"""A model's state in Python, which no graph holds: attributes, globals and random generators."""

import argparse
import copy
import dataclasses
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import nn

from roundpen import _source
from roundpen._batch import is_array

_MAX_ITEMS = 1000
"""The items of a longer container are not looked into."""
_MAX_ELEMENTS = 1 << 20
"""A larger array or tensor is not copied."""
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_MISSING = object()


@dataclasses.dataclass
class Variable:
    """One place that holds a value."""

    name: str
    read: Callable[[], Any]
    owner: "Variable | None"
    value: Any
    summary: Any
    """What is compared: a copy of a number, tensor or generator's state, or a container's length."""

    @property
    def is_generator(self) -> bool:
        return _generator_state(self.value) is not None

    def has_changed(self) -> bool:
        """Whether it, or a variable through which it is reached, has been written since."""
        try:
            now = self.read()
        except (LookupError, ValueError):
            return True
        is_same = isinstance(now, _PLAIN) or now is self.value
        is_same = is_same and _equal(_summary(now), self.summary)
        return not is_same or (self.owner is not None and self.owner.has_changed())


class Snapshot:
    """All that can be reached from a model, apart from the values of its parameters and buffers."""

    def __init__(self, model: nn.Module) -> None:
        self.variables: dict[str, Variable] = {}
        self._undo: list[Callable[[], Any]] = []
        self._seen: set[int] = set()
        self._weights = set(map(id, (*model.parameters(), *model.buffers())))
        self._packages = {type(m).__module__.partition(".")[0] for m in model.modules()} - {"torch"}
        self._waiting: deque[tuple[str, Callable[[], Any], Variable | None]] = deque()
        self._waiting.append(("Python's random module", lambda: random.random.__self__, None))  # type: ignore[attr-defined]
        if numpy := sys.modules.get("numpy"):
            numpy_generator = numpy.random.mtrand._rand
            self._waiting.append(("numpy.random", lambda: numpy_generator, None))
        self._waiting.append(("self", lambda: model, None))
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def restore(self) -> None:
        """Puts back whatever has changed."""
        for undo in self._undo:
            undo()

    def changed_in(self, later: "Snapshot") -> list[Variable]:
        """The variables of a later snapshot that are new or have another value."""
        changed = {
            name: variable
            for name, variable in later.variables.items()
            if name not in self.variables
            or not _equal(self.variables[name].summary, variable.summary)
        }
        return [v for v in changed.values() if v.owner is None or v.owner.name not in changed]

    def _visit(self, name: str, read: Callable[[], Any], owner: Variable | None) -> None:
        value = read()
        if id(value) in self._weights or value is _MISSING:
            return
        if id(value) in self._seen and _generator_state(value) is not None:
            return
        variable = self.variables[name] = Variable(name, read, owner, value, _summary(value))
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if torch.is_tensor(value) or is_array(value) or variable.is_generator:
            self._undo.append(lambda: _write_back(value, variable.summary))
        elif isinstance(value, dict):
            self._items(value, variable, lambda key: f"{name}[{key!r}]")
        elif isinstance(value, list | deque | set | tuple):
            self._sequence(value, variable)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType):
            self._waiting.append((value.__name__, lambda: value.__func__, None))
            self._waiting.append((f"{name}.__self__", lambda: value.__self__, None))
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, nn.Module):
            self._module(value, variable)
        elif self._is_inspected(type(value)) and hasattr(value, "__dict__"):
            self._items(vars(value), variable, lambda key: f"{name}.{key}")
            self._class(type(value))

    def _is_inspected(self, kind: type) -> bool:
        """Whether to look into its objects. Other libraries' objects, such as loggers, are skipped."""
        is_models = kind.__module__.partition(".")[0] in self._packages
        return kind in (SimpleNamespace, argparse.Namespace) or is_models or _is_user_class(kind)

    def _module(self, module: nn.Module, variable: Variable) -> None:
        attributes = vars(module)
        registries = ("_modules", "_parameters", "_buffers")
        self._items(attributes, variable, lambda key: f"{variable.name}.{key}", registries)
        self._items(module._modules, variable, lambda key: f"{variable.name}.{key}")
        for registry in (module._parameters, module._buffers):
            self._items(registry, variable, str, skipped=tuple(registry))
        self._class(type(module))

    def _items(
        self,
        items: dict[Any, Any],
        owner: Variable,
        name: Callable[[Any], str],
        skipped: tuple[str, ...] = (),
    ) -> None:
        saved = dict(items)

        def undo() -> None:
            if not (_identical(items, saved) and _identical(items.values(), saved.values())):
                # Subclasses such as the outputs of transformers forbid `update`.
                items.clear()
                for key, value in saved.items():
                    items[key] = value

        self._undo.append(undo)
        if len(saved) <= _MAX_ITEMS or isinstance(owner.value, nn.Module):
            for key in saved:
                if key not in skipped:
                    self._waiting.append((name(key), _reader(items, key), owner))

    def _sequence(self, items: Any, owner: Variable) -> None:
        saved = list(items)

        def undo() -> None:
            if not _identical(items, saved):
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(saved)

        self._undo.append(undo)
        if len(saved) <= _MAX_ITEMS and not isinstance(items, set):
            for index in range(len(saved)):
                self._waiting.append((f"{owner.name}[{index}]", _reader(items, index), owner))

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if id(base.__mro__) not in self._seen:
                self._seen.add(id(base.__mro__))
                for key in vars(base) if _is_user_class(base) else ():
                    if key == "__call__" or not key.startswith("__"):
                        self._attribute(base, key, f"{base.__name__}.{key}")

    def _function(self, function: FunctionType) -> None:
        if wrapped := getattr(function, "__wrapped__", None):
            self._waiting.append((function.__qualname__ + ".__wrapped__", lambda: wrapped, None))
        code = function.__code__
        if not _source.is_user_file(code.co_filename):
            return
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._cell(cell, f"{key}, of {function.__qualname__}")
        names = sorted(set(_names(code)))
        for key in filter(function.__globals__.__contains__, names):
            value = function.__globals__[key]
            if not isinstance(value, ModuleType):
                self._global(function.__globals__, key)
            elif _source.is_user_file(getattr(value, "__file__", None) or torch.__file__):
                for attribute in filter(vars(value).__contains__, names):
                    self._global(vars(value), attribute)

    def _attribute(self, kind: type, key: str, name: str) -> None:
        saved = vars(kind)[key]

        def undo() -> None:
            if vars(kind).get(key) is not saved:
                setattr(kind, key, saved)

        self._undo.append(undo)
        self._waiting.append((name, lambda: _unwrapped(vars(kind)[key]), None))

    def _global(self, namespace: dict[str, Any], key: str) -> None:
        saved = namespace[key]
        self._undo.append(lambda: namespace.__setitem__(key, saved))
        name = f"{namespace.get('__name__')}.{key}".removeprefix("__main__.")
        self._waiting.append((name, _reader(namespace, key), None))

    def _cell(self, cell: CellType, name: str) -> None:
        if (saved := _contents(cell)) is not _MISSING:
            self._undo.append(lambda: setattr(cell, "cell_contents", saved))
            self._waiting.append((name, lambda: _contents(cell), None))


def writers(variables: list[Variable], call: Callable[[], Any]) -> dict[str, _source.Line | None]:
    """Makes a call line by line, and gives the first line that changes each of the variables."""
    found: dict[str, _source.Line | None] = {}
    latest: _source.Line | None = None

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal latest
        if not _source.is_model_file(frame.f_code.co_filename):
            return None
        found.update({v.name: latest for v in variables if v.name not in found and v.has_changed()})
        latest = _source.running(frame.f_back if event == "return" else frame)
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        call()
    finally:
        sys.settrace(previous)
    return found


def _reader(container: Any, key: Any) -> Callable[[], Any]:
    return lambda: container[key]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _unwrapped(attribute: Any) -> Any:
    if isinstance(attribute, property):
        return attribute.fget
    return attribute.__func__ if isinstance(attribute, staticmethod | classmethod) else attribute


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_user_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _source.is_user_file(file) if file else kind.__module__ not in sys.builtin_module_names


def _identical(left: Iterable[Any], right: Iterable[Any]) -> bool:
    return all(a is b for a, b in itertools.zip_longest(left, right, fillvalue=_MISSING))


def _is_numpy_type(value: Any, *names: str) -> bool:
    kinds = type(value).__mro__
    return any(kind.__name__ in names and kind.__module__.startswith("numpy") for kind in kinds)


def _generator_state(value: Any) -> Any:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if _is_numpy_type(value, "RandomState"):
        return value.get_state(legacy=False)
    return value.bit_generator.state if _is_numpy_type(value, "Generator") else None


def _summary(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict | list | deque | set | tuple):
        return (len(value),)
    if torch.is_tensor(value):
        is_plain = type(value.data) is torch.Tensor and value.layout == torch.strided
        is_small = is_plain and not value.is_meta and value.numel() <= _MAX_ELEMENTS
        return value.detach().clone() if is_small else torch.Tensor
    if not type(value).__module__.startswith(("numpy", "random", "itertools", "torch._C")):
        return type(value)
    if is_array(value):
        return value.copy() if value.size <= _MAX_ELEMENTS else type(value)
    if isinstance(value, itertools.count) or _is_numpy_type(value, "generic"):
        return repr(value)
    state = _generator_state(value)
    return type(value) if state is None else copy.copy(state)


def _write_back(value: Any, saved: Any) -> None:
    if isinstance(saved, type) or _equal(_summary(value), saved):
        return
    if isinstance(value, random.Random):
        value.setstate(saved)
    elif hasattr(value, "set_state"):
        value.set_state(saved)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = saved
    elif not torch.is_tensor(value):
        value[...] = saved
    elif value.shape == saved.shape:
        value.data.copy_(saved)
    else:
        value.data = saved


def _equal(left: Any, right: Any) -> bool:
    if type(left) is not type(right):
        return False
    if isinstance(left, dict):
        return all(_equal(value, right.get(key)) for key, value in left.items())
    if torch.is_tensor(left):
        if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
            return False
        # A GPU may round the same computation differently each time.
        tolerance = 0 if left.is_cpu else 1e-4
        return torch.equal(left, right) or (
            left.is_floating_point() and torch.allclose(left, right, tolerance, 0, equal_nan=True)
        )
    if is_array(left):
        return bool(left.tobytes() == right.tobytes())
    # NaN equals itself only as text.
    return bool(left == right or (isinstance(left, float) and repr(left) == repr(right)))

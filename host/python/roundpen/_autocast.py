"""Makes a model's own use of autocast apply to the device that it is traced on, whichever it names."""

import ast
import functools
import inspect
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from roundpen import _source
from roundpen._caveats import Caveats
from roundpen._dtypes import is_model_code
from roundpen._stand_ins import Usage, real

_is_enabled = torch.is_autocast_enabled
_get_dtype = torch.get_autocast_dtype
_initialize = torch.autocast.__init__
_enter = torch.autocast.__enter__
_exit = torch.autocast.__exit__


@contextmanager
def redirected(device: str, usage: Usage, caveats: Caveats) -> Iterator[None]:
    """Applies autocast regions to `device`, and answers questions about autocast for it."""
    regions = _Regions(device, usage, caveats)
    with ExitStack() as stack:
        for name, original, method in [
            ("__init__", _initialize, regions.initialize),
            ("__enter__", _enter, regions.enter),
            ("__exit__", _exit, regions.exit),
        ]:
            stack.enter_context(mock.patch.object(torch.autocast, name, _unbound(method, original)))
        for name, answer in [
            ("is_autocast_enabled", regions.is_enabled),
            ("is_autocast_cpu_enabled", regions.is_enabled),
            ("get_autocast_dtype", regions.dtype),
            ("get_autocast_gpu_dtype", regions.dtype),
        ]:
            if original := getattr(torch, name, None):
                stack.enter_context(mock.patch.object(torch, name, _query(original, answer, usage)))
        yield


def _unbound(method: Any, original: Any) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: method(*args, **kwargs))


def _query(
    original: Callable[..., Any], answer: Callable[..., Any], usage: Usage
) -> Callable[..., Any]:
    def query(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not is_model_code(sys._getframe(1)):
            return original(*args, **kwargs)
        usage.read = usage.inspected = True
        return answer(*args, **kwargs)

    return query


class _Regions:
    def __init__(self, device: str, usage: Usage, caveats: Caveats) -> None:
        self.device = device
        self.usage = usage
        self.caveats = caveats
        self.precision = _get_dtype(device) if _is_enabled(device) else None
        self.entered: list[torch.autocast] = []

    def is_enabled(self, device_type: str = "cuda") -> bool:
        return _is_enabled(self.device)

    def dtype(self, device_type: str = "cuda") -> torch.dtype:
        """The dtype of a region that names none: that of the region around it, or the default."""
        if _is_enabled(self.device):
            return _get_dtype(self.device)
        return self.precision or (torch.bfloat16 if device_type == "cpu" else torch.float16)

    def initialize(
        self,
        region: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if enabled and dtype is None:
            self.usage.read = True
            dtype = self.dtype(device_type)
        # PyTorch turns a region off where this machine lacks its device, but the run's may have it.
        _initialize(
            region, device_type, real(dtype), enabled and device_type == "cpu", cache_enabled
        )
        if device_type != "cpu":
            region._enabled = enabled
        region.is_as_written = True

    def enter(self, region: torch.autocast) -> torch.autocast:
        enabled = region._enabled
        if not enabled and not hasattr(region, "is_as_written") and _is_forced_off(region):
            enabled = self._was_meant_on(region)
        # A copy, because the model may keep its region and use it again after the export.
        copy = object.__new__(torch.autocast)
        vars(copy).update(vars(region), device=self.device, _enabled=enabled)
        self.entered.append(copy)
        _enter(copy)
        return region

    def exit(self, region: torch.autocast, *error: Any) -> Any:
        return _exit(self.entered.pop(), *error)

    def _was_meant_on(self, region: torch.autocast) -> bool:
        callers = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
        decorator = next((c for c in callers if c.get("autocast_instance") is region), {})
        position = 0 if isinstance(region, torch.cuda.amp.autocast) else 2
        enabled = _enabled_in_source(decorator.get("func"), position)
        if enabled is None:
            self.caveats.add(
                'a torch.autocast("cuda") that was made before the export is exported as disabled, '
                "because PyTorch disables it where there is no GPU. If it should be on, write "
                '`with torch.autocast("cuda"):` inside forward',
                _source.running(),
            )
        return bool(enabled)


def _is_forced_off(region: torch.autocast) -> bool:
    return region.device == "cuda" and not torch.cuda.is_available()


def _enabled_in_source(decorated: Any, position: int) -> bool | None:
    """The argument `enabled` of a function's autocast decorator, if it is a literal.

    The decorator was made at import, and without a GPU keeps no record of its argument.
    """
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(decorated))).body[0]
        for call in definition.decorator_list:
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("autocast"):
                given = [keyword.value for keyword in call.keywords if keyword.arg == "enabled"]
                given += call.args[position : position + 1]
                if any(keyword.arg is None for keyword in call.keywords):
                    return None
                return bool(ast.literal_eval(given[0])) if given else True
    except (AttributeError, OSError, SyntaxError, TypeError, ValueError):
        pass
    return None

"""Watches a traced model for what a graph would lose: hooks, collectives and the like."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from roundpen import _source, _updates
from roundpen._caveats import TRAINS_IN_PYTHON, Caveats, with_lines
from roundpen._errors import ExportError
from roundpen._means import Means

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__
_DIFFERENTIATE = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_HOOKS = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
_HOOK_LISTS = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
_INSTEAD_OF_HOOKS = "Remove it, or write its effect with detach: s * x + ((1 - s) * x).detach() scales a gradient by s"
# These ask about ranks to choose between ways of computing the same.
_ASK_ABOUT_RANKS = ("torch.", "transformers.", "accelerate.", "peft.")
_GENERATORS = ("random", "secrets", "numpy")


class Observer(TorchFunctionMode):
    """Sees each of the model's calls of PyTorch in one trace."""

    def __init__(self, model: nn.Module, means: Means, caveats: Caveats) -> None:
        super().__init__()
        self.model = model
        self.means = means
        self.caveats = caveats

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch.cond compiles its branches, and would compile this method with them.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func == _GET_DATA:
            return _updates.data(*args)
        if func == _SET_DATA:
            return _updates.set_data(self.model, *args)
        if func in _DIFFERENTIATE:
            text = "forward computes gradients itself, as for a gradient penalty, which a graph cannot do."
            raise ExportError(with_lines(f"{text} {TRAINS_IN_PYTHON}", _source.running()))
        if func in _HOOKS and self.model.training:
            text = f"a tensor's backward hook is not exported. {_INSTEAD_OF_HOOKS}"
            self.caveats.add(text, _source.running(), changes_results=True)
        result = func(*args, **kwargs)
        self.means.note(func, args, kwargs, result)
        return result


def report_hooks(model: nn.Module, caveats: Caveats) -> bool:
    """Notes the backward hooks of modules and parameters, and says whether there are any."""
    owners = [*model.named_modules(), *model.named_parameters()]
    hooks = [
        (f'of "{name}"' if name else "of the model", hook)
        for name, owner in owners
        for kind in _HOOK_LISTS
        for hook in (getattr(owner, kind, None) or {}).values()
    ]
    for kind in _HOOK_LISTS:
        registered = getattr(nn.modules.module, f"_global{kind}", {})
        hooks += [("of all modules", hook) for hook in registered.values()]
    # One function is often registered for every parameter.
    for line, owner in {_source.definition(hook): owner for owner, hook in hooks[::-1]}.items():
        text = f"the backward hook {owner} is not exported. {_INSTEAD_OF_HOOKS}"
        caveats.add(text, line, changes_results=True)
    return bool(hooks)


def report_custom_gradients(outputs: Iterable[Tensor], caveats: Caveats) -> None:
    """Notes each kind of `autograd.Function` that the outputs pass through."""
    waiting = [tensor.grad_fn for tensor in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    kinds = {node._forward_cls for node in seen if hasattr(node, "_forward_cls")}
    for kind in sorted(kinds, key=lambda kind: kind.__name__):
        if not kind.__module__.startswith(
            ("torch._higher_order_ops", "torch.nn.modules._functions")
        ):
            caveats.add(
                f"{kind.__name__}.backward is not exported: training uses the derivative of its "
                "forward. For another gradient, write it with detach, as in "
                "x + (x.round() - x).detach()",
                _source.definition(kind.backward),
                changes_results=True,
            )


@contextmanager
def checkpointing_noted(caveats: Caveats) -> Iterator[None]:
    """Notes activation checkpointing of both kinds, and other hooks on saved tensors."""
    enter = saved_tensors_hooks.__enter__

    def note() -> None:
        caveats.add(
            "activation checkpointing and offloading are not exported: the graph keeps all "
            "activations, and needs the memory for them. Turn it off, and accumulate smaller batches",
            _source.running(),
        )

    def noting_enter(hooks: saved_tensors_hooks) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            note()
        return enter(hooks)

    def plain_call(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        # As written it runs under no_grad, so the graph would give its weights no gradient.
        note()
        return function(*args)

    with (
        mock.patch.object(saved_tensors_hooks, "__enter__", noting_enter),
        mock.patch.object(CheckpointFunction, "apply", plain_call),
    ):
        yield


@contextmanager
def ranks_noted(caveats: Caveats) -> Iterator[None]:
    """Notes code that would act otherwise on several ranks, since the trace takes the path of one."""
    original = getattr(torch.distributed, "is_initialized", lambda: False)

    def is_initialized() -> bool:
        caller = sys._getframe(1)
        if isinstance(caller.f_locals.get("self"), nn.SyncBatchNorm):
            caveats.add(
                "SyncBatchNorm is exported as batch norm, so each rank takes statistics from its own "
                "samples. Use BatchNorm if that will do, or GroupNorm",
                _source.running(),
            )
            return False
        if not caller.f_globals.get("__name__", "").startswith(_ASK_ABOUT_RANKS):
            caveats.add(
                "forward asks whether there are several ranks, and the graph takes the same path on "
                "any number, without collectives. Remove the question if that will do",
                _source.running(),
            )
        return bool(original())

    with mock.patch.object(torch.distributed, "is_initialized", is_initialized, create=True):
        yield


@contextmanager
def seeding_noted(caveats: Caveats) -> Iterator[None]:
    """Notes randomness that leaves no state to watch: a generator that `forward` makes or seeds."""
    fresh = (
        "forward draws from a new generator, and the graph repeats one draw in every step. Draw "
        "with torch.rand or torch.distributions, and choose with torch.where"
    )
    seeded = (
        "forward seeds PyTorch's generator, and the graph does not, so it draws other numbers in "
        "each step. Keep noise that must not change in a buffer"
    )

    def noting(owner: Any, name: str, text: str, applies: Callable[..., bool] | None = None) -> Any:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if (not applies or applies(*args, **kwargs)) and _is_model_asking(sys._getframe(1)):
                caveats.add(text, _source.running(), changes_results=True)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    with (
        # `secrets`, `SystemRandom` and NumPy's generators without a seed all ask this.
        noting(random, "_urandom", fresh),
        noting(random.Random, "seed", fresh, lambda _, a=None, version=2: a is None),
        noting(torch, "manual_seed", seeded),
        noting(torch.random, "manual_seed", seeded),
    ):
        yield


def _is_model_asking(frame: FrameType) -> bool:
    """Whether the model made this call, and not PyTorch or a module that is being imported."""
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _GENERATORS:
        frame = frame.f_back
    return _source.is_model_file(frame.f_code.co_filename) and frame.f_code.co_name != "<module>"

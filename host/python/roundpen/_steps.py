"""A few steps of the eager model, and the same steps of its graph."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from roundpen import _autocast, _interpreter, _tracing
from roundpen._archive import memory_key
from roundpen._call import PREFIX, Call
from roundpen._caveats import Caveats
from roundpen._modes import Modes
from roundpen._stand_ins import Usage
from roundpen._state import Snapshot

Batch = Mapping[str, Tensor]

_SAMPLED_ELEMENTS = 4096
_UPDATE_SIZE = 0.01


@dataclasses.dataclass
class Digest:
    """Enough of a tensor to compare it with another, so that no step's gradients need be kept."""

    shape: tuple[int, ...]
    sample: Tensor
    root_mean_square: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Digest":
        dense = tensor.detach().to_dense()
        flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten()
        flat = flat if flat.dtype in (torch.float32, torch.float64) else flat.float()
        # An odd stride does not keep to one column of a matrix whose width is a power of two.
        sample = flat[:: flat.numel() // _SAMPLED_ELEMENTS | 1].to("cpu", copy=True).double()
        return cls(tuple(tensor.shape), sample, float(flat.norm()) / max(flat.numel(), 1) ** 0.5)


@dataclasses.dataclass
class Step:
    """What one forward and backward pass gave, by name."""

    outputs: dict[str, Digest]
    gradients: dict[str, Digest]
    weights: dict[str, Digest]


class Stepper:
    """Runs one mode of a model. Between the first two steps the parameters change by the same noise
    on both sides; an optimizer would let differences in rounding grow."""

    def __init__(self, call: Call, modes: Modes, backward: bool) -> None:
        self.call = call
        self.modes = modes
        self.backward = backward and call.training
        self.weights: dict[str, Tensor] = _named_weights(call)
        self.state = Snapshot(call.model)
        self._originals = {w: (w.data, w.requires_grad, w.grad) for w in self.weights.values()}
        copies = {memory_key(weight): weight for weight in self._originals}
        self._copies = {key: weight.detach().clone() for key, weight in copies.items()}

    @contextmanager
    def model_restored(self) -> Iterator[None]:
        """Lets the eager model run, and then undoes all that it did."""
        try:
            yield
        finally:
            self.state.restore()
            self.reset_weights()
            for weight, (_, requires_grad, gradient) in self._originals.items():
                if weight.requires_grad != requires_grad:
                    weight.requires_grad_(requires_grad)
                weight.grad = gradient

    def reset_weights(self) -> None:
        """Gives the model its parameters and buffers back, and leaves its other state."""
        for name, weight in self.weights.items():
            owner, _, key = name.rpartition(".")
            module = self.call.get_submodule(owner)
            (module._parameters if key in module._parameters else module._buffers)[key] = weight
        for weight, (data, _, _) in self._originals.items():
            if memory_key(weight) != memory_key(data):
                weight.data = data
            # A weight that did not change may be one that cannot be written, as an expanded one.
            if not torch.equal(data, self._copies[memory_key(data)]):
                data.copy_(self._copies[memory_key(data)])

    def eager_forward(self, batch: Batch) -> dict[str, Tensor]:
        with self._settings(batch):
            return self._eager(_cloned(batch))

    def eager_steps(
        self, batches: Iterable[Batch], mode: AbstractContextManager[Any] | None = None
    ) -> Iterator[Step]:
        """To be used within `model_restored`. `mode` is entered for each forward pass."""

        def forward(batch: Batch) -> dict[str, Tensor]:
            with mode or nullcontext():
                return self._eager(batch)

        for index, batch in enumerate(batches):
            if index == 1:
                # Weights change in training mode, and some models refresh caches on leaving it.
                if not self.call.training:
                    self.modes.set(True)
                self._update(self.weights)
                if not self.call.training:
                    self.modes.set(False)
            yield self._step(forward, batch, lambda: _named_weights(self.call))

    def graph_steps(
        self,
        program: ExportedProgram,
        batches: Iterable[Batch],
        on_result: Callable[[Any], None] | None = None,
    ) -> Iterator[Step]:
        """Runs on the copies of the weights, so the model cannot be run and restored afterwards."""
        weights = {
            name: self._copies[memory_key(weight)].requires_grad_(weight.requires_grad)
            for name, weight in self.weights.items()
        }
        constants = {k: v.detach().clone() for k, v in program.constants.items()}

        def forward(batch: Batch) -> dict[str, Tensor]:
            return _interpreter.run(program, constants | weights, batch, on_result)

        for index, batch in enumerate(batches):
            if index == 1:
                self._update(weights)
            yield self._step(forward, batch, lambda: weights)

    def _eager(self, batch: Batch) -> dict[str, Tensor]:
        device = next(iter(batch.values())).device.type
        with (
            _autocast.redirected(device, Usage(), Caveats()),
            mock.patch.object(torch, "cond", _interpreter.plain_cond),
        ):
            return self.call.eager(batch)

    def _step(
        self,
        forward: Callable[[Batch], dict[str, Tensor]],
        batch: Batch,
        weights: Callable[[], Mapping[str, Tensor]],
    ) -> Step:
        for weight in weights().values():
            weight.grad = None
        with self._settings(batch):
            outputs = forward(_cloned(batch))
            scalars = {k: t for k, t in outputs.items() if t.dim() == 0 and t.requires_grad}
            losses = [t for name, t in scalars.items() if "loss" in name] or [*scalars.values()]
            if self.backward and losses:
                # Unequal factors, since the losses of adversaries may cancel.
                torch.stack([t * (i + 1) for i, t in enumerate(losses)]).sum().backward()
        after = {name.removeprefix(PREFIX): weight for name, weight in weights().items()}
        gradients = {name: w.grad for name, w in after.items() if w.is_leaf and w.grad is not None}
        return Step(_digests(outputs), _digests(gradients), _digests(after))

    @contextmanager
    def _settings(self, batch: Batch) -> Iterator[None]:
        tensors = [*batch.values(), *self.weights.values()]
        with ExitStack() as stack:
            # Each pass starts from the same state, and so draws the same dropout.
            stack.enter_context(_tracing.generators_restored(tensors))
            stack.enter_context(torch.set_grad_enabled(self.call.training))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            if not all(tensor.is_cpu for tensor in tensors):
                # With and without a mask, a GPU takes kernels that draw dropout differently.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield

    def _update(self, weights: Mapping[str, Tensor]) -> None:
        trained = {weights[name]: None for name, w in self.weights.items() if self._originals[w][1]}
        for seed, weight in enumerate(trained):
            generator = torch.Generator(weight.device).manual_seed(seed)
            noise = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
            weight.data.add_(noise.uniform_(-_UPDATE_SIZE, _UPDATE_SIZE, generator=generator))


def _named_weights(call: Call) -> dict[str, Tensor]:
    parameters = dict(call.named_parameters(remove_duplicate=False))
    return parameters | dict(call.named_buffers(remove_duplicate=False))


def _cloned(batch: Batch) -> Batch:
    return {name: tensor.clone() for name, tensor in batch.items()}


def _digests(tensors: Mapping[str, Tensor]) -> dict[str, Digest]:
    return {name: Digest.of(tensor) for name, tensor in tensors.items()}

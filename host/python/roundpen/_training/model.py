"""An `nn.Module`, as the host's engine calls it."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from roundpen import _outputs, _transformers
from roundpen._batch import takes
from roundpen._errors import RunError, SettingsError
from roundpen._modes import Modes
from roundpen._trackers import Trackers
from roundpen._training import batches, seeds
from roundpen._training.buffers import Buffers
from roundpen._training.context import Context, dump

Place = tuple[int, int, int, int, bool]
"""The step, the epoch, the batch, the dataset, and whether this is the sanity check."""
Weights = list[tuple[list[str], torch.Tensor, str]]

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Model:
    def __init__(self, given: Any, context: Context, stage: str) -> None:
        """`stage` is `fit`, `validate`, `test` or `predict`."""
        self.module, self.context, self.stage = unwrap(given), context, stage
        self.device = context.device
        self.module.to(self.device)
        self.forward: Callable[..., Any] = self._compiled(given)
        self.arguments = _transformers.default_arguments(self.module)
        if _transformers.needs_asking_for_loss(self.module):
            self.arguments["return_loss"] = True
        self.buffers = Buffers(self.module)
        self.end_pass = self.buffers.take_back
        self.modes = Modes(self.module)
        self.requires_grad = [(own, own.requires_grad) for own in self.module.parameters()]
        self.is_training: bool | None = None
        self.frozen: list[tuple[str, nn.Parameter]] = []
        self.passes: list[tuple[Any, int, int, Place]] | None = None
        """The current step's, for an optimizer that runs them again."""
        if stage == "fit":
            self.module.zero_grad()

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiles = self.context.settings["model"].get("compile")
        return torch.compile(function) if compiles else function

    def tuple_names(self) -> list[str]:
        """What the parts of a tuple batch are called."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        return [own.name for own in parameters if own.kind <= own.POSITIONAL_OR_KEYWORD]

    def weights(self) -> Weights:
        parameters = _by_tensor(self.module.named_parameters(remove_duplicate=False))
        roles = [(names, t, "trained" if t.requires_grad else "frozen") for names, t in parameters]
        return roles + [(names, t, "buffer") for names, t in _by_tensor(self.buffers.named())]

    def reshaped_buffers(self) -> Weights:
        return [(names, t, "buffer") for names, t in _by_tensor(self.buffers.reshaped())]

    def frozen_hash(self) -> str | None:
        """With it, checkpoints leave out the frozen parameters."""
        if not self.context.settings["model"]["save_trained_only"]:
            return None
        digest = hashlib.sha256()
        for parameter in self.module.parameters():
            if not parameter.requires_grad:
                digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def attach(self, trackers: Any) -> None:
        self.context.current.trackers = Trackers(trackers)
        self.frozen = [(n, p) for n, p in self.module.named_parameters() if not p.requires_grad]

    def select(self, tensors: dict[str, torch.Tensor]) -> Any:
        """The batch for the tensors of one of the host's own sources."""
        return {
            name: tensor for name, tensor in tensors.items() if takes(self.module, name)
        } or tensors

    def run(
        self, batch: Any, samples: int, training: bool, seed: int, place: Place
    ) -> dict[str, torch.Tensor]:
        """One forward pass. The host has seeded torch, and set the gradient mode and autocast."""
        current = self.context.current
        current.step, current.epoch, current.batch, _, _ = place
        current.samples = samples
        if training is not self.is_training:
            self._switch(training)
        if self.device.type != "cpu":
            batch = batches.to_device(batch, self.device)
        if self.passes is not None and training:
            self.passes.append((batch, samples, seed, place))
        seeds.seed_python(seed)
        return self.call(batch, training, place)

    def call(self, batch: Any, training: bool, place: Place) -> dict[str, torch.Tensor]:
        if isinstance(batch, (list, tuple)):
            return self.tensors_of(self.forward(*batch, **self.arguments), training)
        if not isinstance(batch, Mapping):
            return self.tensors_of(self.forward(batch, **self.arguments), training)
        result = self.forward(**{**self.arguments, **batch})
        tensors = self.tensors_of(result, training)
        if (
            "weight" not in tensors
            and (weight := _transformers.loss_weight(result, batch)) is not None
        ):
            tensors["weight"] = weight
        return tensors

    def tensors_of(self, result: Any, training: bool) -> dict[str, torch.Tensor]:
        if (tensors := _outputs.named_tensors(result)) is not None:
            return tensors
        if isinstance(result, torch.Tensor) and result.numel() == 1 and self.stage != "predict":
            return {"loss": result}
        if isinstance(result, torch.Tensor) and not training:
            return {"output": result}
        if isinstance(result, list | tuple) and self.stage == "predict":
            return batches.named_tensors(result, ())
        raise RunError(_outputs.advice(result, training))

    def _switch(self, training: bool) -> None:
        self.is_training = training
        self.modes.set(training)

    def notify(self, event: str, place: Place, metrics: dict[str, float]) -> dict[str, float]:
        """Runs the model's own code for an event of the loop, and gives what that reports."""
        context, evaluates = self.context, event.startswith(("validation", "test"))
        context.current.step, context.current.epoch, *_ = place
        self._switch(not evaluates)
        seeds.seed_all(seeds.derive(event, context.seed, place[0], context.seat.rank), self.device)
        with torch.set_grad_enabled(not evaluates), self._autocast(evaluates):
            reported = self.on_event(event, place, metrics)
        # The code may have changed the mode, as generating text often does.
        self.is_training = None
        self.buffers.take_back()
        if unfrozen := [name for name, parameter in self.frozen if parameter.requires_grad]:
            raise SettingsError(
                f"{unfrozen[0]} was frozen when the run began, and now requires a gradient. "
                "Unfreezing in a run is not supported; start a second run from this one's weights"
            )
        return {str(name): float(value) for name, value in reported.items()}

    def on_event(self, event: str, place: Place, metrics: dict[str, float]) -> Mapping[str, Any]:
        method = getattr(self.module, "after_validation", None)
        if event != "validation-end" or place[4] or method is None:
            return {}
        return (method(metrics) if inspect.signature(method).parameters else method()) or {}

    def _autocast(self, wanted: bool) -> contextlib.AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.context.settings["trainer"]["precision"]) if wanted else None
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def state(self) -> dict[str, Any]:
        return self.buffers.state()

    def save(self) -> bytes:
        return dump(state) if (state := self.state()) else b""

    def restore(self, state: bytes) -> None:
        if state:
            self.load_state(self.context.load(state))

    def load_state(self, state: dict[str, Any]) -> None:
        self.buffers.restore(state)

    def close(self) -> None:
        """Leaves the module in the modes that it came in, and without gradients."""
        self.modes.restore()
        for parameter, requires_grad in self.requires_grad:
            parameter.requires_grad_(requires_grad)
        if self.stage == "fit":
            self.module.zero_grad()


def unwrap(given: Any) -> nn.Module:
    """The module whose names the weights have, once it is known to be one that can train."""
    if isinstance(given, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise SettingsError(
            f"the model is wrapped in {type(given).__name__}; pass the module itself, and set "
            "trainer.ranks"
        )
    if not isinstance(given, nn.Module):
        raise SettingsError(f"the model is a {type(given).__name__}; give an nn.Module")
    module = getattr(given, "_orig_mod", given)
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise SettingsError(f"{name} has no shape yet; run the model on one batch first")
        if tensor.is_meta:
            raise SettingsError(f"{name} is on the meta device; load its values first")
    return module


def _by_tensor(named: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[list[str], torch.Tensor]]:
    """Each tensor once, with all its names."""
    found: dict[int, tuple[list[str], torch.Tensor]] = {}
    for name, tensor in named:
        found.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(found.values())

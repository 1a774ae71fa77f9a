"""An `nn.Module`, as the host's engine calls it."""

import contextlib
import copy
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from roundpen import _outputs, _transformers
from roundpen._batch import takes
from roundpen._errors import RunError, SettingsError
from roundpen._modes import Modes
from roundpen._native import warn
from roundpen._trackers import Trackers
from roundpen._training import batches, manual, meta, seeds, sequences
from roundpen._training.buffers import Buffers
from roundpen._training.context import Context, dump

if TYPE_CHECKING:
    from roundpen._training import shards

Progress = tuple[int, int, int, int, bool]
"""The step, the epoch, the batch, the dataset, and whether this is the sanity check."""
Weights = list[tuple[list[str], torch.Tensor, str, "shards.Extent | None"]]
"""Each tensor with all its names, its role, and which rows it holds if it is a shard."""

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Model:
    def __init__(self, given: Any, context: Context, stage: str) -> None:
        """`stage` is `fit`, `validate`, `test` or `predict`."""
        self.module, self.context, self.stage = unwrap(given), context, stage
        self.device = context.device
        self.run_folder: str | os.PathLike[str] = context.settings["out"]
        """The host sets it when the run begins. Under `--fast-dev-run` it is a temporary one."""
        self.shards: shards.Shards | None = None
        self.replacements: dict[int, nn.Parameter] = {}
        """The sharded parameters, by the ids of those that they have replaced."""
        self._move_to_device()
        is_manual = stage == "fit" and not getattr(self.module, "automatic_optimization", True)
        self.manual = manual.Manual(context) if is_manual else None
        trainer = context.settings["trainer"]
        has_state = trainer.get("truncated_bptt_steps") or trainer.get("carry_state")
        self.hidden = {mode: sequences.HiddenState() for mode in (True, False) if has_state}
        """Training and evaluation each carry a hidden state; the key is True for training."""
        self.has_missed_state = False
        self.named_arguments = named_arguments(self.module.forward)
        self.forward: Callable[..., Any] = self._compiled(given)
        self.arguments = _transformers.default_arguments(self.module)
        if _transformers.needs_asking_for_loss(self.module):
            self.arguments["return_loss"] = True
        self.buffers = Buffers(self.module)
        self.modes = Modes(self.module)
        self.requires_grad = [(p, p.requires_grad) for p in self.module.parameters()]
        self.is_training: bool | None = None
        self.frozen: list[tuple[str, nn.Parameter]] = []
        self.passes: list[tuple[Any, int, int, Progress]] | None = None
        """The current step's forward passes, kept for an optimizer that runs them again."""
        if stage == "fit":
            self.module.zero_grad()

    def _move_to_device(self) -> None:
        """Puts the model on its device, with values and, if the run says so, in shards."""
        materializer = meta.Materializer(self.module, self.context)
        self.awaits_values = bool(materializer.on_meta)
        if not self.context.is_sharded:
            if any(hasattr(p, "placements") for p in self.module.parameters()):
                raise SettingsError('the model is sharded; set trainer.strategy = "fsdp"')
            materializer.fill(self.module)
            self.module.to(self.device)
            return
        # These take a second to import.
        from roundpen._training import sharding, shards

        self.replacements = sharding.shard(self.module, self.context, materializer)
        self.module.to(self.device)
        self.shards = shards.Shards(self.module)

    def tensor_of(self, parameter: torch.Tensor) -> "tuple[torch.Tensor, shards.Extent | None]":
        """What the host holds of a parameter: all of it, or this rank's shard."""
        return self.shards.tensor_of(parameter) if self.shards else (parameter, None)

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiles = self.context.settings["model"].get("compile")
        return torch.compile(function) if compiles else function

    def tuple_names(self) -> list[str]:
        """What the parts of a tuple batch are called."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def weights(self) -> Weights:
        parameters = _by_tensor(self.module.named_parameters(remove_duplicate=False))
        weights: Weights = []
        for names, parameter in parameters:
            tensor, extent = self.tensor_of(parameter)
            weights.append(
                (names, tensor, "trained" if parameter.requires_grad else "frozen", extent)
            )
        return weights + [
            (names, t, "buffer", None) for names, t in _by_tensor(self.buffers.named())
        ]

    def reshaped_buffers(self) -> Weights:
        return [(names, t, "buffer", None) for names, t in _by_tensor(self.buffers.reshaped())]

    def frozen_hash(self) -> str | None:
        """The SHA-256 of the frozen parameters if checkpoints leave them out, and else None."""
        table = self.context.settings["model"]
        # Frozen shards that were loaded from model.weights are saved like the trained ones.
        if not table["save_trained_only"] or self.shards and table["weights"]:
            return None
        digest = hashlib.sha256()
        for parameter in self.module.parameters():
            if not self.tensor_of(parameter)[0].requires_grad:
                whole = getattr(parameter, "full_tensor", parameter.detach)()
                digest.update(whole.detach().cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def attach(self, trackers: Any) -> None:
        self.context.current.trackers = Trackers(trackers)
        named = self.module.named_parameters()
        self.frozen = [(n, p) for n, p in named if not self.tensor_of(p)[0].requires_grad]
        for _, parameter in self.frozen:
            parameter.requires_grad_(False)

    def set_values(self, values: dict[str, float]) -> None:
        """An argument of forward that has a value's name gets it, as in an exported model."""
        self.context.current.values = values
        for name in values.keys() & self.named_arguments.keys():
            self.arguments[name] = torch.full((), values[name], device=self.device)

    def split_batch(self, batch: Any) -> list[tuple[Any, int]]:
        return sequences.split(batch, self.tuple_names(), self.context.settings["trainer"])

    def carry_state(self, continues: bool, training: bool) -> None:
        self.hidden[training].carry(continues)

    def select(self, tensors: dict[str, torch.Tensor]) -> Any:
        """The batch for the tensors of one of the host's own sources."""
        return {
            name: tensor for name, tensor in tensors.items() if takes(self.module, name)
        } or tensors

    def run(
        self, batch: Any, samples: int, training: bool, seed: int, progress: Progress
    ) -> dict[str, torch.Tensor]:
        """One forward pass. The host has seeded torch, and set the gradient mode and autocast."""
        current = self.context.current
        current.step, current.epoch, current.batch, _, _ = progress
        current.samples = samples
        if training is not self.is_training:
            self._set_mode(training)
        if self.device.type != "cpu":
            batch = batches.to_device(batch, self.device)
        if self.passes is not None and training:
            self.passes.append((batch, samples, seed, progress))
        seeds.seed_python(seed)
        if self.awaits_values:
            self._check_values()
        if self.manual is not None and training:
            with self.manual.step():
                outputs = self.call(batch, training, progress)
            return {**outputs, manual.OUTCOME: self.manual.outcome()}
        if self.shards is not None and training:
            self.shards.begin_training_pass()
            outputs = self.call(batch, training, progress)
            self.shards.note_outputs(outputs, samples)
            return outputs
        return self.call(batch, training, progress)

    def end_pass(self) -> None:
        self.buffers.take_back()
        if self.shards is not None:
            self.shards.reshard()
            if self.is_training:
                self.shards.end_training_pass()

    def _check_values(self) -> None:
        self.awaits_values = False
        named = [(name, self.tensor_of(p)[0]) for name, p in self.module.named_parameters()]
        meta.check_filled([*named, *self.module.named_buffers()])

    def call(self, batch: Any, training: bool, progress: Progress) -> dict[str, torch.Tensor]:
        items: list[Any] | tuple[Any, ...]
        if isinstance(batch, Mapping):
            items, named = (), {**self.arguments, **batch}
        else:
            items, named = batch if isinstance(batch, (list, tuple)) else (batch,), self.arguments
        if self.hidden:
            free = list(self.named_arguments.values())[len(items) :]
            function = functools.partial(self.forward, *items, **named)
            result = self.with_state(function, [p for p in free if p.name not in named], training)
        else:
            result = self.forward(*items, **named)
        tensors = self.tensors_of(result, training)
        if (
            not items
            and "weight" not in tensors
            and (weight := _transformers.loss_weight(result, batch)) is not None
        ):
            tensors["weight"] = weight
        return tensors

    def with_state(
        self, function: Callable[..., Any], free: list[inspect.Parameter], training: bool
    ) -> Any:
        """Calls `function` with the hidden state for the `free` arguments, and keeps the new one."""
        state, samples = self.hidden[training], self.context.current.samples
        result = state.call(function, free, samples)
        if training and samples and not (state.outgoing or self.has_missed_state):
            self.has_missed_state = True
            warn(
                "the model has no hidden state to carry; that is an argument which the batch lacks, "
                "with an entry of the same name in the result"
            )
        return result

    def tensors_of(self, result: Any, training: bool) -> dict[str, torch.Tensor]:
        if result is None and training and self.manual is not None:
            return {}
        if (tensors := _outputs.named_tensors(result)) is not None:
            return tensors
        if isinstance(result, torch.Tensor) and result.numel() == 1 and self.stage != "predict":
            return {"loss": result}
        if isinstance(result, torch.Tensor) and not training:
            return {"output": result}
        if isinstance(result, list | tuple) and self.stage == "predict":
            return batches.named_tensors(result, ())
        raise RunError(_outputs.advice(result, training))

    def _set_mode(self, training: bool) -> None:
        self.is_training = training
        self.modes.set(training)

    def notify(self, event: str, progress: Progress, metrics: dict[str, float]) -> dict[str, float]:
        """Runs the model's own code for an event of the loop, and gives what that reports."""
        context, evaluates = self.context, event.startswith(("validation", "test"))
        context.current.step, context.current.epoch, *_ = progress
        self._set_mode(not evaluates)
        seeds.seed_all(
            seeds.derive(event, context.seed, progress[0], context.seat.rank), self.device
        )
        gathered = self.shards.root_gathered() if self.shards else contextlib.nullcontext()
        with torch.set_grad_enabled(not evaluates), self._autocast(evaluates), gathered:
            reported = self.on_event(event, progress, metrics)
        if event == "fit-end" and context.is_sharded and context.seat.rank == 0:
            self._save_config()
        # The code may have changed the mode, as generating text often does.
        self.is_training = None
        self.buffers.take_back()
        if unfrozen := [name for name, parameter in self.frozen if parameter.requires_grad]:
            raise SettingsError(
                f"{unfrozen[0]} was frozen when the run began, and now requires a gradient. "
                "To train it later, leave it unfrozen in a parameter group of its own, and freeze "
                'that with the hook "unfreeze"'
            )
        return {str(name): float(value) for name, value in reported.items()}

    def on_event(
        self, event: str, progress: Progress, metrics: dict[str, float]
    ) -> Mapping[str, Any]:
        method = getattr(self.module, "after_validation", None)
        if event != "validation-end" or progress[4] or method is None:
            return {}
        return (method(metrics) if inspect.signature(method).parameters else method()) or {}

    def _save_config(self) -> None:
        """Writes the `config.json` that `from_pretrained` needs. A sharded model cannot save itself."""
        is_whole = not (
            self.context.settings["model"]["save_trained_only"]
            or hasattr(self.module, "peft_config")
        )
        if is_whole and hasattr(self.module, "from_pretrained"):
            config = copy.deepcopy(self.module.config)
            config.architectures = [type(self.module).__name__.removeprefix("FSDP")]
            config.save_pretrained(self.run_folder)

    def _autocast(self, wanted: bool) -> contextlib.AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.context.settings["trainer"]["precision"]) if wanted else None
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def state(self) -> dict[str, Any]:
        state = self.buffers.state()
        if self.hidden and self.hidden[True].outgoing:
            hidden = self.hidden[True]
            state["hidden"] = (hidden.outgoing, hidden.samples, self.context.seat.ranks)
        if self.manual is not None:
            state["loss_scale"] = (self.manual.scales, self.manual.scale, self.manual.streak)
        return state

    def save(self) -> bytes:
        return dump(state) if (state := self.state()) else b""

    def restore(self, state: bytes) -> None:
        if state:
            self.load_state(self.context.load(state))

    def load_state(self, state: dict[str, Any]) -> None:
        self.buffers.restore(state)
        # A hidden state belongs to the samples that its rank had.
        if self.hidden and "hidden" in state and state["hidden"][2] == self.context.seat.ranks:
            self.hidden[True].outgoing, self.hidden[True].samples, _ = state["hidden"]
        if self.manual is not None and self.manual.scales and state.get("loss_scale", [False])[0]:
            _, self.manual.scale, self.manual.streak = state["loss_scale"]

    def close(self) -> None:
        """Leaves the module in the modes that it came in, and without gradients."""
        for part in (self.manual, self.shards):
            if part is not None:
                part.close()
        self.modes.restore()
        for parameter, requires_grad in self.requires_grad:
            parameter.requires_grad_(requires_grad)
        if self.stage == "fit":
            self.module.zero_grad()


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` has wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def unwrap(given: Any) -> nn.Module:
    """The module without `torch.compile`'s wrapper. Refuses a model that cannot be trained."""
    if isinstance(given, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise SettingsError(
            f"the model is wrapped in {type(given).__name__}; pass the module itself, and set "
            "trainer.ranks"
        )
    if not isinstance(given, nn.Module):
        raise SettingsError(f"the model is a {type(given).__name__}; give an nn.Module")
    module = uncompiled(given)
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise SettingsError(f"{name} has no shape yet; run the model on one batch first")
    return module


def named_arguments(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those of a function's parameters that are neither `*args` nor `**kwargs`."""
    parameters = inspect.signature(function).parameters.items()
    return {n: p for n, p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _by_tensor(named: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[list[str], torch.Tensor]]:
    """Each tensor once, with all its names."""
    found: dict[int, tuple[list[str], torch.Tensor]] = {}
    for name, tensor in named:
        found.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(found.values())

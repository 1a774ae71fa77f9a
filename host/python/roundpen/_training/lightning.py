"""A `LightningModule`, recognised without importing Lightning."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from roundpen._errors import SettingsError
from roundpen._training import manual, schedulers
from roundpen._training.context import Context
from roundpen._training.model import Model, Progress, named_arguments, uncompiled, unwrap

_PACKAGES = ("lightning.", "pytorch_lightning.")
_STEPS = {
    "train": "training_step",
    "val": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
_EVENTS = {
    "fit-start": ["on_fit_start", "on_train_start"],
    "epoch-start": ["on_train_epoch_start"],
    "epoch-end": ["on_train_epoch_end"],
    "fit-end": ["on_train_end", "on_fit_end"],
    "validation-start": ["on_validation_start", "on_validation_epoch_start"],
    "validation-end": ["on_validation_epoch_end", "on_validation_end"],
    "test-start": ["on_test_start", "on_test_epoch_start"],
    "test-end": ["on_test_epoch_end", "on_test_end"],
}
_SUPPORTED = {
    *_STEPS.values(),
    *(name for names in _EVENTS.values() for name in names),
    *(f"{split}_dataloader" for split in _STEPS),
    *["prepare_data", "setup", "teardown", "configure_model", "configure_optimizers"],
    *["on_after_batch_transfer", "on_save_checkpoint", "on_load_checkpoint"],
}
_HOOK = re.compile(r"on_|configure_|optimizer_|lr_scheduler_step$|backward$|transfer_batch_to")
_REMOVED = ("training_epoch_end", "validation_epoch_end", "test_epoch_end", "training_step_end")


def is_lightning(value: Any, base: str) -> bool:
    classes = type(uncompiled(value)).__mro__
    return any(cls.__name__ == base and cls.__module__.startswith(_PACKAGES) for cls in classes)


def overrides(owner: Any, name: str) -> bool:
    method = getattr(owner, name, None)
    return callable(method) and not getattr(method, "__module__", "").startswith(_PACKAGES)


def set_up(owner: Any, stage: str, context: Context, allowed: set[str] = _SUPPORTED) -> None:
    """Refuses the hooks that would not be called, and calls those that ready a module or its data."""
    hooks = [name for name in dir(type(owner)) if _HOOK.match(name) and name not in allowed]
    inherited = [cls for cls in type(owner).__mro__ if cls.__module__.startswith(_PACKAGES)]
    known = [name for name in hooks if any(hasattr(cls, name) for cls in inherited)]
    if refused := [name for name in [*known, *_REMOVED] if overrides(owner, name)]:
        raise SettingsError(
            f"{type(owner).__name__} defines {', '.join(refused)}, which Roundpen does not call; "
            'see "LightningModule" in docs/python.md for what takes its place'
        )
    # One rank of each node downloads, and the others wait for it.
    if context.seat.local_rank == 0:
        owner.prepare_data()
    if context.peers is not None:
        context.all_gather(None)
    owner.setup(stage)


def metric_name(name: str, split: str) -> str:
    """Turns `val_loss` and `val/loss` into `loss`, since the host adds the prefix itself."""
    return re.sub(rf"^{split}(ing|id|idation)?[_/]", "", name)


class LightningModel(Model):
    def __init__(self, given: Any, context: Context, stage: str) -> None:
        module = uncompiled(given)
        if getattr(module, "truncated_bptt_steps", 0) and not context.settings["trainer"].get(
            "truncated_bptt_steps"
        ):
            raise SettingsError(
                f"{type(module).__name__} sets truncated_bptt_steps, which Roundpen does not read; set "
                "trainer.truncated_bptt_steps"
            )
        self.trainer = _Trainer(context, stage)
        self.logged: dict[str, Any] = {}
        self.accumulating: dict[str, dict[str, Any]] = {split: {} for split in _STEPS}
        self.split = "predict" if stage == "predict" else "val"
        self.logging_split = "train"
        self.before = {"_trainer": module._trainer}
        compiles = context.settings["model"].get("compile") or module is not given
        outside_graph: Any = torch.compiler.disable if compiles else lambda function: function
        self.patches = {
            "_trainer": self.trainer,
            "log": outside_graph(self._log),
            "log_dict": outside_graph(self._log_dict),
            "all_gather": self._all_gather,
            "optimizers": lambda *_, **__: _one_or_list(self.trainer.optimizers),
            "lr_schedulers": lambda: _one_or_list(
                context.current.schedulers or self.trainer.schedulers
            ),
            "manual_backward": outside_graph(lambda *a, **k: context.current.backward(*a, **k)),
            "clip_gradients": manual.clip,
        }
        self.module = module
        vars(module).update(self.patches)
        try:
            set_up(module, stage, context)
            module.configure_model()
            super().__init__(unwrap(given), context, stage)
        except BaseException:
            self._unpatch()
            raise
        compile = self._compiled if module is given else torch.compile
        self.steps = {
            split: _Step(
                getattr(module, name), compile, self.shards.through_root if self.shards else None
            )
            for split, name in _STEPS.items()
            if split == "predict" or overrides(module, name)
        }
        self.transfers = overrides(module, "on_after_batch_transfer")

    def tuple_names(self) -> list[str]:
        return ["x", "y"]

    def select(self, tensors: dict[str, torch.Tensor]) -> Any:
        return (tensors["x"], tensors["y"]) if tensors.keys() == {"x", "y"} else tensors

    def split_batch(self, batch: Any) -> list[tuple[Any, int]]:
        if not overrides(self.module, "tbptt_split_batch"):
            return super().split_batch(batch)
        steps = self.context.settings["trainer"]["truncated_bptt_steps"]
        return [(part, 1) for part in self.module.tbptt_split_batch(batch, steps)]

    def require_step(self, split: str) -> None:
        if split not in self.steps:
            kind = type(self.module).__name__
            raise SettingsError(f"there is {split} data, but {kind} has no {_STEPS[split]}")

    def configure_optimizers(self) -> list[Any]:
        optimizers, entries = schedulers.unpack(self.module.configure_optimizers() or [])
        if len(optimizers) != 1 and (self.manual is None or not optimizers):
            raise SettingsError(
                f"configure_optimizers gives {len(optimizers)} optimizers; give one, or set "
                "automatic_optimization = False and step several"
            )
        for entry in entries:
            if monitor := entry.get("monitor"):
                split = "train" if monitor.startswith("train") else "val"
                entry["monitor"] = f"{split}/{metric_name(monitor, split)}"
        self.trainer.optimizers = optimizers
        self.trainer.schedulers = [entry["scheduler"] for entry in entries]
        return [*optimizers, *entries]

    def call(self, batch: Any, training: bool, progress: Progress) -> dict[str, torch.Tensor]:
        split = self.logging_split = "train" if training else self.split
        self.trainer.training, self.logged = training, {}
        if self.transfers:
            batch = self.module.on_after_batch_transfer(batch, progress[3])
        step = self.steps[split]
        function = functools.partial(step, batch, progress[2], progress[3])
        if step.hiddens:
            result = (
                self.with_state(function, step.hiddens, training)
                if self.hidden
                else function(hiddens=None)
            )
        else:
            result = self.with_state(function, [], training) if self.hidden else function()
        if training and result is None and self.manual is None:
            return {"loss": torch.zeros(()), "weight": torch.zeros(())}
        is_named = isinstance(result, Mapping | torch.Tensor) or split == "predict"
        tensors = self.tensors_of(result, training) if is_named or training else {}
        for name, value in self.logged.items():
            short = metric_name(name, split)
            if tensors.get(short) is not value:
                is_taken = short in tensors and training or short == "weight"
                tensors[f"logged_{short}" if is_taken else short] = torch.as_tensor(value).squeeze()
        return tensors

    def _log(self, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", **__: Any) -> None:
        if reduce_fx not in ("mean", torch.mean):
            raise SettingsError(
                f'self.log("{name}", reduce_fx=…) is not supported, since every metric is a mean; '
                "compute it in on_validation_epoch_end, or with a torchmetrics metric"
            )
        if isinstance(value, torch.nn.Module):
            # A metric of torchmetrics, which has its value once the epoch is over.
            self.accumulating[self.logging_split][name] = value
        elif isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ValueError(f'self.log("{name}") got a tensor of shape {list(value.shape)}')
        else:
            self.logged[name] = value if isinstance(value, torch.Tensor) else float(value)

    def _log_dict(self, values: Mapping[str, Any], *_: Any, **options: Any) -> None:
        for name, value in values.items():
            self._log(name, value, **options)

    def _all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if isinstance(data, Mapping):
            return {key: self._all_gather(item, group, sync_grads) for key, item in data.items()}
        if isinstance(data, list | tuple):
            return [self._all_gather(item, group, sync_grads) for item in data]
        from torch.distributed.nn.functional import all_gather

        tensor = torch.as_tensor(data, device=self.device)
        if self.context.seat.ranks == 1:
            return tensor
        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            return torch.stack(all_gather(tensor, group or dist.group.WORLD))

    def on_event(
        self, event: str, progress: Progress, metrics: dict[str, float]
    ) -> Mapping[str, Any]:
        split = {"validation": "val", "test": "test"}.get(event.partition("-")[0], "train")
        self.split = self.split if split == "train" else split
        self.trainer.training, self.trainer.sanity_checking = split == "train", progress[4]
        self.logging_split, self.logged = split, {}
        self.trainer.record_metrics(metrics)
        for name in _EVENTS[event]:
            getattr(self.module, name)()
        if event.endswith("-end"):
            metrics_of_epoch, self.accumulating[split] = self.accumulating[split], {}
            self.logged |= {name: metric.compute() for name, metric in metrics_of_epoch.items()}
            for metric in metrics_of_epoch.values():
                metric.reset()
        reported = {metric_name(name, split): value for name, value in self.logged.items()}
        return {**reported, **super().on_event(event, progress, metrics)}

    def state(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = {}
        if overrides(self.module, "on_save_checkpoint"):
            checkpoint["state_dict"] = self.module.state_dict()
            self.module.on_save_checkpoint(checkpoint)
            # The host saves the weights.
            checkpoint["state_dict"] = {}
        return {**super().state(), **({"lightning": checkpoint} if checkpoint else {})}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        if "lightning" in state:
            self.module.on_load_checkpoint(state["lightning"])

    def close(self) -> None:
        try:
            self.module.teardown(self.stage)
        finally:
            self._unpatch()
            super().close()

    def _unpatch(self) -> None:
        for name in self.patches:
            del vars(self.module)[name]
        vars(self.module).update(self.before)


class _Step:
    """A step method, which may take the batch's number, the dataset's, and `hiddens`."""

    def __init__(self, method: Callable[..., Any], *wrappers: Callable[..., Any] | None) -> None:
        parameters = inspect.signature(method).parameters.values()
        takes_all = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self.hiddens = [p for p in named_arguments(method).values() if p.name == "hiddens"]
        self.method, self.count = method, 2 if takes_all else len(parameters) - len(self.hiddens)
        for wrapper in filter(None, wrappers):
            self.method = wrapper(self.method)

    def __call__(self, *arguments: Any, **state: Any) -> Any:
        return self.method(*arguments[: self.count], **state)


class _Unsupported:
    """It is falsy, so that code under `if self.logger:` is skipped."""

    def __init__(self, name: str, instead: str) -> None:
        self._name, self._instead = name, instead

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self._name}.{name} is not supported; {self._instead}")


class _Trainer:
    """What a module can read of `self.trainer`."""

    logger = _Unsupported("self.logger", "use roundpen.current().trackers")
    loggers = callbacks = ()
    progress_bar_callback = datamodule = None
    training = sanity_checking = False

    def __init__(self, context: Context, stage: str) -> None:
        seat, settings = context.seat, context.settings["trainer"]
        vars(self).update(
            _context=context,
            global_rank=seat.rank,
            local_rank=seat.local_rank,
            world_size=seat.ranks,
            num_devices=seat.local_ranks,
            num_nodes=seat.ranks // seat.local_ranks,
            is_global_zero=seat.rank == 0,
            testing=stage == "test",
            max_epochs=settings["max_epochs"],
            max_steps=settings["max_steps"],
            accumulate_grad_batches=settings["accumulate_grad_batches"],
            estimated_stepping_batches=float("inf"),
            optimizers=[],
            schedulers=[],
            callback_metrics={},
        )

    @property
    def current_epoch(self) -> int:
        return self._context.current.epoch

    @property
    def global_step(self) -> int:
        return self._context.current.step

    def record_metrics(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            for spelling in (name, name.replace("/", "_", 1)):
                self.callback_metrics[spelling] = torch.tensor(value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"self.trainer.{name} is not supported; roundpen.current() has the run"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and not hasattr(type(self), name):
            raise AttributeError(f"setting self.trainer.{name} is not supported; use a hook")
        vars(self)[name] = value


def _one_or_list(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items or None

"""Manual optimization: the model calls backward and steps its optimizers.

`backward` leaves each parameter with its true gradient, averaged over the ranks and without the loss
scale, so that the model can read or change gradients before it steps, as SAM does.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist

from roundpen._errors import RunError, SettingsError
from roundpen._training.context import Context, Values

OUTCOME = ""
"""The output by which the host learns whether the step's gradients were finite."""

Move = tuple[str, float | None, bool]
"""A call of a scheduler's `step`: its name, its metric, and whether the step was already taken."""

# As in the host, whose scale follows torch.amp.GradScaler.
_INITIAL_SCALE, _MIN_SCALE, _MAX_SCALE, _GROWTH_INTERVAL = 2.0**16, 2.0**-8, 2.0**32, 2000


class Optimizer(Protocol):
    """What manual optimization needs of one of the run's optimizers."""

    optimizer: torch.optim.Optimizer
    parameters: list[torch.Tensor]
    known: list[Values]

    def read(self) -> list[Values]: ...
    def write(self, values: list[Values]) -> None: ...
    def prepare_gradients(self) -> None: ...


class Scheduler(Protocol):
    name: str
    scheduler: Any


class Manual(contextlib.ExitStack):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.trainer = context, context.settings["trainer"]
        if self.trainer["accumulate_grad_batches"] > 1 or context.is_sharded:
            raise SettingsError(
                "automatic_optimization = False works with neither trainer.accumulate_grad_batches, "
                'since the model decides when to step, nor trainer.strategy = "fsdp"'
            )
        self.scales = self.trainer["precision"] == "16-mixed"
        self.scale, self.streak = _INITIAL_SCALE if self.scales else 1.0, 0
        self.optimizers: Sequence[Optimizer] = []
        self.moves: list[Move] = []
        self.is_in_step = self.is_in_backward = self.skips_updates = self.has_failed = False

    def adopt(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Scheduler]) -> None:
        """Gives the model its optimizers and schedulers, and watches what it does with them."""
        current, self.optimizers = self.context.current, optimizers
        current.backward = self.backward
        current.optimizers = [entry.optimizer for entry in optimizers]
        current.schedulers = [entry.scheduler for entry in schedulers]
        plugins = self.context.settings.get("scheduler", [])
        current.schedulers += [_Plugin(table["name"], self.moves) for table in plugins]
        for optimizer in optimizers:
            self._wrap_step(optimizer.optimizer, functools.partial(self._update, optimizer))
        for scheduler in schedulers:
            self._wrap_step(scheduler.scheduler, functools.partial(self._move, scheduler.name))
        for parameter in self._trained():
            self.enter_context(parameter.register_post_accumulate_grad_hook(self._check_caller))

    def _wrap_step(self, owner: Any, wrapper: Callable[..., Any]) -> None:
        step, was_instance_attribute = owner.step, "step" in vars(owner)
        if was_instance_attribute:
            self.callback(setattr, owner, "step", step)
        else:
            self.callback(delattr, owner, "step")
        owner.step = functools.update_wrapper(functools.partial(wrapper, step), step)

    def _trained(self) -> list[torch.Tensor]:
        return [p for entry in self.optimizers for p in entry.parameters if p.requires_grad]

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around the model's training step."""
        # The weights change inside autocast, whose copies of them would be stale.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        self.is_in_step, self.skips_updates, self.has_failed = True, False, False
        try:
            yield
        finally:
            self.is_in_step = self.skips_updates = False
            torch.set_autocast_cache_enabled(caches)
        self.streak += 1
        if self.scales and self.streak == _GROWTH_INTERVAL:
            self.scale, self.streak = min(self.scale * 2, _MAX_SCALE), 0

    def outcome(self) -> torch.Tensor:
        return torch.full((), torch.nan if self.has_failed else 0.0, device=self.context.device)

    def backward(self, loss: torch.Tensor, weight: Any = None, **options: Any) -> None:
        """Collective: adds the gradient of the mean of all ranks' losses, each by its `weight`. One
        that is not finite counts as zero, and the step's further updates are skipped."""
        if not self.is_in_step:
            raise RunError("backward works only inside the model's training step")
        samples, parameters = self.context.current.samples, self._trained()
        local_weight = float(samples if weight is None or not samples else weight)
        total = self._sum([local_weight])[0]
        earlier = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        factor = local_weight and local_weight / total * self.scale
        self.is_in_backward = True
        try:
            with torch.autocast(self.context.device.type, enabled=False):
                (loss.float() * factor).backward(**options)
        finally:
            self.is_in_backward = False

        # A mean over nothing is NaN, and so is its gradient, even times 0.
        new = [parameter.grad if local_weight else None for parameter in parameters]
        *used, bad_losses = self._sum(
            [*(g is not None for g in new), local_weight and not loss.isfinite()]
        )
        for i, parameter in enumerate(parameters):
            if used[i] and new[i] is None:
                new[i] = torch.zeros_like(parameter)
        gradients = [None if gradient is None else gradient.to_dense() for gradient in new]
        self._reduce_and_unscale([g for g in gradients if g is not None], bad_losses > 0)
        self.skips_updates |= total == 0
        for parameter, old, gradient in zip(parameters, earlier, gradients, strict=True):
            both = old is not None and gradient is not None
            parameter.grad = old + gradient if both else old if gradient is None else gradient

    def _sum(self, numbers: list[Any]) -> list[float]:
        sums = torch.tensor(
            [float(number) for number in numbers], dtype=torch.float64, device="cpu"
        )
        if self.context.seat.ranks > 1:
            dist.all_reduce(sums)
        return sums.tolist()

    @torch.no_grad()
    def _reduce_and_unscale(self, gradients: list[torch.Tensor], loss_is_bad: bool) -> None:
        """Sums the gradients over the ranks, and takes the loss scale out of them."""
        if not gradients:
            return
        if self.context.seat.ranks > 1:
            _all_reduce(gradients)
        largest = torch._foreach_norm([g for g in gradients if g.numel()], torch.inf)
        if loss_is_bad or not torch.stack([norm.float() for norm in largest]).isfinite().all():
            torch._foreach_zero_(gradients)
            self.skips_updates = True
            if self.scales and not loss_is_bad and self.scale > _MIN_SCALE:
                self.scale, self.streak = self.scale / 2, -1
            else:
                self.has_failed = True
        elif self.scale != 1:
            torch._foreach_div_(gradients, self.scale)

    def _check_caller(self, _: torch.Tensor) -> None:
        if self.is_in_step and not self.is_in_backward:
            raise RunError(
                "loss.backward() would give each rank another gradient; call "
                "roundpen.current().backward(loss), or self.manual_backward(loss) in a LightningModule"
            )

    def _update(
        self, optimizer: Optimizer, step: Callable[..., Any], *closure: Any, **options: Any
    ) -> Any:
        if self.skips_updates:
            return None
        if any(closure) or options.get("closure"):
            return step(*closure, **options)
        limit = self.trainer["gradient_clip_val"]
        algorithm = self.trainer["gradient_clip_algorithm"]
        with torch.autocast(self.context.device.type, enabled=False):
            clip(optimizer.optimizer, limit, algorithm)
            optimizer.prepare_gradients()
            return step(*closure, **options)

    def _move(self, name: str, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.moves.append((name, None, True))
        return step(*arguments, **options)

    def take_moves(self) -> tuple[list[Values], list[Move]]:
        """Each group's values as they are now, and the schedulers' steps since the last call."""
        moves = list(self.moves)
        self.moves.clear()
        for optimizer in self.optimizers:
            optimizer.known = optimizer.read()
        return [values for optimizer in self.optimizers for values in optimizer.known], moves

    def set_groups(self, values: list[Values]) -> None:
        for optimizer in self.optimizers:
            count = len(optimizer.known)
            optimizer.write(values[:count])
            values = values[count:]


class _Plugin:
    """A scheduler plugin. The host steps it once the model's code has returned."""

    def __init__(self, name: str, moves: list[Move]) -> None:
        self.name, self._moves = name, moves

    def step(self, metric: Any = None) -> None:
        self._moves.append((self.name, None if metric is None else float(metric), False))


def _all_reduce(tensors: list[torch.Tensor]) -> None:
    """Sums them over the ranks in place, with one collective for each dtype."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        joined = torch.cat([tensor.reshape(-1) for tensor in alike])
        dist.all_reduce(joined)
        for tensor, part in zip(alike, joined.split([t.numel() for t in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def clip(
    optimizer: torch.optim.Optimizer,
    gradient_clip_val: float | None = None,
    gradient_clip_algorithm: str | None = None,
) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if gradient_clip_val and gradient_clip_algorithm == "value":
        torch.nn.utils.clip_grad_value_(parameters, gradient_clip_val)
    elif gradient_clip_val:
        torch.nn.utils.clip_grad_norm_(parameters, gradient_clip_val)

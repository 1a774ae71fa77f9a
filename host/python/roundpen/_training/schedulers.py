"""Schedulers of `torch.optim`, and the forms in which Lightning lists them with their optimizers."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from roundpen._errors import SettingsError
from roundpen._training.context import Values, dump
from roundpen._training.optimizers import Optimizer

_KEYS = {"scheduler", "interval", "frequency", "monitor", "strict", "name", "reduce_on_plateau"}


def unpack(given: Any) -> tuple[list[torch.optim.Optimizer], list[dict[str, Any]]]:
    """The optimizers and the schedulers in any result of Lightning's `configure_optimizers`."""
    if isinstance(given, torch.optim.Optimizer):
        return [given], []
    if isinstance(given, Mapping) and "optimizer" in given:
        if unknown := given.keys() - {"optimizer", "lr_scheduler", "monitor"}:
            raise SettingsError(f'an optimizer\'s "{min(unknown)}" is not supported; remove it')
        optimizers, schedulers = unpack([given["optimizer"], given.get("lr_scheduler") or []])
        return optimizers, [{"monitor": given.get("monitor"), **entry} for entry in schedulers]
    if isinstance(given, Mapping) and "scheduler" in given:
        if unknown := given.keys() - _KEYS:
            raise SettingsError(f'a scheduler\'s "{min(unknown)}" is not supported; remove it')
        return [], [dict(given)]
    if isinstance(given, list | tuple):
        parts = [unpack(part) for part in given]
        return [o for found, _ in parts for o in found], [s for _, found in parts for s in found]
    if all(hasattr(given, name) for name in ["optimizer", "step", "state_dict"]):
        return [], [{"scheduler": given}]
    raise SettingsError(
        f"the optimizer is a {type(given).__name__}; give one of torch.optim, such as "
        "torch.optim.AdamW(model.parameters())"
    )


class Scheduler:
    """The host steps it as it steps a plugin. As in Lightning, that is once an epoch by default."""

    def __init__(self, given: dict[str, Any], number: int, optimizers: list[Optimizer]) -> None:
        self.scheduler, kind = given["scheduler"], type(given["scheduler"]).__name__
        matching = [one for one in optimizers if one.optimizer is self.scheduler.optimizer]
        if not matching:
            raise SettingsError(f"the {kind} scheduler's optimizer is not among those given")
        self.optimizer, interval = matching[0], given.get("interval", "epoch")
        self.follows_metric = given.get("reduce_on_plateau") or isinstance(
            self.scheduler, ReduceLROnPlateau
        )
        if self.follows_metric and not given.get("monitor") and self.optimizer.model.manual is None:
            raise SettingsError(f'{kind} needs a "monitor", such as "val/loss"')
        if interval not in ("step", "epoch") or given.get("frequency", 1) < 1:
            raise SettingsError(
                f'{kind} needs an interval of "step" or "epoch", and a frequency above 0'
            )
        self.name = f"{kind}-{number}"
        entry = {
            "name": self.name,
            "optimizer": self.optimizer.name,
            "interval": interval,
            "frequency": given.get("frequency", 1),
            "monitor": given.get("monitor") if self.follows_metric else None,
            "strict": given.get("strict", True),
        }
        self.entry = json.dumps(entry)

    def step(self, metric: float | None, values: list[Values]) -> list[Values]:
        self.optimizer.write(values)
        # In manual optimization the instance's own `step` is wrapped to tell the host of each call.
        if metric is not None or not self.follows_metric:
            type(self.scheduler).step(self.scheduler, *([metric] if self.follows_metric else []))
        both = zip(values, self.optimizer.read(), strict=True)
        moved = [{key: now[key] for key in given} for given, now in both]
        for known, new in zip(self.optimizer.known, moved, strict=True):
            known.update(new)
        return moved

    def save(self) -> bytes:
        return dump(
            {key: value for key, value in self.scheduler.state_dict().items() if key != "step"}
        )

    def restore(self, state: bytes) -> None:
        self.scheduler.load_state_dict(self.optimizer.model.context.load(state))

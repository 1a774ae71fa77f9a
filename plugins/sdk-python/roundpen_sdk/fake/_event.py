"""Events that a test makes up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace

from .. import _host
from .._hook import Tensor


@dataclass
class FakeEvent:
    """An event for `FakeHook.send`, as in `FakeEvent("batch-end", 1, {"train/loss": 0.5})`."""

    kind: str
    step: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    _: KW_ONLY
    epoch: int = 0
    numbers: Mapping[str, int] = field(default_factory=dict)
    """Counters and numbers, such as `batch` or `sanity`."""
    texts: Mapping[str, str] = field(default_factory=dict)
    lr: float = 0.1
    gradient_norm: float | None = None
    tensors: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    """By family, then by name."""
    frozen: Sequence[str] = ()
    sums: Mapping[str, list[float]] = field(default_factory=dict)
    """What all ranks have added to each array."""
    checkpoint_files: Mapping[str, bytes] = field(default_factory=dict)
    """Those of the checkpoint that the text `checkpoint` names."""


@dataclass
class Outcome:
    """What a hook asked for during one event."""

    requests: list[str] = field(default_factory=list)
    """Each request once, `report` and `keep` included."""
    reports: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The value and the weight of each reported metric."""
    keep: list[str] | None = None
    """The checkpoints to protect from deletion."""
    frozen: dict[str, bool] = field(default_factory=dict)
    """Each group that is to be frozen, or to train."""
    added: dict[str, list[float]] = field(default_factory=dict)
    """What was added to each array."""


class Event:
    """An event while a hook has it, in the shape of the generated bindings."""

    def __init__(self, event: FakeEvent, declared: Sequence[str]) -> None:
        self._event, self._declared = event, declared
        self.outcome = Outcome()

    def name(self) -> str:
        return self._event.kind

    def step(self) -> int:
        return self._event.step

    def epoch(self) -> int:
        return self._event.epoch

    def progress(self, counter: str) -> int | None:
        return {"step": self.step(), "epoch": self.epoch(), **self._event.numbers}.get(counter)

    def number(self, key: str) -> int | None:
        return self._event.numbers.get(key)

    def text(self, key: str) -> str | None:
        return self._event.texts.get(key)

    def metric(self, name: str) -> float | None:
        return self._event.metrics.get(name)

    def metrics(self) -> list[tuple[str, float]]:
        return list(self._event.metrics.items())

    def rates(self, key: str) -> list[tuple[str, float]]:
        return [("default", self._event.lr)] if key == "lr" else []

    def gradient_norm(self) -> float | None:
        return self._event.gradient_norm

    def tensors(self, family: str) -> list[SimpleNamespace]:
        return [SimpleNamespace(name=n, shape=t.shape) for n, t in self._family(family).items()]

    def read_tensor(self, family: str, name: str, first: int, count: int) -> Tensor:
        if not (whole := self._family(family).get(name)):
            raise _host.Err(f'no {family} "{name}"')
        return Tensor(whole.dtype, whole.shape, whole.values[first : first + count])

    def _family(self, family: str) -> Mapping[str, Tensor]:
        _host.system.check_grant("tensors", "")
        return self._event.tensors.get(family, {})

    def request(self, name: str) -> None:
        if name not in self._declared:
            raise AssertionError(f"{name} is not declared for {self.name()} in `subscriptions`")
        if name not in self.outcome.requests:
            self.outcome.requests.append(name)

    def report(self, name: str, value: float, weight: float) -> None:
        self.request("report")
        if not 0 <= weight < math.inf:
            raise AssertionError(f"{name} is reported with the weight {weight}")
        self.outcome.reports[name] = (value, weight)

    def keep(self, checkpoints: list[str]) -> None:
        self.request("keep")
        self.outcome.keep = checkpoints

    def set_frozen(self, group: str, frozen: bool) -> None:
        self.request("freeze")
        self.outcome.frozen[group] = frozen

    def frozen_groups(self) -> list[str]:
        return list(self._event.frozen)

    def add_to_sum(self, name: str, values: list[float]) -> None:
        earlier = self.outcome.added.get(name, [0.0] * len(values))
        self.outcome.added[name] = [a + b for a, b in zip(earlier, values, strict=True)]

    def sum(self, name: str) -> list[float] | None:
        self.request("sum")
        return self._event.sums.get(name)

    def checkpoint_files(self, checkpoint: str) -> list[tuple[str, int]]:
        _host.system.check_grant("checkpoints", "")
        if checkpoint != self.text("checkpoint"):
            raise _host.Err(f"cannot open the checkpoint {checkpoint}")
        return [(path, len(content)) for path, content in self._event.checkpoint_files.items()]

    def read_checkpoint(self, checkpoint: str, file: str, offset: int, count: int) -> bytes:
        if file not in dict(self.checkpoint_files(checkpoint)):
            raise _host.Err(f"cannot open {file}")
        return self._event.checkpoint_files[file][offset : offset + count]

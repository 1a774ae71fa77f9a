"""Calls each kind of plugin in the order that the real host does, through the same exports."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, chdir
from types import SimpleNamespace
from typing import Any
from unittest import mock

from .. import _hook, _host, _stdlib_io
from .._encoding import bytes_of, json_of
from .._hook import Hook
from .._hook_world import HookApi
from .._lifecycle import Current, Lifecycle
from .._plugin import Plugin
from .._scheduler import Group, Plan, Scheduler
from .._scheduler_world import SchedulerApi
from .._tracker import Tracker
from .._tracker_world import TrackerApi
from ._event import Event, FakeEvent, Outcome
from ._host import FakeHost, Record
from ._interfaces import WORLDS

Config = Mapping[str, object] | None


class _Fake[P: Plugin]:
    plugin: P
    """The plugin itself."""

    def __init__(self, world: str, plugin: type[P], config: Config, host: FakeHost | None) -> None:
        self.host = host or FakeHost()
        """Has the plugin's folder, and what it has logged and sent."""
        self._world, self._lifecycle = world, Lifecycle(plugin)
        self._config = json.dumps(config or {})
        known = [key["name"] for key in json.loads(self._lifecycle.describe())["config"]]
        for key in config or {}:
            if key not in known:
                raise ValueError(
                    f'unknown key "{key}"; the plugin has {", ".join(known) or "none"}'
                )

    def _configure(self) -> None:
        """Makes a new instance, which may then use files and HTTP."""
        interfaces = {made.__name__.lower(): made(self.host) for made in WORLDS[self._world]}
        self.host.interfaces = interfaces
        self._call(self._lifecycle.configure, self._config)
        self.plugin = Current.plugin
        for interface in interfaces.values():
            interface.is_started = True

    def _call(self, export: Callable[..., Any], *arguments: object) -> Any:
        """Raises the plugin's own exception, so that the test shows its traceback."""
        __tracebackhide__ = True
        _host.fake, Current.plugin = self.host, getattr(self, "plugin", None)
        _hook.trackers.cache_clear()
        with ExitStack() as stack:
            stack.enter_context(chdir(self.host.folder))
            stack.enter_context(mock.patch.dict(os.environ, self.host.variables, clear=True))
            for owner, name, value in _stdlib_io.replacements():
                stack.enter_context(mock.patch.object(owner, name, value))
            try:
                return export(*arguments)
            except _host.Err as failure:
                error = failure.__cause__
        raise error

    def save(self) -> bytes:
        """Its state, as the host would keep it."""
        return self._call(self._lifecycle.save)


class FakeTracker[T: Tracker](_Fake[T]):
    """A started tracker. A replay that it asks for happens before the call that asked returns."""

    def __init__(self, tracker: type[T], config: Config = None, host: FakeHost | None = None):
        super().__init__("tracker", tracker, config, host)
        self.seq = 0
        """The `seq` of the last record written."""
        self._journal: list[tuple[int, Record]] = []
        self._saved_journals: dict[bytes, list[tuple[int, Record]]] = {}
        self._attachments: dict[int, bytes] = {}
        self.restart_from(b"")

    def write(self, *records: Record) -> None:
        """Writes one batch. If it fails, the next batch takes the same `seq`s."""
        if self.seq == 0:
            run = self.host.run
            records = (Record("start", 0, format=1, run_id=run.id, name=run.name), *records)
        batch = list(enumerate(records, self.seq + 1))
        self._deliver(batch, newest_seq=batch[-1][0])
        self.seq += len(batch)
        for seq, record in batch:
            kept = record.details["kept_seq"] if record.kind == "rewind" else seq
            self._journal = [*(old for old in self._journal if old[0] <= kept), (seq, record)]
        self._replay_if_requested()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Writes one record of scalars."""
        self.write(Record("scalars", step, values=values))

    def rewind(self, step: int) -> None:
        """The run resumed from `step`, which makes the records of later steps void."""
        kept = max((seq for seq, record in self._journal if record.step <= step), default=1)
        self.write(Record("rewind", step, kept_seq=kept))

    def save(self) -> bytes:
        """Its state, for `restart_from`."""
        saved = super().save()
        self._saved_journals[saved] = self._journal
        return saved

    def restart(self) -> None:
        """Replaces it with a new instance that has its present state."""
        self.restart_from(self.save())

    def restart_from(self, saved: bytes) -> None:
        """Replaces it with a new instance that has an earlier state, as after a crash.

        Write the later records again, as the host would: they get the `seq`s that they had.
        """
        self._journal = self._saved_journals.get(saved, self._journal)
        self.seq = self._journal[-1][0] if self._journal else 0
        self._configure()
        self.host.interfaces["journal"].newest_seq = self.seq
        self.host.interfaces["journal"].attachments = self._attachments
        self._call(self._lifecycle.restore, saved)
        self._call(TrackerApi().start, self.host.run)
        self._replay_if_requested()

    def heartbeat(self) -> None:
        """Moves the clock to the next heartbeat, and makes that call."""
        if not (seconds := self.host.interfaces["journal"].heartbeat):
            raise ValueError("the tracker has not called set_heartbeat")
        self.host.clock += seconds
        self._deliver([], newest_seq=None)

    def close(self) -> None:
        """Says that no more records will come."""
        self.host.interfaces["journal"].newest_seq = None
        self._call(TrackerApi().close)

    def _deliver(self, batch: list[tuple[int, Record]], newest_seq: int | None) -> None:
        journal = self.host.interfaces["journal"]
        journal.newest_seq, entries = newest_seq, []
        for seq, record in batch:
            details = dict(record.details)
            scalars = details.pop("values") if record.kind == "scalars" else {}
            if "file" in details:
                journal.attachments[seq] = bytes_of(details.pop("file"))
                details["size"] = len(journal.attachments[seq])
            at = {"seq": seq, "step": record.step, "epoch": 0, "time": 1.8e9 + seq}
            values = [(name, float(value)) for name, value in scalars.items()]
            entries.append(
                SimpleNamespace(kind=record.kind, scalars=values, details=json_of(details), **at)
            )
        self._call(TrackerApi().write, entries)

    def _replay_if_requested(self) -> None:
        journal = self.host.interfaces["journal"]
        is_requested, journal.wants_replay = journal.wants_replay, False
        if is_requested and self._journal:
            self._deliver(self._journal, newest_seq=None)


class FakeHook[H: Hook](_Fake[H]):
    """A started hook."""

    def __init__(self, hook: type[H], config: Config = None, host: FakeHost | None = None):
        super().__init__("hook", hook, config, host)
        self.restart_from(b"")

    def send(self, event: FakeEvent) -> Outcome:
        """Delivers an event, if the hook subscribes to it. An undeclared request is an error."""
        if event.kind not in self._subscriptions:
            return Outcome()
        self.host.interfaces["trackers"].step = event.step
        delivered = Event(event, self._subscriptions[event.kind])
        self._call(HookApi().on_event, delivered)
        return delivered.outcome

    def restart(self) -> None:
        """Replaces it with a new instance that has its present state, as on resume."""
        self.restart_from(self.save())

    def restart_from(self, saved: bytes) -> None:
        """Replaces it with a new instance that has an earlier checkpoint's state."""
        self._configure()
        self._subscriptions: dict[str, list[str]] = dict(self._call(HookApi().subscriptions))
        self._call(HookApi().start, self.host.run)
        self._call(self._lifecycle.restore, saved)


class FakeScheduler[S: Scheduler](_Fake[S]):
    """A started scheduler, for a run of `steps`, which None leaves without a known end.

    Unless `groups` says otherwise, there is one, with the learning rate `lr` and a momentum of 0.9.
    """

    def __init__(
        self,
        scheduler: type[S],
        config: Config = None,
        *,
        steps: int | None = 100,
        lr: float = 1.0,
        groups: Sequence[Group] = (),
    ):
        super().__init__("scheduler", scheduler, config, None)
        self._plan = Plan(steps, steps, steps)
        self._first_groups = list(groups) or [Group("default", {"lr": lr, "momentum": 0.9})]
        self.groups: list[Group] = []
        """The values of the coming update."""
        self._start()

    @property
    def lr(self) -> float:
        """The first group's learning rate."""
        return self.groups[0].lr

    def step(self, metric: float | None = None) -> float:
        """Moves one step, and returns the first group's new learning rate."""
        self._adjust(SchedulerApi().step, metric, groups=self.groups)
        return self.lr

    def restart(self, steps: int | None = None) -> None:
        """Replaces it with a new instance that has its present state, as on resume."""
        saved, groups = self.save(), self.groups
        self._plan = self._plan if steps is None else Plan(steps, steps, steps)
        self._start()
        self._call(self._lifecycle.restore, saved)
        self._adjust(SchedulerApi().resume, groups=groups)

    def _start(self) -> None:
        self._configure()
        self._call(SchedulerApi().default_monitor)
        self._adjust(SchedulerApi().start, self._plan, groups=self._first_groups)

    def _adjust(self, export: Callable[..., Any], *arguments: object, groups: list[Group]) -> None:
        changed = {name: dict(values) for name, values in self._call(export, *arguments, groups)}
        self.groups = [Group(old.name, old.values | changed.get(old.name, {})) for old in groups]
        for key, value in (item for group in self.groups for item in group.values.items()):
            if not math.isfinite(value) or value < 0 and key in ("lr", "momentum", "weight_decay"):
                raise AssertionError(f"the scheduler set {key} to {value}")

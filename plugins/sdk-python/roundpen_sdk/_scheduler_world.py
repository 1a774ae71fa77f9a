"""The exports of the world `scheduler`."""

from collections.abc import Callable
from typing import Any

from . import _host
from ._lifecycle import Current, Lifecycle, explain, fatal, require_one, wrap_export
from ._scheduler import Group, Plan, Scheduler

__all__ = ["Lifecycle", "SchedulerApi"]

require_one(Scheduler)

ExportedGroup = _host.record("scheduler_api", "Group")


def _changed(given: list[Any], method: Callable[..., None], *arguments: object) -> list[object]:
    groups = [Group(group.name, dict(group.values)) for group in given]
    method(*arguments, groups)
    return [
        ExportedGroup(group.name, [(k, float(v)) for k, v in group.values.items()])
        for group in groups
    ]


class SchedulerApi:
    @wrap_export(fatal)
    def default_monitor(self) -> str | None:
        return Current.plugin.default_monitor()

    @wrap_export(explain)
    def start(self, plan: Any, groups: list[Any]) -> list[object]:
        return _changed(groups, Current.plugin.start, Plan(**vars(plan)))

    @wrap_export(explain)
    def resume(self, groups: list[Any]) -> list[object]:
        return _changed(groups, Current.plugin.resume)

    @wrap_export(explain)
    def step(self, metric: float | None, groups: list[Any]) -> list[object]:
        return _changed(groups, Current.plugin.step, metric)

"""The exports of the world `hook`."""

from typing import Any

from . import _host
from ._hook import Event, Hook
from ._lifecycle import Current, Lifecycle, explain, fatal, require_one, run_of, wrap_export

__all__ = ["HookApi", "Lifecycle"]

require_one(Hook)

Subscription = _host.record("hook_api", "Subscription")


class HookApi:
    @wrap_export(fatal)
    def subscriptions(self) -> list[object]:
        wanted = Current.plugin.subscriptions().items()
        return [Subscription(event, list(requests)) for event, requests in wanted]

    @wrap_export(explain)
    def start(self, run: Any) -> None:
        Current.plugin.start(run_of(run))

    @wrap_export(explain)
    def on_event(self, event: Any) -> None:
        Current.plugin.on_event(Event(event))

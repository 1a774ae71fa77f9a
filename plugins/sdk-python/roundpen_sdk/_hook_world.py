"""The exports of the world `hook`."""

from typing import Any

from . import _host
from ._hook import Event, Hook
from ._lifecycle import Current, Lifecycle, answering, explain, fatal, require_one, run_of

__all__ = ["HookApi", "Lifecycle"]

require_one(Hook)

Subscription = _host.record("hook_api", "Subscription")


class HookApi:
    @answering(fatal)
    def subscriptions(self) -> list[object]:
        wanted = Current.plugin.subscriptions().items()
        return [Subscription(event, list(requests)) for event, requests in wanted]

    @answering(explain)
    def start(self, run: Any) -> None:
        Current.plugin.start(run_of(run))

    @answering(explain)
    def on_event(self, event: Any) -> None:
        Current.plugin.on_event(Event(event))

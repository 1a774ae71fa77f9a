"""The exports of the world `hook`."""

from typing import Any

from wit_world.exports.hook_api import Subscription

from ._hook import Event, Hook
from ._lifecycle import Current, Lifecycle, answering, explain, require_one, run_of

__all__ = ["HookApi", "Lifecycle"]

require_one(Hook)


class HookApi:
    def subscriptions(self) -> list[object]:
        wanted = Current.plugin.subscriptions().items()
        return [Subscription(event, list(requests)) for event, requests in wanted]

    @answering(explain)
    def start(self, run: Any) -> None:
        Current.plugin.start(run_of(run))

    @answering(explain)
    def on_event(self, event: Any) -> None:
        Current.plugin.on_event(Event(event))

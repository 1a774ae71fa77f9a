"""The exports of the world `tracker`."""

import json
from typing import Any

from . import _host
from ._errors import Retry
from ._lifecycle import Current, Lifecycle, explain, require_one, run_of, wrap_export
from ._records import Artifact, At, Attachment, Histogram, Image, Table, Text
from ._tracker import Tracker

__all__ = ["Lifecycle", "TrackerApi"]

require_one(Tracker)

Failure = _host.record("tracker_api", "Failure")


def _failure(error: Exception) -> object:
    pause = error.after if isinstance(error, Retry) else None
    return Failure(
        explain(error), isinstance(error, Retry), None if pause is None else float(pause)
    )


def _deliver(tracker: Tracker, entry: Any) -> None:
    at = At(entry.seq, entry.step, entry.epoch, entry.time)
    if entry.kind == "scalars":
        return tracker.scalars(at, dict(entry.scalars))
    details = json.loads(entry.details)
    file = Attachment(entry.seq, details.get("size", 0))

    def pick(keys: str) -> Any:
        return [details[key] for key in keys.split()]

    match entry.kind:
        case "start":
            tracker.journal_start(at)
        case "config":
            tracker.config(at, details["values"])
        case "text":
            tracker.text(at, Text(*pick("name text")))
        case "image":
            name, width, height, channels = pick("name width height channels")
            tracker.image(at, Image(name, width, height, channels, file))
        case "histogram":
            tracker.histogram(at, Histogram(*pick("name edges counts sum sum_of_squares")))
        case "table":
            tracker.table(at, Table(*pick("name columns rows")))
        case "artifact":
            tracker.artifact(at, Artifact(details["name"], file))
        case "rewind":
            tracker.rewind(at, details["kept_seq"])
        case "finish":
            tracker.finish(at, details["status"])


class TrackerApi:
    @wrap_export(_failure)
    def start(self, run: Any) -> None:
        Current.plugin.start(run_of(run))

    @wrap_export(_failure)
    def write(self, entries: list[Any]) -> None:
        if not entries:
            Current.plugin.heartbeat()
            return
        for entry in entries:
            _deliver(Current.plugin, entry)
        Current.plugin.flush()

    @wrap_export(_failure)
    def close(self) -> None:
        Current.plugin.close()

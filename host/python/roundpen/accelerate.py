"""Roundpen's trackers in a loop that uses Accelerate."""

import functools
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker

from roundpen._adapter import LazyRun, log_images, log_values, table_parts
from roundpen._track import Run, TrackerEntries, status_after


class Tracker(GeneralTracker):
    """For `Accelerator(log_with=…)`. Every method works on every rank.

    A run that is in `out` goes on, and its trackers are taken back to where the loop begins to
    repeat its steps; `resume=False` refuses a used folder. The other arguments are those of
    `roundpen.track`.
    """

    name = "roundpen"
    requires_logging_directory = False
    main_process_only = False

    def __init__(
        self,
        out: str | os.PathLike[str],
        trackers: TrackerEntries = (),
        *,
        resume: bool | int = True,
        **options: Any,
    ) -> None:
        super().__init__()
        self._run = LazyRun(out, trackers, resume, options)
        _patch_get_tracker()

    @property
    def tracker(self) -> Run:
        """The whole tracker handle, which `get_tracker("roundpen", unwrap=True)` gives."""
        return self._run.open()

    def start(self) -> None:
        self._run.open()

    def store_init_configuration(self, values: Any) -> None:
        self.tracker.log_config(values)

    def log(
        self, values: Mapping[str, Any], step: int | None = None, epoch: int | None = None
    ) -> None:
        """Logs numbers, texts, and dicts of them."""
        log_values(self.tracker, values, step, epoch)

    def log_images(
        self, values: Mapping[str, Any], step: int | None = None, **_for_other_trackers: Any
    ) -> None:
        """Logs an image, a list of images or a batch under each name."""
        for name, images in values.items():
            log_images(self.tracker, name, images, step)

    def log_table(
        self,
        table_name: str,
        columns: Iterable[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
        **_for_other_trackers: Any,
    ) -> None:
        """Logs `columns` and the rows in `data`, or a pandas `dataframe`."""
        self.tracker.log_table(table_name, *table_parts(columns, data, dataframe), step)

    def finish(self) -> None:
        # `end_training` may be called from a `finally` block.
        self._run.finish(status_after(sys.exc_info()[1]))


@functools.cache
def _patch_get_tracker() -> None:
    """Off the main rank, `get_tracker` gives a blank tracker that has no `log_images`, whatever the
    tracker asks for. There is no other way to change that. Other trackers are left as they are."""
    original = Accelerator.get_tracker

    @functools.wraps(original)
    def get_tracker(accelerator: Any, name: str, unwrap: bool = False) -> Any:
        for tracker in accelerator.log_with:
            if isinstance(tracker, Tracker) and tracker.name == name:
                return tracker.tracker if unwrap else tracker
        return original(accelerator, name, unwrap)

    Accelerator.get_tracker = get_tracker

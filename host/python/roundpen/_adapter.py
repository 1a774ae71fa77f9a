"""What the adapters for Lightning, Accelerate and transformers share."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from roundpen._errors import SettingsError
from roundpen._launcher import find_rank, propose_run_id
from roundpen._native import tracking
from roundpen._track import Run, Status, TrackerEntries, track
from roundpen._trackers import Count

# The open run in each folder, and the process that opened it.
_open: dict[tuple[int, Path], Run] = {}


class LazyRun:
    """A run that opens when it is first used, since a framework starts its ranks after it has been
    given its logger. It opens again if it is used after a finish, as when testing follows fitting."""

    def __init__(
        self,
        out: str | os.PathLike[str],
        trackers: TrackerEntries,
        resume: bool | int | None,
        options: Mapping[str, Any],
    ) -> None:
        if unknown := options.keys() - {"config", "name", "rank", "ranks", "tracker_wait"}:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.out, self._resume, self._options = Path(os.path.abspath(out)), resume, dict(options)
        self._trackers = list(trackers) if isinstance(trackers, Iterator) else trackers
        self._run: Run | None = None
        self._has_opened = False
        self._found_finished = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    @property
    def name(self) -> str:
        return self._options.get("name") or self.out.name

    @property
    def current(self) -> Run | None:
        """The run, if this process has it open."""
        run = self._run
        is_registered = run is not None and _open.get((os.getpid(), self.out)) is run
        return run if run and is_registered and not run._steps.has_finished else None

    def run_id(self, rank: int | None) -> str:
        """The id that the run has or will have. It opens nothing."""
        if self._run is not None:
            return self._run.run_id
        return tracking().run_id(self.out, find_rank(rank, None)[0], propose_run_id(self.out))

    def open(self, rank: int | None = None, ranks: int | None = None) -> Run:
        if run := self.current:
            return run
        # An exception has ended an earlier adapter's loop, and its framework did not tell it.
        if abandoned := _open.pop((os.getpid(), self.out), None):
            abandoned.finish("failed")
        resume = True if self._has_opened or self._resume is None else self._resume
        self._found_finished = not self._has_opened and self._holds_a_finished_run()
        options = {"rank": rank, "ranks": ranks, **self._options}
        self._run = track(self.out, self._trackers, resume=resume, **options)
        _open[os.getpid(), self.out], self._has_opened = self._run, True
        return self._run

    def refuse_to_start_over(self, how_to_resume: str) -> None:
        """Refuses training from step 0 in a finished run's folder, unless `resume` was given."""
        is_finished = self._found_finished if self._has_opened else self._holds_a_finished_run()
        if is_finished and self._resume is None:
            self.finish("failed")
            raise SettingsError(
                f"{self.out} holds a finished run, and this training begins at step 0. Choose "
                f"another folder, {how_to_resume}, or pass resume=True to replace its records"
            )

    def finish(self, status: Status) -> None:
        if run := self.current:
            del _open[os.getpid(), self.out]
            self._found_finished = False
            run.finish(status)

    def _holds_a_finished_run(self) -> bool:
        try:
            summary = json.loads((self.out / "summary.json").read_bytes())
            return summary["status"] in ("finished", "stopped") and summary["step"] > 0
        except (OSError, ValueError, KeyError, TypeError):
            return False


def log_values(run: Run, values: Mapping[str, Any], step: Count, epoch: Count = None) -> None:
    """Logs numbers as scalars and strings as texts. A nested dict's keys follow a slash."""
    if all(type(value) is float for value in values.values()):
        return run.log_scalars(values, step, epoch)
    flat = dict(_flattened(values, ""))
    texts = {name: flat.pop(name) for name in list(flat) if isinstance(flat[name], str)}
    run.log_scalars(flat, step, epoch)
    for name, text in texts.items():
        run.log_text(name, text, step, epoch)


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        elif value is not None:
            yield f"{prefix}{name}", value


def log_images(run: Run, name: str, images: Any, step: Count, epoch: Count = None) -> None:
    """Logs one image as `name`, or those of a list or a batch as `name/0`, `name/1` and so on."""
    is_several = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    listed = list(images) if is_several else [images]
    for number, image in enumerate(listed):
        label = name if len(listed) == 1 else f"{name}/{number}"
        if isinstance(image, str | os.PathLike):
            from PIL import Image

            with Image.open(image) as opened:
                run.log_image(label, opened, step, epoch)
        else:
            run.log_image(label, image, step, epoch)


def table_parts(
    columns: Iterable[str] | None, data: Any, dataframe: Any
) -> tuple[Iterable[str], Iterable[Iterable[Any]]]:
    """The columns and the rows of a table that is given in either of the frameworks' ways."""
    if dataframe is not None:
        return dataframe.columns, dataframe.itertuples(index=False)
    if columns is None or data is None:
        raise ValueError("a table needs columns and data, or a dataframe")
    return columns, data

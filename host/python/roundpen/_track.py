"""`roundpen.track`: the journal and the tracker plugins, for a training loop of the user's own."""

import atexit
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, get_args

from roundpen._errors import SettingsError
from roundpen._launcher import find_rank, propose_run_id
from roundpen._native import tracking
from roundpen._settings import plain
from roundpen._trackers import Count, NamedSteps, Trackers
from roundpen._values import as_count

Status = Literal["finished", "stopped", "interrupted", "failed"]
TrackerEntries = Iterable[Mapping[str, Any] | str] | Mapping[str, Any] | str

# A run that nobody refers to any more is still finished when the process ends.
_unfinished: set["Run"] = set()


class _StepsUntilFinish(NamedSteps):
    has_finished = False

    def apply(self, handle: Any, step: Count, epoch: Count, is_side_count: bool = False) -> Any:
        self.require_open()
        return super().apply(handle, step, epoch, is_side_count)

    def require_open(self) -> None:
        if self.has_finished:
            raise ValueError("the run has finished; to add to it, track it again with resume=True")


class Run(Trackers):
    """The tracker handle of a run that `roundpen.track` has begun. Leaving its block finishes it."""

    out: Path
    """The run folder."""
    rank: int
    """This process's rank, from 0."""
    ranks: int
    """How many ranks there are on all nodes."""
    summary: dict[str, Any] | None
    """Once the run has finished, on a rank with a journal: what `summary.json` holds."""

    _steps: _StepsUntilFinish

    def __init__(self, attempt: Any, out: Path, rank: int, ranks: int) -> None:
        super().__init__(attempt.handle())
        self.out, self.rank, self.ranks, self.summary = out, rank, ranks, None
        self._attempt, self._steps = attempt, _StepsUntilFinish()
        self._status_at_exit: Status = "finished"
        _unfinished.add(self)

    def __enter__(self) -> "Run":  # noqa: PYI034  (Python 3.10 has no `Self`)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.finish(status_after(error))
        except OSError as finish_error:
            if error is None:
                raise
            # The loop's own exception matters more, and is often the cause of this one.
            print(f"error: {finish_error}", file=sys.stderr)

    def rewind(self, step: int) -> None:
        """Takes back what was logged after `step`, here and in every tracker."""
        self._steps.require_open()
        self._attempt.rewind(as_count(step, "step"))

    def sync(self) -> None:
        """Waits until all that was logged is on the disk, so that a power cut cannot lose it."""
        self._attempt.sync()

    def finish(self, status: Status = "finished") -> None:
        """Ends the run, and waits a bounded time for the trackers. A second call does nothing."""
        if status not in get_args(Status):
            raise ValueError(f"status is {status!r}; give one of {', '.join(get_args(Status))}")
        self._steps.has_finished = True
        _unfinished.discard(self)
        if summary := json.loads(self._attempt.finish(status)):
            # JSON holds NaN and the infinities as their names.
            metrics = {name: float(value) for name, value in summary["metrics"].items()}
            self.summary = {**summary, "metrics": metrics}


def track(
    out: str | os.PathLike[str],
    trackers: TrackerEntries = (),
    config: Any = None,
    resume: bool | int = False,
    *,
    name: str | None = None,
    rank: int | None = None,
    ranks: int | None = None,
    tracker_wait: float | str = 20,
) -> Run:
    """Begins a run in the folder `out`, and gives its tracker handle. Every rank calls it alike.

    Each of `trackers` has the keys of a run file's `[[tracker]]`, or is its `use` alone. `config`
    is logged as the run's settings, and `name` is by default the folder's.

    With `resume`, a run that is in the folder goes on. The trackers are taken back to that step,
    or, if it is True, to where the loop begins to repeat the steps that it logged before.

    `rank` and `ranks` come from the launcher's variables unless they are given. The finish waits
    for trackers for `tracker_wait` at most, in seconds or as a text such as "2min".
    """
    folder, (rank, ranks) = Path(os.path.abspath(out)), find_rank(rank, ranks)
    listed = [trackers] if isinstance(trackers, str | Mapping | os.PathLike) else trackers or []
    entries = [entry if isinstance(entry, Mapping) else {"use": entry} for entry in listed]
    settings = {
        "name": folder.name if name is None else name,
        "trackers": plain(entries, "trackers"),
        "tracker_wait": plain(tracker_wait, "tracker_wait"),
    }
    try:
        step = None if isinstance(resume, bool | None) else as_count(resume, "resume")
        # A mistake in the config must not leave a used folder behind.
        Trackers().log_config({} if config is None else config)
        resumes, proposal = bool(resume) or step is not None, propose_run_id(folder)
        attempt = tracking().Attempt(folder, json.dumps(settings), (rank, ranks), resumes, proposal)
    except ValueError as error:
        raise SettingsError(str(error).replace(" with --out", "")) from None
    run = Run(attempt, folder, rank, ranks)
    if step is not None:
        run.rewind(step)
    if config is not None:
        run.log_config(config)
    return run


def status_after(error: BaseException | None) -> Status:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


@atexit.register
def _finish_at_exit() -> None:
    # At a prompt, the last exception is not what ended the process.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for run in list(_unfinished):
        run.finish(status_after(error) if error else run._status_at_exit)

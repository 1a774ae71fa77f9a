"""Trackers."""

from typing import Any, Literal

from . import _host
from ._plugin import Plugin, Run
from ._records import Artifact, At, Histogram, Image, Table, Text


def request_replay() -> int | None:
    """Asks for the journal again, without the records that a rewind made void.

    The rest of the current batch comes first; the replay then begins with `Tracker.journal_start`.
    Returns the `seq` at which the replay will have caught up. During a replay, and in `configure` and
    `close`, it does nothing and returns `None`. So it is safe to call at every `Tracker.rewind`.
    """
    return _host.journal.request_replay()


def set_heartbeat(seconds: float) -> None:
    """Has `Tracker.heartbeat` called this often, whether or not records come.

    It holds for this instance, so `Tracker.start` is the place for it; 0 ends it.
    """
    _host.journal.set_heartbeat(float(seconds))


class Tracker(Plugin):
    """Follows a run's journal on a thread of its own. Every method does nothing by default.

    Each record arrives at least once. After `Retry`, this instance gets the whole batch again. After
    any other exception, a new instance starts from the last saved `self.state`.
    """

    def start(self, run: Run) -> None:
        """Comes after the state is restored: cut files back here to what that state describes."""

    def journal_start(self, at: At) -> None:
        """Takes the first record, which comes again after `request_replay`: empty the output here."""

    def config(self, at: At, values: dict[str, Any]) -> None:
        """Takes the run's settings; later ones add to earlier ones."""

    def scalars(self, at: At, values: dict[str, float]) -> None:
        """Takes numbers, which may be NaN or infinite."""

    def text(self, at: At, text: Text) -> None:
        """Takes a text."""

    def image(self, at: At, image: Image) -> None:
        """Takes a picture."""

    def histogram(self, at: At, histogram: Histogram) -> None:
        """Takes a histogram."""

    def table(self, at: At, table: Table) -> None:
        """Takes a table."""

    def artifact(self, at: At, artifact: Artifact) -> None:
        """Takes a file."""

    def rewind(self, at: At, kept_seq: int) -> None:
        """The run resumed from `at.step`: the records after `kept_seq` are void."""

    def finish(
        self, at: At, status: Literal["finished", "stopped", "interrupted", "failed"]
    ) -> None:
        """This attempt at the run ended. A rewind may follow."""

    def flush(self) -> None:
        """Ends each batch: write or send here what the other methods have gathered."""

    def heartbeat(self) -> None:
        """Comes between batches, as often as `set_heartbeat` asks. `Retry` does not repeat it."""

    def close(self) -> None:
        """No more records will come to this instance. It is not called after a crash."""

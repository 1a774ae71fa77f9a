"""Says on stderr what a long export is doing."""

import sys
import threading
import time

QUIET_SECONDS = 10.0


class Progress:
    """Prints the present stage each time that `QUIET_SECONDS` have passed."""

    def __init__(self) -> None:
        self.stage = "starting"
        self._start = time.monotonic()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._report, name="export-progress", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        self._thread.join()

    def _report(self) -> None:
        while not self._is_over.wait(QUIET_SECONDS):
            seconds = time.monotonic() - self._start
            print(f"roundpen.export: {self.stage} ({seconds:.0f} s)", file=sys.stderr, flush=True)

"""The `roundpen` command inside Python, for run files that name Python code."""

import signal
import sys

from roundpen._errors import SettingsError
from roundpen._native import native
from roundpen._training.job import Job

_BAD_INPUT = 2


def main() -> int:
    # The command has handlers of its own, which would call Python's too.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        command = native().command
    except SettingsError as error:
        print(f"error: {error}", file=sys.stderr)
        return _BAD_INPUT
    with Job(owns_process=True) as job:
        return command(["roundpen", *sys.argv[1:]], job)


if __name__ == "__main__":
    sys.exit(main())

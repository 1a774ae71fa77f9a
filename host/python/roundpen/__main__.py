"""The `roundpen` command inside Python, for run files that name Python code."""

import importlib.util
import sys

from roundpen._errors import SettingsError
from roundpen._extension import BAD_INPUT, leave_signals_to_the_host
from roundpen._native import native, tracking


def main() -> int:
    leave_signals_to_the_host()
    arguments, has_torch = ["roundpen", *sys.argv[1:]], importlib.util.find_spec("torch")
    try:
        command = (native() if has_torch else tracking()).command
    except SettingsError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    if not has_torch:
        return command(arguments, f"{sys.executable} has no PyTorch; run: pip install torch")
    from roundpen._training.job import Job

    with Job(owns_process=True) as job:
        return command(arguments, job)


if __name__ == "__main__":
    sys.exit(main())

"""The package's exceptions and warnings."""

import os
import traceback


class ExportError(ValueError):
    """The model or the example batch cannot be exported; the message says what to change."""


class ExportWarning(UserWarning):
    """The exported model may not behave as the Python one does."""


class SettingsError(ValueError):
    """A run's settings, model or data were refused before any training; the message says why."""


class RunError(RuntimeError):
    """A run failed for a cause that is no exception of this process, such as another rank's."""


def describe(error: BaseException) -> str:
    """An exception for the log and for the other ranks, with the user's part of its traceback."""
    if isinstance(error, SettingsError | RunError):
        return str(error)
    frames, package = error.__traceback__, os.path.dirname(__file__)
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(package):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()

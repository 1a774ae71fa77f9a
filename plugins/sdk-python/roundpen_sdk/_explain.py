"""An exception as the text that the host shows: a summary, advice where there is some, a traceback."""

import os
import sys
import traceback

from . import _host
from ._errors import HostError, Retry

_SDK = os.path.dirname(__file__) + os.sep


def project_folder() -> str:
    """The folder of plugin.py, with a separator at its end."""
    return os.path.join(os.path.dirname(getattr(sys.modules.get("plugin"), "__file__", "")), "")


def is_plugin_source(file: str) -> bool:
    """Whether a source file is the plugin's own, and neither the SDK's nor a library's."""
    is_library = file.startswith((_SDK, "<")) or "site-packages" in file
    return file.startswith(project_folder()) and not is_library


def explain(error: BaseException) -> str:
    """The first line has the cause, and the last line of the author's code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not frame.filename.startswith(_SDK)]
    own = [frame for frame in frames if is_plugin_source(frame.filename)] or frames
    if not own or isinstance(error, Retry):
        return str(error)
    place = f"{own[-1].filename.removeprefix(project_folder())}:{own[-1].lineno}"
    advice = _advice(error, frames[-1].filename)
    summary = f"{type(error).__name__}: {error} ({place})" + (f"; {advice}" if advice else "")
    # A setting that `configure` refuses is the user's mistake, and no bug to look for.
    if [frame.name for frame in frames] == ["configure"] and not error.__context__:
        return summary
    return f"{summary}\n{_traceback(error)}"


def _traceback(error: BaseException) -> str:
    whole = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = whole
    while part:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_SDK)]
        part = part.__cause__ or part.__context__
    return "".join(whole.format()).replace(f'File "{project_folder()}', 'File "')


def _advice(error: BaseException, raised_in: str) -> str | None:
    if isinstance(error, KeyError) and raised_in in ("<frozen os>", os.__file__):
        try:
            _host.call(_host.system.check_grant, "env", str(error.args[0]))
        except HostError as refusal:
            return str(refusal)
        return "the variable is granted, but not set"
    if isinstance(error, ModuleNotFoundError):
        return (
            "a plugin has the pure Python packages that were installed when it was built; for HTTP "
            "and HTTPS use roundpen_sdk.http, urllib or requests"
        )
    if isinstance(error, OSError) and error.filename is not None:
        if isinstance(_host.files, _host.Missing):
            return "a scheduler cannot use files; keep what it needs in self.state"
        if isinstance(error, FileNotFoundError) and str(error.filename).startswith(("/", "~")):
            return "a plugin has no files but those in its own folder; give a relative path"
    return None

"""Write Roundpen trackers, hooks and schedulers in Python.

A plugin is one subclass of `Tracker`, `Hook` or `Scheduler` in plugin.py, marked with `@export`.
Its annotated attributes are its settings, and `self.state` survives a resume.

The modules `log`, `system`, `files` and `http`, and a hook's `trackers()`, are its ways out of the
sandbox. `print`, `open`, `os.environ`, `urllib` and `requests` go the same ways, within the same
grants. `roundpen_sdk.fake` runs a plugin under pytest.
"""

from . import _host, files, http, log, output, system
from ._errors import HostError, Retry
from ._hook import Event, Hook, Tensor, Trackers, trackers
from ._plugin import Run, export, setting
from ._records import Artifact, At, Attachment, Histogram, Image, Table, Text
from ._scheduler import Group, Plan, Scheduler
from ._tracker import Tracker, request_replay, set_heartbeat

if _host.IS_COMPONENT:
    from ._component import begin_build

    begin_build()

__all__ = [
    "Artifact",
    "At",
    "Attachment",
    "Event",
    "Group",
    "Histogram",
    "Hook",
    "HostError",
    "Image",
    "Plan",
    "Retry",
    "Run",
    "Scheduler",
    "Table",
    "Tensor",
    "Text",
    "Tracker",
    "Trackers",
    "export",
    "files",
    "http",
    "log",
    "output",
    "request_replay",
    "set_heartbeat",
    "setting",
    "system",
    "trackers",
]

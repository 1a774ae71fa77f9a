"""Write Roundpen trackers, hooks and schedulers in Python.

A plugin is one subclass of `Tracker`, `Hook` or `Scheduler` in plugin.py, marked with `@export`.
Its annotated attributes are its settings, and `self.state` survives a resume.

The modules `log`, `system`, `files` and `http`, and a hook's `trackers()`, are its ways out of the
sandbox. Import all that a plugin uses at the top of its file: modules are frozen at the build.
"""

from . import files, http, log, system
from ._errors import HostError, Retry
from ._hook import Event, Hook, Tensor, Trackers, trackers
from ._plugin import Run, export, setting
from ._records import Artifact, At, Attachment, Histogram, Image, Table, Text
from ._scheduler import Group, Plan, Scheduler
from ._tracker import Tracker, request_replay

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
    "request_replay",
    "setting",
    "system",
    "trackers",
]

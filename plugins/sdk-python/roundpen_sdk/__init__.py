"""Write Roundpen trackers, hooks and schedulers in Python.

A plugin is one subclass of `Tracker`, `Hook` or `Scheduler` in plugin.py, marked with `@export`.
Its annotated attributes are its settings, and `self.state` survives a resume.

Import all that a plugin uses at the top of its file: modules are frozen when it is built.
"""

from . import files, http, log, system
from ._errors import HostError, Retry
from ._plugin import Plugin, Run, export, setting
from .hook import Event, Hook, Tensor, Trackers, trackers
from .records import Artifact, At, Attachment, Histogram, Image, Table
from .scheduler import Group, Plan, Scheduler
from .tracker import Tracker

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
    "Plugin",
    "Retry",
    "Run",
    "Scheduler",
    "Table",
    "Tensor",
    "Tracker",
    "Trackers",
    "export",
    "files",
    "http",
    "log",
    "setting",
    "system",
    "trackers",
]

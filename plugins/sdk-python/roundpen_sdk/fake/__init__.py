"""A host without WebAssembly, so that pytest can run a plugin in milliseconds.

    host = FakeHost()
    host.serve("https://example.org", lambda request: Answer(503))
    tracker = FakeTracker(Webhook, {"url": "https://example.org"}, host)
    with pytest.raises(Retry):
        tracker.scalars(1, {"train/loss": 0.5})

Nothing is granted until the test grants it. During a call, the working directory is the plugin's
folder, `os.environ` has the granted variables, and `urllib` and `requests` reach the served origins.
Limits are not enforced, and `open` is not confined; `roundpen plugin check` has the real sandbox.
"""

from ._event import FakeEvent, Outcome
from ._host import Answer, FakeHost, Record, Sent
from ._plugins import FakeHook, FakeScheduler, FakeTracker

__all__ = [
    "Answer",
    "FakeEvent",
    "FakeHook",
    "FakeHost",
    "FakeScheduler",
    "FakeTracker",
    "Outcome",
    "Record",
    "Sent",
]

"""Time, randomness and granted variables. `time`, `random` and `os.environ` work too."""

from . import _host
from ._errors import HostError
from ._host import call

__all__ = [
    "env",
    "env_if_granted",
    "now",
    "random",
    "random_bits",
    "require_checkpoints",
    "require_http",
    "require_tensors",
    "sleep",
]


def now() -> float:
    """Seconds since 1970. For a scheduler it is always 0."""
    return _host.system.now()


def sleep(seconds: float) -> None:
    """Waits. The time counts against the call's deadline."""
    _host.system.sleep(float(seconds))


def random() -> float:
    """A number from 0 up to 1. A scheduler's are the same on every rank, and after a resume."""
    return (random_bits() >> 11) / (1 << 53)


def random_bits() -> int:
    """64 random bits. A scheduler's are the same on every rank, and after a resume."""
    return _host.system.random_bits()


def env(name: str) -> str | None:
    """An environment variable, if it is set. Without a grant, the error names the grant to add."""
    return call(_host.system.variable, name)


def env_if_granted(name: str) -> str | None:
    """An environment variable, if it is granted, set and not empty."""
    try:
        call(_host.system.check_grant, "env", name)
    except HostError:
        return None
    return env(name) or None


def require_http(url: str) -> None:
    """Raises, naming the grant to add, unless the origin of `url` is granted."""
    call(_host.system.check_grant, "http", url)


def require_tensors() -> None:
    """Raises, naming the grant to add, unless a hook may read tensors."""
    call(_host.system.check_grant, "tensors", "")


def require_checkpoints() -> None:
    """Raises, naming the grant to add, unless a hook may read checkpoints."""
    call(_host.system.check_grant, "checkpoints", "")

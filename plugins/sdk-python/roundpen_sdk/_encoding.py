"""Content and JSON as the host takes them."""

import json
import math
from collections.abc import Mapping

CHUNK = 1 << 20
"""How much of a file one call to the host carries."""


def bytes_of(content: str | bytes) -> bytes:
    """A text as UTF-8, or the bytes as they are."""
    return content.encode() if isinstance(content, str) else bytes(content)


def json_of(value: object) -> str:
    """JSON, with the journal's strings for the numbers that are not finite."""
    return json.dumps(_finite(value))


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list | tuple) else value

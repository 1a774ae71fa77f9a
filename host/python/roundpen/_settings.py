"""Settings that a program gives in place of a run file."""

import math
import os
from collections.abc import Mapping
from typing import Any

from roundpen._errors import SettingsError


def plain(value: Any, key: str) -> Any:
    """A setting in the types that a run file has. None is as if the key were left out."""
    if isinstance(value, Mapping):
        return {str(k): plain(v, f"{key}.{k}") for k, v in value.items() if v is not None}
    if isinstance(value, list | tuple):
        return [plain(item, f"{key}.{number}") for number, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    is_finite = isinstance(value, float) and math.isfinite(value)
    if not (is_finite or isinstance(value, str | int | list)):
        raise SettingsError(f"{key} is {value!r}; give a string, a finite number, a list or a dict")
    return value

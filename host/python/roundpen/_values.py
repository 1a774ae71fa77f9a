"""Turns what users log into what the journal holds. It imports no framework."""

import argparse
import dataclasses
import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_CHANNELS = (1, 3, 4)
_HIGHEST_COUNT = 2**63 - 1


def as_array(value: Any) -> Any:
    """A NumPy array from one of PyTorch, JAX or any other library, on any device."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        value = value.double() if value.is_floating_point() else value
        return value.numpy()
    array = np.asarray(value)
    # JAX adds bfloat16 and other narrow floats, which NumPy sees as raw bytes.
    is_narrow_float = array.dtype.kind == "V" and "float" in array.dtype.name
    return array.astype(np.float64) if is_narrow_float else array


def as_numbers(value: Any, what: str) -> Any:
    array = as_array(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what} is a {type(value).__name__} that holds no real numbers")
    return array


def as_scalar(value: Any, name: str) -> float:
    try:
        # The common case, without the cost of an array.
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    array = as_numbers(value, f'scalar "{name}"')
    if array.size != 1:
        raise ValueError(
            f'scalar "{name}" has shape {array.shape}; give one number, such as a mean'
        )
    return float(array.item())


def as_count(value: Any, what: str) -> int:
    """A step or an epoch."""
    try:
        count = operator.index(value)
    except TypeError:
        count = int(value) if isinstance(value, float) and value.is_integer() else -1
    if not 0 <= count <= _HIGHEST_COUNT:
        raise ValueError(f"{what} is {value!r}; give a whole number, 0 or more")
    return count


def as_pixels(image: Any, name: str) -> Any:
    """Bytes by row, column and channel."""
    if hasattr(image, "convert") and image.mode.startswith("I;16"):
        image = np.asarray(image) / 65535
    elif hasattr(image, "convert") and image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGBA")
    pixels = as_numbers(image, f'image "{name}"')
    if pixels.ndim not in (2, 3):
        raise ValueError(f'image "{name}" has shape {pixels.shape}; give 2 or 3 dimensions')
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.shape[0] in _CHANNELS and (
        hasattr(image, "detach") or pixels.shape[2] not in _CHANNELS
    ):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in _CHANNELS:
        raise ValueError(f'image "{name}" has shape {pixels.shape}; give 1, 3 or 4 channels')
    if pixels.dtype.kind in "fb":
        pixels = np.nan_to_num(pixels * 255.0).round()
    return pixels.clip(0, 255).astype(np.uint8)


def as_json(value: Any) -> str:
    return json.dumps(_in_json_types(value))


def _in_json_types(value: Any) -> Any:
    """What JSON has no type for becomes its text, and so do NaN and the infinities."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _in_json_types(item) for key, item in value.items()}
    if isinstance(value, Sequence | set | frozenset) and not isinstance(value, bytes):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [_in_json_types(item) for item in items]
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, argparse.Namespace):
        return _in_json_types(vars(value))
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: _in_json_types(getattr(value, field.name)) for field in fields}
    return _in_json_types(value.tolist()) if hasattr(value, "tolist") else str(value)

"""The tracker handle."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat

import numpy as np

from roundpen._native import native

_CHANNELS = (1, 3, 4)


class Trackers:
    """Logs to the run's trackers, at the current step.

    Every rank has the whole handle. Where no tracker runs, a call checks its arguments and does
    nothing else, so no code needs a rank check, and a mistake is the same ValueError on every rank.
    """

    def __init__(self, handle: Any = None) -> None:
        self._own = handle

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy in another process belongs to no run.
        return Trackers, ()

    @property
    def _handle(self) -> Any:
        if self._own is None:
            self._own = native().Trackers()
        return self._own

    @property
    def run_id(self) -> str:
        """The run's id, which is the same on every rank."""
        return self._handle.run_id()

    @property
    def names(self) -> list[str]:
        """The names of the run's trackers."""
        return self._handle.names()

    @property
    def is_active(self) -> bool:
        """Whether records go anywhere. Where not, costly preparation can be skipped."""
        return self._handle.is_active()

    def named(self, name: str) -> "Trackers":
        """A handle for one tracker alone."""
        return Trackers(self._handle.named(name))

    def log_scalars(self, values: Mapping[str, SupportsFloat]) -> None:
        """Logs this rank's numbers, or tensors of one element."""
        self._handle.log_scalars({name: _array(value).item() for name, value in values.items()})

    def log_config(self, values: Mapping[str, Any]) -> None:
        """Adds to the run's settings."""
        self._handle.log_config(_json(dict(values)))

    def log_text(self, name: str, text: str) -> None:
        self._handle.log_text(name, text)

    def log_image(self, name: str, image: Any) -> None:
        """Logs a Pillow image, or an array or tensor of bytes or of numbers from 0 to 1.

        A tensor has its 1, 3 or 4 channels first, as in PyTorch, and an array has them last. Either
        may have them at the other end, or have none.
        """
        if hasattr(image, "convert") and image.mode not in ("L", "RGB", "RGBA"):
            image = image.convert("RGBA")
        pixels = _array(image)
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
        self._handle.log_image(name, pixels.shape, pixels.clip(0, 255).astype(np.uint8).tobytes())

    def log_histogram(self, name: str, values: Any, bins: int = 64) -> None:
        """Logs the distribution of the finite numbers in an array or a tensor."""
        numbers = _array(values).astype(np.float64)
        numbers = numbers[np.isfinite(numbers)]
        counts, edges = np.histogram(numbers, bins)
        sums = numbers.sum(), np.square(numbers).sum()
        self._handle.log_histogram(name, edges.tolist(), counts.tolist(), *sums)

    def log_table(self, name: str, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
        """Logs a table, whose cells are strings, numbers, booleans or None."""
        self._handle.log_table(name, list(columns), _json([list(row) for row in rows]))

    def log_artifact(self, name: str, file: str | os.PathLike[str]) -> None:
        """Logs a copy of `file` under `name`, a relative path such as `plots/roc.svg`."""
        self._handle.log_artifact(name, file)


def _array(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        value = value.double() if value.is_floating_point() else value
        return value.numpy()
    return np.asarray(value)


def _json(value: Any) -> str:
    """JSON has no NaN and no infinity, so those become their names."""
    text = json.dumps(
        value, default=lambda own: own.tolist() if hasattr(own, "tolist") else str(own)
    )
    return json.dumps(json.loads(text, parse_constant=str))

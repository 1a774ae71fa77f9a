"""Seeds for the global generators of torch, `random` and NumPy, as functions of a run's progress.

Resumed runs depend on these exact values.
"""

import hashlib
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

_MASK = 2**64 - 1


class Generator(NamedTuple):
    seed: Callable[[int], object]
    draw: Callable[[], float]


def _seed_numpy(seed: int) -> None:
    # torch takes the low half, and the same 32 bits would give both the same sequence.
    np.random.seed(seed >> 32)


def _draw_from_torch() -> float:
    return torch.rand((), dtype=torch.float64, device="cpu").item()


GENERATORS = (
    Generator(torch.default_generator.manual_seed, _draw_from_torch),
    Generator(random.seed, random.random),
    Generator(_seed_numpy, np.random.random),
)


def derive(*keys: int | str) -> int:
    """A seed for a purpose and its numbers."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little")


def nth(seed: int, number: int) -> int:
    """One of many seeds that follow from `seed`, by SplitMix64. It is quicker than `derive`."""
    mixed = (seed + number * 0x9E3779B97F4A7C15) & _MASK
    mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & _MASK
    return mixed ^ (mixed >> 31)


def seed_python(seed: int) -> None:
    """Seeds `random` and NumPy."""
    random.seed(seed)
    _seed_numpy(seed)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
    seed_python(seed)

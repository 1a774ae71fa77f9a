"""What a launcher's variables say of this process, for loops that start their own ranks."""

import hashlib
import os
import sys
from pathlib import Path

from roundpen._errors import SettingsError

# The rank's variable, and those of the number of ranks. The innermost launcher comes first.
_MPI_AND_SLURM = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
]


def find_rank(rank: int | None, ranks: int | None) -> tuple[int, int]:
    """This process's rank and the number of ranks, as given or else as the environment has them."""
    if rank is None:
        rank, found = _from_environment()
        ranks = found if ranks is None else ranks
    ranks = rank + 1 if ranks is None else ranks
    if not 0 <= rank < ranks:
        raise SettingsError(f"this process cannot be rank {rank} of {ranks}; ranks count from 0")
    return rank, ranks


def _from_environment() -> tuple[int, int | None]:
    if (rank := _number("RANK")) is not None:
        return rank, _number("WORLD_SIZE")
    # `torch.multiprocessing.spawn` sets no variable.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    # Lightning's launcher gives the rank on its node alone.
    if (rank := _number("LOCAL_RANK")) is not None and rank >= 0:
        node, per_node = _number("NODE_RANK") or 0, _number("LOCAL_WORLD_SIZE")
        if node and not per_node:
            raise SettingsError("the environment has NODE_RANK but no RANK; set it, or pass rank=")
        return node * (per_node or 0) + rank, _number("WORLD_SIZE")
    for name, *counts in _MPI_AND_SLURM:
        if (rank := _number(name)) is not None:
            return rank, next(filter(None, map(_number, counts)), None)
    if (_number("WORLD_SIZE") or 1) > 1:
        raise SettingsError("the environment has WORLD_SIZE but no RANK; set it, or pass rank=")
    return 0, 1


def propose_run_id(out: Path) -> str | None:
    """An id that the ranks of a job on several nodes all arrive at, without a shared folder."""
    job = os.environ.get("ROUNDPEN_JOB_ID")
    if not job and (_number("SLURM_STEP_NUM_NODES") or 1) > 1:
        parts = ["CLUSTER_NAME", "JOB_ID", "STEP_ID", "RESTART_COUNT"]
        job = " ".join(os.environ.get(f"SLURM_{part}", "") for part in parts)
    if not job and _number("OMPI_COMM_WORLD_LOCAL_SIZE") != _number("OMPI_COMM_WORLD_SIZE"):
        job = os.environ.get("PMIX_NAMESPACE")
    return hashlib.sha256(os.fsencode(f"{job} {out}")).hexdigest()[:32] if job else None


def _number(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise SettingsError(f"{name}={text} in the environment is not a whole number") from None

"""This process's place in a job, as its launcher states it in the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

# Innermost first: torchrun may run under mpirun or srun, and mpirun starts its daemons with srun.
# Slurm's size is the step's: a batch script has SLURM_PROCID and SLURM_NTASKS too, but runs once.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)


class Launch(NamedTuple):
    rank: int
    world_size: int
    local_ranks: int  # that share this host's budget
    host_cores: int | None = None  # of all local ranks, where the launcher may bind each to a part


def detect(strict: bool = False) -> Launch | None:
    """Variables that make no sense are an error if `strict`, and are otherwise passed over."""
    launches = list(_launches(strict))
    if not launches:
        return None
    # A script that sets RANK and WORLD_SIZE from its launcher's variables may leave out the local size.
    rank, size = launches[0][:2]
    local = next((each for each in launches if each.world_size == size and each.local_ranks), None)
    return Launch(rank, size, *local[2:]) if local else Launch(rank, size, 1)


def _launches(strict: bool) -> Iterator[Launch]:
    for names in _VARIABLES:
        if names[0] not in os.environ or names[1] not in os.environ:
            continue
        slurm = names[0].startswith("SLURM")
        rank, size = _number(names[0]), _number(names[1])
        if rank is not None and size is not None and rank < size:
            local = _tasks_on_node(os.environ.get(names[2], "")) if slurm else _number(names[2])
            yield Launch(rank, size, local or 0, None if names[0] == "RANK" else _host_cores())
        elif strict:
            found = " and ".join(f"{name}={os.environ[name]!r}" for name in names[:2])
            raise ValueError(f"{found} must be a rank, counted from 0, and the number of ranks")


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def _tasks_on_node(counts: str) -> int | None:
    """Slurm writes "2(x3),1" for three nodes with two tasks each and a fourth with one."""
    node = _number("SLURM_NODEID") or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def _host_cores() -> int | None:
    """Outside Slurm, the first process of the host or the container shows which cores there are."""
    try:
        return _number("SLURM_CPUS_ON_NODE") or len(os.sched_getaffinity(1))
    except (AttributeError, OSError):
        return None

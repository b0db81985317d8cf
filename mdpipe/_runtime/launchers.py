"""What each launcher says in the environment about this process's place in its job."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple


class Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    local_size: tuple[str, ...] = ()


TORCHRUN = Launcher("RANK", "WORLD_SIZE", ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"))  # DeepSpeed sets the latter
MSRUN = Launcher("RANK_ID", "MS_WORKER_NUM")
RANK_TABLE = Launcher("RANK_ID", "RANK_SIZE")  # scripts that start MindSpore's ranks in a loop
FLUX = Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE")
# The size is the step's: a batch script has SLURM_PROCID and SLURM_NTASKS too, but runs once.
SLURM = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
SAGEMAKER = Launcher("SM_CURRENT_HOST", "SM_HOSTS")

# Innermost first: torchrun may run under mpirun or srun, and mpirun starts its daemons with srun.
LAUNCHERS = (
    TORCHRUN,
    MSRUN,
    Launcher("HOROVOD_RANK", "HOROVOD_SIZE", ("HOROVOD_LOCAL_SIZE",)),
    Launcher("PADDLE_GLOBAL_RANK", "PADDLE_GLOBAL_SIZE", ("PADDLE_LOCAL_SIZE",)),
    Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("OMPI_COMM_WORLD_LOCAL_SIZE",)),
    Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ("MV2_COMM_WORLD_LOCAL_SIZE",)),
    Launcher("PMI_RANK", "PMI_SIZE", ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE")),
    Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", ("JSM_NAMESPACE_LOCAL_SIZE",)),
    RANK_TABLE,
    FLUX,
    SLURM,
    # These two state no size, so the user has to export it.
    Launcher("PALS_RANKID", "WORLD_SIZE", ("PALS_LOCAL_SIZE",)),
    Launcher("PMIX_RANK", "WORLD_SIZE"),
    SAGEMAKER,
)


class Statement(NamedTuple):
    """What one launcher says. None stands for what it leaves out, or what makes no sense."""

    launcher: Launcher
    rank: int | None
    size: int | None
    local_size: int | None = None

    @property
    def complete(self) -> bool:
        return self.rank is not None and self.size is not None


def number(*names: str) -> int | None:
    """The first of these variables that holds a whole number."""
    texts = (os.environ.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def is_loopback(address: str | None) -> bool:
    """Whether a host, with or without a port, is one that only this machine can reach."""
    return bool(re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?|::1", address or ""))


def statements(strict: bool = False) -> Iterator[Statement]:
    """Innermost first. Variables that make no sense are an error if `strict`, and are otherwise left out."""
    for launcher in LAUNCHERS:
        said = _READERS.get(launcher, _read)(launcher)
        if launcher.rank in os.environ and launcher.size in os.environ and not _makes_sense(said):
            if strict:
                found = " and ".join(
                    f"{name}={os.environ[name]!r}" for name in (launcher.rank, launcher.size)
                )
                raise ValueError(f"{found} must be a rank, counted from 0, and the number of ranks")
        elif launcher in (MSRUN, RANK_TABLE) and _awaits_rank():
            yield said._replace(rank=None)
        elif said.rank is not None or (said.size is not None and launcher in (TORCHRUN, MSRUN, RANK_TABLE)):
            strict = strict and not said.complete  # outer launchers no longer matter
            yield said


def _makes_sense(said: Statement) -> bool:
    return said.rank is not None and said.size is not None and said.rank < said.size


def _read(launcher: Launcher) -> Statement:
    return Statement(launcher, number(launcher.rank), number(launcher.size), number(*launcher.local_size))


def _awaits_rank() -> bool:
    """On several hosts with no --node_rank, msrun's workers inherit its scheduler's RANK_ID of 0."""
    env = os.environ
    unnumbered = env.get("MS_ROLE") == "MS_WORKER" and "MS_NODE_ID" not in env and env.get("RANK_ID") == "0"
    return unnumbered and not is_loopback(env.get("MS_SCHED_HOST", "localhost"))


def _read_flux(launcher: Launcher) -> Statement:
    said, hosts = _read(launcher), number("FLUX_JOB_NNODES")
    return said._replace(local_size=-(-said.size // hosts)) if said.size and hosts else said


def _read_slurm(launcher: Launcher) -> Statement:
    if launcher.size not in os.environ:
        return Statement(launcher, None, None)
    # "2(x3),1" stands for three nodes with two tasks each and a fourth with one.
    node = number("SLURM_NODEID") or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return _read(launcher)._replace(local_size=int(tasks))
    return _read(launcher)


def _read_sagemaker(launcher: Launcher) -> Statement:
    """It runs the script once on each host, and lists the hosts in JSON."""
    try:
        hosts = list(json.loads(os.environ[launcher.size]))
        return Statement(launcher, hosts.index(os.environ[launcher.rank]), len(hosts), 1)
    except (KeyError, TypeError, ValueError):
        return Statement(launcher, None, None)


_READERS = {FLUX: _read_flux, SLURM: _read_slurm, SAGEMAKER: _read_sagemaker}

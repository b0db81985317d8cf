"""This process's place in a job, and how many ranks share its host. It imports no framework."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from mdpipe._runtime.launchers import SLURM, TORCHRUN, Statement, is_loopback, number, statements

_USUAL_LOCAL_RANKS = 8  # accelerators in a host, and msrun's default


class Launch(NamedTuple):
    rank: int
    world_size: int


class HostShare(NamedTuple):
    ranks: int  # that share this host's budget
    assumed: bool = False  # nothing says how many there are


def detect(strict: bool = False) -> Launch | None:
    """A framework's own group wins, since a launcher may have started one task that started the ranks.

    Variables that make no sense are an error if `strict`, and are otherwise passed over.
    """
    return _group() or _from_environment(list(statements(strict)))


def _loaded(module: str, name: str) -> Any:
    """None unless the user has imported the module."""
    return getattr(sys.modules.get(module), name, None)


def _group() -> Launch | None:
    if (started := _loaded("torch.distributed", "is_initialized")) and started():
        group = sys.modules["torch.distributed"]
        return Launch(group.get_rank(), group.get_world_size())
    # The public jax.process_index() would start JAX's back ends.
    if (state := _loaded("jax._src.distributed", "global_state")) and state.client is not None:
        return Launch(state.process_id, state.num_processes)
    if getattr(_loaded("mindspore.communication", "GlobalComm"), "INITED", False):
        group = sys.modules["mindspore.communication"]
        return Launch(group.get_rank(), group.get_group_size())
    return None


def _from_environment(said: list[Statement]) -> Launch | None:
    complete = [Launch(each.rank, each.size) for each in said if each.rank is not None and each.size]
    size, local_rank = number("WORLD_SIZE"), number("LOCAL_RANK")
    if size and local_rank is not None and local_rank < size and all(size != n for _, n in complete):
        # Lightning's own launch sets no RANK. On the first host, that is the local rank.
        node = number("NODE_RANK", "GROUP_RANK")
        if node == 0 or (node is None and is_loopback(os.environ.get("MASTER_ADDR"))):
            return Launch(local_rank, size)
    return next(iter(complete), None)


def doubt() -> str | None:
    """Why `detect` may be wrong, if some launcher's variables disagree with it or are incomplete."""
    said, group = list(statements()), _group()
    if group is not None:
        larger = next((each for each in said if (each.size or 0) > group.world_size), None)
        return larger and f"the process group has {group.world_size} ranks, and the launcher {larger.size}"
    found = _from_environment(said)
    for launcher, rank, size, _ in said:
        if rank is not None and size is not None:
            break
        if size is None and found is None:
            return f"{launcher.rank} is set, and {launcher.size} does not give the number of ranks"
        if size is not None and size != (found.world_size if found else 1):
            return f"there are {size} ranks, and {launcher.rank} does not say which one this is"
    if found is None and number("LOCAL_RANK"):
        return "LOCAL_RANK is set, and RANK and WORLD_SIZE are not"
    return None


def host_share() -> HostShare:
    said, launch = list(statements()), detect()
    if launch is None:  # the launcher may still know its own host, as PALS does
        return HostShare(next((each.local_size for each in said if each.local_size), 1))
    size = launch.world_size
    if (given := number("LOCAL_WORLD_SIZE")) and number("WORLD_SIZE") in (None, size):
        return HostShare(given)
    on_one_host = size == 1 or any(map(is_loopback, _meeting_points()))
    for _, _, tasks, local_tasks in said:
        if local_tasks:
            # A launcher with fewer tasks than there are ranks has had each task start a part of them.
            started = -(-local_tasks * size // (tasks or size))
            return HostShare(max(local_tasks, started, size if on_one_host else 1))
    if on_one_host:
        return HostShare(size)
    node, local_rank = number("NODE_RANK", "GROUP_RANK"), number("LOCAL_RANK")
    if node and local_rank is not None and launch.rank - local_rank >= node:
        return HostShare((launch.rank - local_rank) // node)
    # With no sign of several ranks on a host, each is likely to have a machine or a container of its own.
    parent = _loaded("multiprocessing", "parent_process")
    several = local_rank is not None or "RANK_ID" in os.environ or (parent and parent())
    return HostShare(min(size, _USUAL_LOCAL_RANKS) if several else 1, assumed=True)


def _meeting_points() -> list[str | None]:
    """Where the ranks find each other. If that is a loopback address, they are all on this host."""
    addresses = [os.environ.get("MASTER_ADDR"), os.environ.get("MS_SCHED_HOST")]
    addresses.append(getattr(_loaded("jax._src.distributed", "global_state"), "coordinator_address", None))
    if default_store := _loaded("torch.distributed.distributed_c10d", "_get_default_store"):
        with suppress(ValueError, RuntimeError):  # there is no group
            store = default_store()
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            addresses.append(getattr(store, "host", None))
    return addresses


def host_cores() -> int:
    """The cores that this host's ranks have between them, before each was bound to a part. 0: not known."""
    said = [each for each in statements() if each.complete]
    if not said:
        return _launcher_cores(None)
    launcher, rank, size, local_size = said[0]
    # Slurm counts the cores of all its tasks. A torchrun inside one task has only that task's.
    one_rank_a_task = any(each.launcher is SLURM and each.size == size for each in said)
    if (cores := number("SLURM_CPUS_ON_NODE")) and (
        one_rank_a_task or launcher is not TORCHRUN or not local_size
    ):
        return cores
    return _launcher_cores(launcher.rank if detect() == (rank, size) else None)


def _launcher_cores(rank_variable: str | None) -> int:
    """The launcher is the nearest ancestor that was not itself started as this rank, as a wrapper is."""
    import psutil

    try:
        ancestors = psutil.Process().parents()
        if "RANK" not in os.environ and "NODE_RANK" in os.environ and number("LOCAL_RANK"):
            ancestors = ancestors[1:]  # in Lightning's own launch, the parent is the host's first rank
        for process in ancestors:
            with suppress(psutil.AccessDenied):  # another user's, such as a scheduler's daemon
                if rank_variable and process.environ().get(rank_variable) == os.environ[rank_variable]:
                    continue
            return len(os.sched_getaffinity(process.pid))
    except (psutil.Error, OSError, AttributeError):  # macOS has no affinity
        pass
    return 0

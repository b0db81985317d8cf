"""The budget that the operating system grants this process. `os.cpu_count` and psutil see the host."""

from __future__ import annotations

import math
import os
import re
import resource
from collections.abc import Iterator

from mdpipe._metrics.window import Budget
from mdpipe._runtime import ranks

MEMORY_SHARE = 0.5  # the rest is the trainer's, with the batches that it holds
_KEPT_FREE = 0.1
_PROCESSES_PER_CORE = 16
_LEAST_PROCESS_CEILING = 256  # pools that only wait need many workers even on a small machine
_RESERVED_DESCRIPTORS = 64


def detect(
    cpu_budget: float | None,
    memory_budget: int | None,
    local_ranks: int = 1,
    root: str = "/",
    host_cores: int | None = None,
) -> Budget:
    """This rank's budget. A budget that the user set is the rank's own, within what the machine grants.

    `host_cores` is the trainer's `ranks.host_cores()`. By default, this process is taken for the trainer.
    """
    groups = list(_cgroups(root))
    quota = min([math.inf, *(_quota(folder) for name, folder in groups if name in ("", "cpu"))])
    cores = min(_allowed_cores(), quota)
    if host_cores is None:
        host_cores = ranks.host_cores() if local_ranks > 1 else 0
    # This rank may be bound to its share already, so it is the cores of all ranks that are divided.
    share = min(cores, min(max(cores, host_cores), quota) / local_ranks)
    memory: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    tasks = _soft_limit(resource.RLIMIT_NPROC) / 2  # it counts all of the user's threads
    for name, folder in groups:
        if name in ("", "memory"):
            memory = min(memory, _memory_limit(name, folder))
        if name in ("", "pids") and (limit := _number(folder, "pids.max")) < math.inf:
            tasks = min(tasks, (limit - _number(folder, "pids.current", 0.0)) * 0.75)
    own_cores = share if cpu_budget is None else min(cpu_budget, cores)
    own_memory = memory * MEMORY_SHARE / local_ranks if memory_budget is None else min(memory_budget, memory)
    processes = min(
        max(_LEAST_PROCESS_CEILING, _PROCESSES_PER_CORE * share),
        tasks / local_ranks,
        (_soft_limit(resource.RLIMIT_NOFILE) - _RESERVED_DESCRIPTORS) / 2,  # the template holds two a worker
    )
    strict = cpu_budget is not None and cpu_budget < cores
    return Budget(float(own_cores), int(own_memory), max(1, int(processes)), strict_cores=strict)


def spare_bytes(root: str = "/") -> int:
    """The memory that can be taken and still leave a tenth of the host, and of each cgroup, free.

    Files' pages count as free. It is negative when less than that is left.
    """
    import psutil

    host = psutil.virtual_memory()
    spare = host.available - _KEPT_FREE * host.total
    for name, folder in _cgroups(root):
        if name in ("", "memory") and (limit := _memory_limit(name, folder)) < host.total:
            used = _number(folder, "memory.usage_in_bytes" if name else "memory.current", 0.0)
            pattern = rf"^{'total_' * bool(name)}(?:in)?active_file (\d+)$"
            files = sum(map(int, re.findall(pattern, _read(folder, "memory.stat"), re.MULTILINE)))
            spare = min(spare, limit * (1 - _KEPT_FREE) - used + files)
    return int(spare)


def _memory_limit(controller: str, folder: str) -> float:
    files = ("memory.limit_in_bytes",) if controller else ("memory.max", "memory.high")
    return min(_number(folder, file) for file in files)


def mappable_bytes() -> float:
    """How much shared memory is safe to map under `ulimit -v`. Libraries reserve much of the rest."""
    return _soft_limit(resource.RLIMIT_AS) / 4


def _allowed_cores() -> float:
    affinity = getattr(os, "sched_getaffinity", None)  # absent on macOS
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _soft_limit(kind: int) -> float:
    soft = resource.getrlimit(kind)[0]
    return math.inf if soft == resource.RLIM_INFINITY else soft


def _cgroups(root: str) -> Iterator[tuple[str, str]]:
    """(controller, folder) for this process's cgroups and their ancestors; v2 has the controller ""."""
    paths = {}
    for line in _read(root, "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths.update(dict.fromkeys(controllers.split(","), path))
    mounts = list(_mounts(root))
    for name in ("", "cpu", "memory", "pids"):
        usual = ("/", f"/sys/fs/cgroup/{name}")
        for top, point in [(top, point) for names, top, point in mounts if name in names] or [usual]:
            parts = os.path.relpath(paths.get(name) or top, top).split("/")
            if parts[0] in (".", ".."):  # a container sees its own group at the mount point
                parts = []
            for depth in range(len(parts) + 1):
                yield name, os.path.join(root, point.lstrip("/"), *parts[:depth])


def _mounts(root: str) -> Iterator[tuple[list[str], str, str]]:
    """(controllers, the group at its top, mount point) for each cgroup file system."""
    for line in _read(root, "proc/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if len(mount) >= 5 and len(source) >= 3 and source[0] in ("cgroup", "cgroup2"):
            top, point = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), path) for path in mount[3:5])
            yield [""] if source[0] == "cgroup2" else source[2].split(","), top, point


def _quota(folder: str) -> float:
    v2 = _read(folder, "cpu.max").split()
    quota, period = v2 if len(v2) == 2 else (_read(folder, f"cpu.cfs_{x}_us") for x in ("quota", "period"))
    if quota.isdecimal() and period.isdecimal() and int(quota) and int(period):  # "max" and -1 mean no limit
        return int(quota) / int(period)
    return math.inf


def _number(folder: str, file: str, default: float = math.inf) -> float:
    text = _read(folder, file)
    return int(text) if text.isdecimal() else default


def _read(folder: str, file: str) -> str:
    try:
        with open(os.path.join(folder, file), errors="surrogateescape") as source:
            return source.read().strip()
    except OSError:
        return ""

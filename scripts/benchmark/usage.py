"""CPU time and memory of a family of processes. Peers' environments import it, so it needs no package."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

MOST_FOREIGN = 0.10
MOST_STOLEN = 0.20  # higher, since a guest that often sleeps and wakes loses some time on an idle host too
_KERNEL_THREAD = 0x00200000  # PF_KTHREAD
_SHARED = (b"/memfd:", b"/dev/shm/")
# In smaps: a mapping's name, then its Rss and Pss.
_MAPPING = re.compile(rb" [0-9a-f]+:[0-9a-f]+ \d+ +(.*)\n(?:.*\n)+?Rss: +(\d+) kB\nPss: +(\d+)")


def _statuses() -> dict[int, list[bytes]]:
    """Of each process, the fields of /proc/PID/stat from the third on."""
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
            found[int(name)] = file.read(1024).rpartition(b")")[2].split()
    return found


def family(root: int, statuses: dict[int, list[bytes]] | None = None) -> list[int]:
    """A process and all its descendants."""
    children: dict[int, list[int]] = {}
    for pid, fields in (statuses or _statuses()).items():
        children.setdefault(int(fields[1]), []).append(pid)
    pids = [root]
    for pid in pids:
        pids.extend(children.get(pid, ()))
    return pids


def is_supervisor(pid: int) -> bool:
    try:
        return b"mdpipe._runtime.supervisor" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def cpu_seconds(pids: list[int]) -> dict[int, float]:
    used = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            # The id that clock_getcpuclockid(3) gives: exact, where /proc counts ticks of 10 ms.
            used[pid] = time.clock_gettime((~pid << 3) | 2)
    return used


def cpu_between(before: dict[int, float], after: dict[int, float]) -> float:
    return sum(used - before.get(pid, 0) for pid, used in after.items())


def is_idle(pids: list[int], most_cpu_s: float) -> bool:
    """Whether they use less than that in the next 40 ms."""
    before = cpu_seconds(pids)
    time.sleep(0.04)
    return cpu_between(before, cpu_seconds(pids)) < most_cpu_s


def _lost_seconds() -> tuple[float, float]:
    """CPU time of programs outside this process's family, and what a hypervisor has withheld."""
    statuses, cores = _statuses(), os.sched_getaffinity(0)
    ours = set(family(os.getpid(), statuses))
    # The time of children that have ended counts too. Kernel threads work for the loader, so they do not.
    others = sum(
        sum(map(int, fields[11:15]))
        for pid, fields in statuses.items()
        if pid not in ours and not int(fields[6]) & _KERNEL_THREAD
    )
    names = {f"cpu{core}" for core in cores}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    stolen = sum(int(fields[8]) for fields in lines if fields[0] in names)
    return others / os.sysconf("SC_CLK_TCK"), stolen / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Disturbance:
    """Shares of the machine."""

    foreign: float
    stolen: float

    @property
    def too_much(self) -> bool:
        return self.foreign >= MOST_FOREIGN or self.stolen >= MOST_STOLEN

    def __str__(self) -> str:
        return f"other programs took {self.foreign:.0%} of the machine, and the hypervisor {self.stolen:.0%}"


class Watch:
    """What others take of the machine from now on."""

    def __init__(self) -> None:
        self._began, self._before = time.perf_counter(), _lost_seconds()

    def read(self) -> Disturbance:
        after = _lost_seconds()
        # The clock ticks every 10 ms, so a shorter stretch would be judged by one or two ticks.
        capacity_s = max(0.5, time.perf_counter() - self._began) * len(os.sched_getaffinity(0))
        return Disturbance(*(max(0.0, now - then) / capacity_s for now, then in zip(after, self._before)))


def memory_bytes(pids: list[int]) -> int:
    """Summed PSS, as if these processes were alone, plus shared memory that they hold but have not mapped."""
    proportional: Counter[bytes] = Counter()
    resident: Counter[bytes] = Counter()
    held: dict[tuple[int, int], int] = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            own: Counter[bytes] = Counter()
            for name, rss_kb, pss_kb in _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_bytes()):
                own[name] += 1024 * int(rss_kb)
                proportional[name] += 1024 * int(pss_kb)
            resident |= own
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(os.fsencode(link)).startswith(_SHARED):
                        status = link.stat()
                        held[status.st_dev, status.st_ino] = 512 * status.st_blocks
    mapped = sum(size for name, size in proportional.items() if name.startswith(_SHARED))
    # Other loaders map the same data and libraries, which dilutes PSS. Alone, it is at least any one RSS.
    return sum((proportional | resident).values()) + max(0, sum(held.values()) - mapped)

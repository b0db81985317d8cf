"""CPU time and memory of a family of processes. Peers' environments import it, so it needs no package."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import Counter
from pathlib import Path

_SHARED = (b"/memfd:", b"/dev/shm/")
# In smaps: a mapping's name, then its Rss and Pss.
_MAPPING = re.compile(rb" [0-9a-f]+:[0-9a-f]+ \d+ +(.*)\n(?:.*\n)+?Rss: +(\d+) kB\nPss: +(\d+)")


def family(root: int) -> list[int]:
    """A process and all its descendants."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    pids = [root]
    for pid in pids:
        pids.extend(children.get(pid, ()))
    return pids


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


def machine_busy_seconds() -> float:
    """CPU time that anything has taken from the cores we may use, a hypervisor included."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            user, nice, system, _idle, _io_wait, irq, soft_irq, steal = map(int, fields[:8])
            ticks += user + nice + system + irq + soft_irq + steal
    return ticks / os.sysconf("SC_CLK_TCK")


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

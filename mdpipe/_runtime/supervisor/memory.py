"""Measuring the memory that a pipeline's processes hold beside its rings.

A process's true share of anonymous memory (PSS) is dear to read, since the kernel walks its page tables.
Its resident anonymous memory is a counter, but includes the pages that it shares with the template. So the
counter is read often, for every worker, and the difference seldom, for one worker of each pool.
"""

from __future__ import annotations

import mmap
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import psutil

from mdpipe._runtime.supervisor.pool import Pool, Worker

_VISIT_PAUSES_S = (0.5, 1.0, 2.0, 4.0)
_MAX_READS = 48  # of counters at a time: more workers take turns
_MAX_VISITS = 4
_PEAK_HALF_LIFE_S = 5.0


def _read(path: str) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 4096)
        finally:
            os.close(fd)
    except OSError:
        return b""


def _resident_bytes(pid: int) -> int:
    """Anonymous memory only. 0 where there is no /proc, and then only the visits count."""
    fields = _read(f"/proc/{pid}/statm").split()
    return (int(fields[1]) - int(fields[2])) * mmap.PAGESIZE if fields else 0


def _share_bytes(pid: int) -> int:
    """Unlike USS, this leaves out slots that the process alone has touched."""
    if found := _read(f"/proc/{pid}/smaps_rollup").partition(b"Pss_Anon:")[2]:
        return int(found.split()[0]) * 1024
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.Error:
        return 0


def own_bytes() -> int:
    return _resident_bytes(os.getpid())


@dataclass
class _Visits:
    """Of processes that are alike: a pool's workers, the template, or one shared process."""

    others_bytes: int  # the part of a process's resident memory that counts for other processes
    count: int = 0
    due: float = 0.0
    processes: int = 0  # in the whole pipeline, at the last visit


class Meter:
    """It sets each pool's `memory_bytes` and `worker_bytes`."""

    def __init__(self, pools: list[Pool]) -> None:
        self.snapshot_bytes = 0  # held for as long as the pipeline is open, to make a new template from
        self.template_bytes = 0  # with the snapshot
        self.measured = 0.0
        self._pools = pools
        self._resident: dict[int, int] = {}  # by pid, the longest unread first
        self._visits: dict[Pool | int, _Visits] = {}
        self._visits_left = 0

    @property
    def nbytes(self) -> int:
        return self.template_bytes + sum([pool.memory_bytes for pool in self._pools])

    def measure(self, workers: Collection[Worker], template_pid: int | None, now: float, exact: bool) -> None:
        """`exact` visits every pool now."""
        live = [(each.pid, each) for each in workers if each.pid and not each.leaving]
        members = Counter(pid for pid, _ in live)
        self._read_counters([*members, *filter(None, [template_pid])], exact)
        self._visits_left = len(live) + 1 if exact else _MAX_VISITS
        for visits in self._visits.values() if exact else ():
            visits.due = 0.0
        inherited = self._resident.get(template_pid or 0, 0)
        self.template_bytes = self._private_bytes(template_pid, template_pid, 0, now) if template_pid else 0
        self.template_bytes += self.snapshot_bytes
        fade, self.measured = 0.5 ** ((now - self.measured) / _PEAK_HALF_LIFE_S), now
        for pool in self._pools:
            pool.memory_bytes, pool.worker_bytes = 0, int(pool.worker_bytes * fade)
        for pid, worker in live:
            pool = worker.pool
            worker.memory_bytes = self._private_bytes(pid, pid if worker.group else pool, inherited, now)
            worker.memory_bytes //= members[pid]
            pool.memory_bytes += worker.memory_bytes
            if pool.counters.chunks:  # before that, a worker says nothing of what it will need
                pool.worker_bytes = max(pool.worker_bytes, worker.memory_bytes)

    def _read_counters(self, pids: list[int], exact: bool) -> None:
        known = self._resident
        for gone in known.keys() - pids:
            del known[gone]
            self._visits.pop(gone, None)
        unread = [pid for pid in pids if pid not in known]
        for pid in unread + list(known)[: None if exact else _MAX_READS]:
            known.pop(pid, None)
            known[pid] = _resident_bytes(pid)

    def _private_bytes(self, pid: int, alike: Pool | int, inherited: int, now: float) -> int:
        visits, processes = self._visits.setdefault(alike, _Visits(inherited)), len(self._resident)
        shares_moved = not visits.processes / 2 < processes < visits.processes * 2
        if self._visits_left and (now >= visits.due or shares_moved):
            self._visits_left -= 1
            if share := _share_bytes(pid):
                self._resident[pid] = _resident_bytes(pid)
                visits.others_bytes = self._resident[pid] - share
            pause_s = _VISIT_PAUSES_S[min(visits.count, len(_VISIT_PAUSES_S) - 1)]
            visits.count, visits.due, visits.processes = visits.count + 1, now + pause_s, processes
        return max(0, self._resident[pid] - visits.others_bytes)

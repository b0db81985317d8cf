"""Holding all of a trainer's pipelines to the memory budget, whether or not they are tuned.

Rings keep to their part of it by themselves. When processes grow past the rest, memory is taken back in this
order: free slots, the prefetched rows of idle pipelines, their processes, and workers of the running
pipeline. If that is not enough, one warning says what holds the memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from mdpipe._runtime.supervisor.dispatch import Dispatcher
from mdpipe._runtime.supervisor.memory import Meter, own_bytes
from mdpipe._runtime.supervisor.pool import Pool

_TOLERANCE = 1.1  # beyond this, busy workers are not waited for, and the budget counts as broken
_GROWTH_BYTES_PER_S = 4 << 30  # about as fast as a few cores fill fresh pages
_PAUSES_S = 0.015, 0.1  # between two checks, at the least and the most
_EXACT_EVERY_S = 0.5
_MIB = 1 << 20


class Member(Protocol):
    """What the budget needs of a pipeline."""

    meter: Meter
    dispatcher: Dispatcher
    closed: bool
    now: float  # when something last happened in it
    read_at: float  # when the trainer last took rows from it

    @property
    def budget_bytes(self) -> int: ...
    def measure(self, now: float, exact: bool = False) -> None: ...
    def is_idle(self, now: float) -> bool: ...
    def drop_prefetched(self) -> None: ...
    def end_processes(self) -> None: ...
    def cut(self, pool: Pool, size: int, at_once: bool) -> None: ...
    def warn(self, text: str) -> None: ...


def _mib(nbytes: float) -> str:
    return f"{nbytes / _MIB:,.0f} MiB"


class MemoryGuard:
    def __init__(self, pipelines: Sequence[Member]) -> None:
        self._pipelines = pipelines
        self._own_bytes = 0
        self._exact_at = 0.0
        self._cuts: dict[str, str] = {}  # by op: not told yet
        self._said_broken = self._said_tight = False

    def _live(self) -> list[Member]:
        return [each for each in self._pipelines if not each.closed]

    def overhead_bytes(self) -> int:
        """What neither rings nor workers can have: the supervisor's and the templates' memory."""
        return self._own_bytes + sum([each.meter.template_bytes for each in self._live()])

    def _used_bytes(self) -> int:
        return self._own_bytes + sum(
            [each.meter.nbytes + each.dispatcher.ledger.nbytes for each in self._live()]
        )

    def check(self, running: Member, now: float, has_delivered: bool) -> float:
        """Returns the time until the next check, which is shorter the less room there is."""
        self._own_bytes, budget = own_bytes(), running.budget_bytes
        for each in self._live():
            if each is running or each.now > each.meter.measured:
                each.measure(now)
        if self._used_bytes() > budget and now >= self._exact_at + _EXACT_EVERY_S:
            self._exact_at = now
            for each in self._live():
                each.measure(now, exact=True)
        if self._used_bytes() > budget:
            self._take_back(running, now)
        if has_delivered:  # until then a buffer may be filling, and its warning is the one to give
            self._tell_of_limits(running)
        if self._said_broken:
            return _PAUSES_S[1]
        room_s = (1.2 * budget - self._used_bytes()) / _GROWTH_BYTES_PER_S
        return min(max(room_s, _PAUSES_S[0]), _PAUSES_S[1])

    def _take_back(self, running: Member, now: float) -> None:
        budget = running.budget_bytes
        others = [each for each in self._live() if each is not running]
        idle = sorted((each for each in others if each.is_idle(now)), key=lambda each: each.read_at)
        for each in idle:
            each.dispatcher.ledger.trim(0)
        for each in idle:
            if self._used_bytes() > budget:
                each.drop_prefetched()
        for each in idle:
            if self._used_bytes() > budget:
                each.end_processes()
        # Rings fall to their least as their rows are read, so no worker goes for what is above that.
        excess = self._used_bytes() - budget
        for each in self._live():
            ledger = each.dispatcher.ledger
            if each not in idle:
                excess -= max(0, ledger.nbytes - budget // 4)
        # A pipeline that was read a moment ago will give way soon, if the trainer has left it.
        if any(each not in idle and each.read_at < running.read_at > now - 1 for each in others):
            excess -= sum(each.meter.nbytes for each in others if each not in idle and each.is_idle(now + 1))
        for each in (*idle, running):
            excess = self._cut_pools(each, excess, budget)
        if excess > (_TOLERANCE - 1) * budget and not self._said_broken:
            self._said_broken = True
            running.warn(self._account(running))

    def _cut_pools(self, pipeline: Member, excess: int, budget: int) -> int:
        """The largest workers go first. Returns what is left of the excess."""
        pools, urgent = pipeline.dispatcher.pools, excess > (_TOLERANCE - 1) * budget
        spare = {
            pool: sum([w.memory_bytes for w in pool.workers if w.number >= pool.node.pool.min_workers])
            for pool in pools
        }
        # Where the budget is lost anyway, a pool is not slowed down for a trifle.
        trifle = 0 if sum(spare.values()) >= excess else (budget + excess) // 20
        for pool in sorted(pools, key=lambda pool: -pool.memory_bytes / (len(pool.workers) or 1)):
            if excess <= 0 or spare[pool] <= trifle:
                continue
            size, before = pool.size, pool.size
            for worker in sorted(pool.workers, key=lambda worker: -worker.number):
                if worker.number >= size or (excess > 0 and worker.number >= pool.node.pool.min_workers):
                    excess -= worker.memory_bytes
                    size = min(size, worker.number)
            largest = max(worker.memory_bytes for worker in pool.workers)
            pipeline.cut(pool, size, urgent)
            if size < before:
                self._cuts[pool.node.name] = f"{pool.node.name} to {size} (each holds up to {_mib(largest)})"
        return excess

    def _tell_of_limits(self, running: Member) -> None:
        if self._said_broken or self._said_tight or not (self._cuts or running.dispatcher.held_back):
            return
        self._said_tight = True
        within = f"to stay within the memory budget of {running.budget_bytes:,} bytes"
        if cuts := list(self._cuts.values()):
            more = f", and in {len(cuts) - 3} more pools" * (len(cuts) > 3)
            text = f"Workers are cut {within}: {', '.join(cuts[:3])}{more}"
        else:
            text = f"Prefetching is held back {within}, so some workers and ring depth go unused"
        running.warn(f"{text}; config.set_memory_budget raises it")

    def _account(self, running: Member) -> str:
        """The largest holders, and what to do about the first."""
        alike: dict[str, list[Pool]] = defaultdict(list)
        for pool in running.dispatcher.pools:
            alike[pool.node.name.partition("(")[0]].append(pool)
        others = [each for each in self._live() if each is not running]
        holders = [
            *map(_holder, alike.values()),
            (
                running.meter.template_bytes + self._own_bytes,
                "the supervisor and the process that loads the ops",
                "keep large data in NumPy arrays or files, not in Python objects",
            ),
            (running.dispatcher.ledger.nbytes, "rows between ops", "use smaller batches"),
            (
                sum(each.meter.nbytes + each.dispatcher.ledger.nbytes for each in others),
                f"{len(others)} other pipeline{'s' * (len(others) != 1)}",
                "close the iterators that you no longer read",
            ),
        ]
        holders.sort(reverse=True)
        named = [f"{_mib(nbytes)} in {what}" for nbytes, what, _ in holders[:3] if nbytes > holders[0][0] / 8]
        return (
            f"The memory budget of {_mib(running.budget_bytes)} cannot be kept: {_mib(self._used_bytes())} "
            f"are in use so far, with {', '.join(named)}. Raise it with config.set_memory_budget, or "
            f"{holders[0][2]}"
        )


def _holder(pools: list[Pool]) -> tuple[int, str, str]:
    """The bytes of some pools of one kind of op, what holds them, and how to make them fewer."""
    node = max(pools, key=lambda pool: pool.memory_bytes).node
    name = node.name + f" and {len(pools) - 1} more like it" * (len(pools) > 1)
    nbytes, workers = sum(pool.memory_bytes for pool in pools), sum(len(pool.workers) for pool in pools)
    if node.buffer is not None:
        return nbytes, f"the {node.buffer.name} of {name}", node.buffer.advice
    if workers > len(pools):
        return nbytes, f"the {workers} workers of {name}", "give that op fewer workers"
    return nbytes, f"the worker of {name}", "make that op keep less, such as a smaller cache"

"""Holding all of a trainer's pipelines to the memory budget, whether or not they are tuned.

Rings keep to their part of it by themselves. When processes grow past the rest, memory is taken back in this
order: the tuner's caches, free slots, the prefetched rows of idle pipelines, their processes, and workers of
the running pipeline. If that is not enough, one warning says what holds the memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mdpipe._runtime import limits
from mdpipe._runtime.supervisor.dispatch import Dispatcher
from mdpipe._runtime.supervisor.memory import Meter, own_bytes
from mdpipe._runtime.supervisor.pool import Pool
from mdpipe._store.file import MemoryFile, total_bytes

_TOLERANCE = 1.1  # beyond this, busy workers are not waited for, and the budget counts as broken
_GROWTH_BYTES_PER_S = 4 << 30  # about as fast as a few cores fill fresh pages
_PAUSES_S = 0.015, 0.1  # between two checks, at the least and the most
_EXACT_EVERY_S = 0.5
_CACHE_FILL = 0.95  # of the budget, with all else
_MIB = 1 << 20


class Member(Protocol):
    """What the budget needs of a pipeline."""

    meter: Meter
    stores: Sequence[MemoryFile]
    closed: bool
    now: float  # when something last happened in it
    read_at: float  # when the trainer last took rows from it
    started_at: float  # when the trainer last set its position
    over_budget: bool  # it has been found to need more than there is

    @property
    def dispatcher(self) -> Dispatcher: ...
    @property
    def budget_bytes(self) -> int: ...
    @property
    def local_ranks(self) -> int: ...
    def measure(self, now: float, exact: bool = False) -> None: ...
    def is_idle(self, now: float) -> bool: ...
    def can_rewind(self) -> bool: ...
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
        self._exact_at = self._host_read_at = 0.0
        self._host_bytes = 0  # what the host's free memory allows the tuner's caches in all
        self._cuts: dict[str, str] = {}  # in words, by op
        self._advised: set[str] = set()  # a second pipeline with the same trouble draws no second warning
        self._said_tight = False

    def _live(self) -> list[Member]:
        return [each for each in self._pipelines if not each.closed]

    def overhead_bytes(self) -> int:
        """What neither rings nor workers can have: the memory of the supervisor, templates and caches."""
        templates = sum([each.meter.template_bytes for each in self._live()])
        return self._own_bytes + templates + self._cache_bytes()

    def _cache_bytes(self) -> int:
        return total_bytes([store for each in self._live() for store in each.stores])

    def _used_bytes(self) -> int:
        return self._own_bytes + self._cache_bytes() + sum(map(_held_bytes, self._live()))

    def check(self, running: Member, now: float, has_delivered: bool) -> float:
        """Returns the time until the next check, which is shorter the less room there is."""
        self._own_bytes, budget = own_bytes(), running.budget_bytes
        for each in self._live():
            if each is running or each.now > each.meter.measured:
                each.measure(now)
        self._fit_caches(running, now)
        pause_s = _EXACT_EVERY_S * (10 if running.over_budget else 1)
        if self._used_bytes() > budget and now >= self._exact_at + pause_s:
            self._exact_at = now
            for each in self._live():
                each.measure(now, exact=True)
        if self._used_bytes() > budget:
            self._take_back(running, now)
        if has_delivered:  # until then a buffer may be filling, and its warning is the one to give
            self._tell_of_limits(running)
        if running.over_budget:
            return _PAUSES_S[1]
        room_s = (1.2 * budget - self._used_bytes()) / _GROWTH_BYTES_PER_S
        return min(max(room_s, _PAUSES_S[0]), _PAUSES_S[1])

    def _fit_caches(self, running: Member, now: float) -> None:
        """Decoded images get what is left once every ring is full. The longest unread pipeline's go first."""
        live = sorted(self._live(), key=lambda each: each.read_at)
        caches = [each.dispatcher.images for each in live if each.dispatcher.images.has_use]
        if not caches:
            return
        if now >= self._host_read_at + _EXACT_EVERY_S:
            self._host_read_at, spare = now, limits.spare_bytes()
            self._host_bytes = sum(each.nbytes for each in caches) + spare // running.local_ranks
        # These figures leave the caches out.
        left = _CACHE_FILL * running.budget_bytes - self._used_bytes() - sum(map(_unfilled_bytes, live))
        for cache in caches:
            cache.fit(int(min(left, self._host_bytes)) - sum(each.nbytes for each in caches))

    def _take_back(self, running: Member, now: float) -> None:
        budget, live = running.budget_bytes, self._live()
        latest = max(live, key=lambda each: each.read_at)
        others = sorted((each for each in live if each is not latest), key=lambda each: each.read_at)
        idle = [each for each in others if each is not running and each.is_idle(now)]
        for each in idle:
            each.dispatcher.ledger.trim(0)
        for each in idle:
            if self._used_bytes() > budget:
                each.drop_prefetched()
        for each in idle:
            if self._used_bytes() > budget:
                each.end_processes()
        excess = self._used_bytes() - budget
        for each in live:
            if each in idle or each.closed:
                continue
            if each.read_at < latest.started_at and each.can_rewind():  # the trainer has only just left it
                excess -= _held_bytes(each)
            else:  # rings fall to their least as their rows are read, so no worker goes for the rest
                excess -= max(0, each.dispatcher.ledger.nbytes - budget // 4)
        for each in (*others, latest):
            excess = excess if each.closed else self._cut_pools(each, excess, budget)
        if excess > (_TOLERANCE - 1) * budget and not latest.over_budget:
            latest.over_budget = True
            text, advice = self._account(latest)
            if advice not in self._advised:
                self._advised.add(advice)
                latest.warn(f"{text}. Raise it with config.set_memory_budget, or {advice}")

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
                self._cuts[pool.node.name] = f"{pool.node.name} to {size} so far (each has {_mib(largest)})"
        return excess

    def _tell_of_limits(self, running: Member) -> None:
        if self._advised or self._said_tight or not (self._cuts or running.dispatcher.held_back):
            return
        self._said_tight = True
        within = f"to stay within the memory budget of {running.budget_bytes:,} bytes"
        if cuts := list(self._cuts.values()):
            more = f", and in {len(cuts) - 3} more pools" * (len(cuts) > 3)
            text = f"Workers are cut {within}: {', '.join(cuts[:3])}{more}"
        else:
            text = f"Prefetching is held back {within}, so some workers and ring depth go unused"
        running.warn(f"{text}; config.set_memory_budget raises it")

    def _account(self, pipeline: Member) -> tuple[str, str]:
        """The largest holders, and what to do about the first."""
        pools = pipeline.dispatcher.pools
        alike: dict[str, list[Pool]] = defaultdict(list)
        for pool in pools:
            alike[pool.node.name.partition("(")[0]].append(pool)
        others = [each for each in self._live() if each is not pipeline]
        holders = [
            *(_holder(group, pools) for group in alike.values()),
            _Holder.of(
                pipeline.meter.template_bytes + self._own_bytes,
                "the supervisor and the process that loads the ops",
                "keep large data in NumPy arrays or files, not in Python objects",
            ),
            _Holder.of(pipeline.dispatcher.ledger.nbytes, "rows between ops", "use smaller batches"),
            _Holder.of(self._cache_bytes(), "cached rows", "give cache() a smaller max_bytes, or a folder"),
            _Holder.of(
                sum(map(_held_bytes, others)),
                f"{len(others)} other pipeline{'s' * (len(others) != 1)}",
                "close the iterators that you no longer read",
            ),
        ]
        holders.sort(reverse=True)
        named = "; ".join(each.text for each in holders[:3] if each.nbytes > holders[0].nbytes / 8)
        budget, used = _mib(pipeline.budget_bytes), _mib(self._used_bytes())
        return f"The memory budget of {budget} cannot be kept. Of {used} so far, {named}", holders[0].advice


class _Holder(NamedTuple):
    nbytes: int  # that it holds, or is about to
    text: str
    advice: str

    @staticmethod
    def of(nbytes: int, what: str, advice: str) -> _Holder:
        return _Holder(nbytes, f"{_mib(nbytes)} are in {what}", advice)


def _held_bytes(pipeline: Member) -> int:
    return pipeline.meter.nbytes + pipeline.dispatcher.ledger.nbytes


def _unfilled_bytes(pipeline: Member) -> int:
    """What its rings may still take."""
    pools = pipeline.dispatcher.pools
    full = sum([pool.chunker.slot_bytes * (pool.stage.depth + pool.size) for pool in pools])
    return max(0, full - pipeline.dispatcher.ledger.nbytes)


def _holder(alike: list[Pool], pools: list[Pool]) -> _Holder:
    """Of the pools of one kind of op."""
    node = max(alike, key=lambda pool: pool.memory_bytes).node
    name = node.name + f" and {len(alike) - 1} more like it" * (len(alike) > 1)
    nbytes, workers = sum(pool.memory_bytes for pool in alike), sum(len(pool.workers) for pool in alike)
    if node.buffer is not None:
        holder = _Holder.of(nbytes, f"the {node.buffer.name} of {name}", node.buffer.advice)
        if (full := sum(_full_buffer_bytes(pool, pools) for pool in alike)) > nbytes:
            return _Holder(
                full, f"{holder.text}, which is still filling, to up to {_mib(full)}", holder.advice
            )
        return holder
    if workers > len(alike):
        return _Holder.of(nbytes, f"the {workers} workers of {name}", "give that op fewer workers")
    return _Holder.of(nbytes, f"the worker of {name}", "make that op keep less, such as a smaller cache")


def _full_buffer_bytes(pool: Pool, pools: list[Pool]) -> int:
    """From the size of its input's rows so far. 0 once it gives rows, since it is then as full as it gets."""
    if pool.node.buffer is None or pool.counters.rows:
        return 0
    feeders = [pools[node.stage].counters for node in pool.node.pools_before()]
    rows = sum(each.rows for each in feeders)
    return pool.node.buffer.rows * sum(each.output_bytes for each in feeders) // max(rows, 1)

"""Giving tasks and slots to workers, within the memory budget, and taking their results."""

from __future__ import annotations

import time
from collections.abc import Callable

from mdpipe._plan.plan import Plan
from mdpipe._runtime import messages
from mdpipe._runtime.messages import RemoteChunk
from mdpipe._runtime.supervisor.chunking import chunk_ceiling
from mdpipe._runtime.supervisor.image_cache import ImageCache
from mdpipe._runtime.supervisor.ledger import Extent, Ledger, slot_size
from mdpipe._runtime.supervisor.loop import Loop
from mdpipe._runtime.supervisor.passes import Passes
from mdpipe._runtime.supervisor.pool import Pool, Worker
from mdpipe._schedule.op_run import Chunk
from mdpipe._schedule.scheduler import Scheduler
from mdpipe._schedule.stage import Task
from mdpipe._schedule.task import DecodeTotals, TaskResult


class Dispatcher:
    """Work that nobody is waiting for leaves part of the budget free, so the oldest can always get a slot."""

    def __init__(self, loop: Loop, plan: Plan, segment_fd: int) -> None:
        self.ledger = ledger = Ledger(segment_fd, len(plan.stages), plan.settings.portable)
        self.scheduler = Scheduler(plan, self._free)
        self.let_go: Callable[[RemoteChunk], None] = lambda held: None
        stages = zip(self.scheduler.stages, ledger.rings)
        self.pools = [Pool(stage, ring, Passes(plan, stage.node)) for stage, ring in stages]
        self.images = ImageCache(segment_fd, plan.settings)
        self.running = 0  # tasks that workers have
        self.waiting: list[Worker] = []  # for a slot
        self.prefetch_off = False  # prefetch nothing: the budget has proved too tight for it
        self.held_back = False  # a task was put off for want of memory
        self.allowed_bytes = self.ring_bytes = self._prefetch_bytes = 0
        self._loop = loop
        self._downstream_first = self.pools[::-1]

    def _free(self, chunk: Chunk) -> None:
        self.ledger.release(chunk.slots)
        if type(chunk.body) is RemoteChunk:
            self.let_go(chunk.body)

    def set_budget(self, allowed_bytes: int, ring_bytes: int, cores: float) -> None:
        """Prefetching keeps within `ring_bytes`. Work that is waited for may go up to `allowed_bytes`."""
        self.allowed_bytes = allowed_bytes
        self.ring_bytes = ring_bytes = min(ring_bytes, allowed_bytes)
        slots = sum(pool.chunker.slot_bytes for pool in self.pools)
        self._prefetch_bytes = ring_bytes - min(ring_bytes // 2, max(ring_bytes // 4, 2 * slots))
        ceiling_bytes = chunk_ceiling(min(allowed_bytes, 2 * ring_bytes), len(self.pools))
        for pool in self.pools:
            pool.chunker.ceiling_bytes, pool.chunker.cores = ceiling_bytes, cores
            pool.stage.max_bytes = min(pool.stage.max_bytes, ceiling_bytes)
        self.ledger.trim(ring_bytes)

    def dispatch(self, now: float, paused: bool = False) -> None:
        """While it is `paused`, tasks that have begun go on, and no other begins."""
        for worker in self.waiting[:]:
            self.grant(worker)
        for pool in () if paused else self._downstream_first:
            idle = pool.idle
            at = len(idle) - 1
            while at >= 0:
                task = pool.stage.next_task(idle[at].number)
                if task is not None:
                    if not self._assign(pool, idle[at], task, now):
                        task.owner = None if task.owner is None else idle[at].number
                        task.run.put_back(task)
                        break
                    del idle[at]
                elif not pool.node.traits.holds_files:  # there, a task may be meant for another worker
                    break
                at -= 1

    def _acquire(self, pool: Pool, task: Task, nbytes: int, urgent: bool = False) -> Extent | None:
        urgent = urgent or pool.stage.is_urgent(task)
        limit = self.allowed_bytes if urgent else 0 if self.prefetch_off else self._prefetch_bytes
        return self.ledger.acquire(pool.ring, nbytes, self.ring_bytes, limit)

    def _assign(self, pool: Pool, worker: Worker, task: Task, now: float) -> bool:
        nbytes, slot = pool.chunker.slot_bytes, None
        try:
            slot = self._acquire(pool, task, nbytes) if nbytes and not self.prefetch_off else None
        except OSError:
            nbytes = 0  # the worker will ask, and its row gets the blame
        if slot is None and (nbytes or self.prefetch_off) and not pool.stage.is_urgent(task):
            self.held_back = True
            return False
        worker.task, worker.since, worker.warnings = task, now, 0
        worker.slots = [] if slot is None else [slot]
        self.running += 1
        spec, grant = task.spec(slot), self.images.grant(worker)
        self._loop.post(worker.channel, spec if grant is None else spec._replace(cache=grant))
        return True

    def ask(self, worker: Worker, nbytes: int) -> None:
        worker.needs_bytes = nbytes
        self.waiting.append(worker)

    def grant(self, worker: Worker, urgent: bool = False) -> None:
        """Answer a worker that waits for a slot, if that can be done now."""
        task = worker.task
        assert task is not None
        if task.run.abandoned or slot_size(worker.needs_bytes) > self.allowed_bytes:
            self.refuse(worker, slot_size(worker.needs_bytes))
            return
        try:
            slot = self._acquire(worker.pool, task, worker.needs_bytes, urgent)
        except OSError as error:
            self._answer(
                worker, None, f"cannot reserve {worker.needs_bytes:,} bytes of shared memory: {error}"
            )
            return
        if slot is None:
            self.held_back = True
        else:
            worker.slots.append(slot)
            self._answer(worker, slot)

    def refuse(self, worker: Worker, needed: int) -> None:
        refusal = (
            f"it needs {needed:,} bytes of shared memory, and the budget allows {self.allowed_bytes:,}; "
            "raise it with config.set_memory_budget, or use smaller batches"
        )
        self._answer(worker, None, refusal)

    def _answer(self, worker: Worker, slot: Extent | None, refusal: str = "") -> None:
        self.waiting.remove(worker)
        worker.needs_bytes = 0
        self._loop.post(worker.channel, messages.Granted(slot, refusal))

    def finish(self, worker: Worker, result: TaskResult) -> None:
        pool, task = worker.pool, worker.task
        assert task is not None
        rows = nbytes = 0
        for chunk_rows, chunk_bytes, slots, _ in result.chunks:
            self.ledger.hold(slots)  # before the input lets go of columns that travel on by reference
            rows += chunk_rows
            nbytes += chunk_bytes
        self.clear(worker, result.decoding)
        pool.passes.count(task.run.pass_id, rows)
        pool.counters.count(result, rows, cold=not worker.chunks)
        if worker.chunks or not pool.chunker.slot_bytes:
            units = rows if pool.node.traits.holds_rows else result.units
            pool.chunker.observe(result, units, nbytes, pool.size, time.monotonic())
        if result.calls is not None and result.calls.cannot_overlap:
            pool.cannot_overlap, pool.stage.concurrency = True, 1
        for at, seconds in enumerate(result.function_s):
            pool.function_s[at] += seconds
        worker.chunks += 1
        task.run.finish(task, result, worker.number)
        if worker.channel is not None:
            pool.idle.append(worker)

    def clear(self, worker: Worker, decoding: DecodeTotals | None = None) -> Task | None:
        """Take back a worker's task and slots. It must have answered, or be dead."""
        task, worker.task = worker.task, None
        self.running -= task is not None
        self.images.settle(worker, decoding)
        self.ledger.release(worker.slots)
        worker.slots = []
        if worker.needs_bytes:
            self.waiting.remove(worker)
        return task

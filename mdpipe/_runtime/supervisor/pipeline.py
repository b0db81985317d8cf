"""One pipeline inside the supervisor: it answers the trainer, and joins the parts that do the rest."""

from __future__ import annotations

import os
import socket
import time
from collections import deque
from collections.abc import Sequence
from logging import INFO, WARNING
from typing import Any

from mdpipe._metrics.stats import Stats
from mdpipe._plan.errors import Failure
from mdpipe._runtime import messages
from mdpipe._runtime.channel import Channel
from mdpipe._runtime.supervisor.budget import MemoryGuard
from mdpipe._runtime.supervisor.crowding import share_processes
from mdpipe._runtime.supervisor.dispatch import Dispatcher
from mdpipe._runtime.supervisor.ledger import Extent
from mdpipe._runtime.supervisor.loop import Loop
from mdpipe._runtime.supervisor.memory import Meter
from mdpipe._runtime.supervisor.monitor import Monitor
from mdpipe._runtime.supervisor.pool import Pool, Worker
from mdpipe._runtime.supervisor.tuning import Tuning
from mdpipe._runtime.supervisor.watchdog import Watchdog
from mdpipe._runtime.supervisor.workers import WorkerManager
from mdpipe._schedule.op_run import End, Slice
from mdpipe._schedule.resume import IndexRequest
from mdpipe._schedule.task import TaskResult
from mdpipe._shm import segment

_WATCH_EVERY_S = 0.1
_TRIM_EVERY_S = 1.5
_SLOW_SAMPLE_S, _SLOW_SAMPLE_SHARE = 0.01, 0.05  # samples that take longer get this share of the time
_FIRST_IDLE_S = 0.25  # unread for this long, a pipeline may have to give way; each time, it doubles
_MAX_NOTICES = 256  # kept back to go with the next rows
_SPARE_SLOTS = 2  # being read, beside those that wait and those being written


def _in_transit(worker: Worker) -> bool:
    return not worker.ready or worker.leaving or worker.channel is None


class Pipeline:
    def __init__(
        self, loop: Loop, opened: messages.Open, fds: Sequence[int], trainer_pid: int, guard: MemoryGuard
    ) -> None:
        trainer_fd, template_fd, segment_fd, stack_fd = fds
        plan = opened.plan
        self.closed = False
        self.awake = True  # something happened since the last `pump`
        self.now = time.monotonic()
        self._loop = loop
        self._plan = plan
        self.stores: Sequence[Any] = plan.stores
        self._files = segment_fd, stack_fd
        self._trainer = Channel(socket.socket(fileno=trainer_fd), messages.ALL, carries_fds=True)
        loop.add(self._trainer, self._on_trainer, self._wake)
        self._dispatcher = Dispatcher(loop, plan, segment_fd)
        self._scheduler, self._ledger = self._dispatcher.scheduler, self._dispatcher.ledger
        self._pools = {pool.node.name: pool for pool in self._dispatcher.pools}
        template = Channel(socket.socket(fileno=template_fd), messages.ALL)
        self._workers = WorkerManager(loop, template, opened.template_pid, self._dispatcher.pools, self)
        self._workers.wake, self._dispatcher.let_go = self._wake, self._workers.let_go
        self._watchdog = Watchdog(plan.settings, segment_fd, stack_fd, self.warn)
        self._monitor = Monitor(plan, self._dispatcher.pools, segment_fd, trainer_pid)
        self.tuning = Tuning(
            plan, self._dispatcher, self._monitor, self.resize, self._send, guard.overhead_bytes
        )
        self.meter = Meter(self._dispatcher.pools)
        self.read_at = self.started_at = self.now
        self.over_budget = False
        self._guard = guard
        self._restartable = opened.restartable
        self._idle_after_s = _FIRST_IDLE_S
        self._gave_way = False  # in this generation
        self._dead_group = 0  # the last shared process whose death was told
        self._generation = 0
        self._epoch = 0  # the trainer's
        self._deliveries = 0
        self._sent: deque[tuple[int, Slice]] = deque()  # the device ring
        self._leases: dict[int, tuple[Extent, ...]] = {}
        # What ended the pools. Each new generation is told of it.
        self._broken: Failure | messages.Lost | None = None
        self._sampled = self._watched = self._trimmed = self._memory_due = self.now
        self.due = self.now  # the next `tick` has nothing to do before then
        for name, sizes in opened.sizes.items():
            self.resize(name, *sizes)
        if count := share_processes(self._dispatcher.pools, self.tuning.total, plan.settings.workers):
            text = f"A process for every worker would not fit the budget, so the branches' ops share {count}"
            self._send(messages.Log(INFO, text))

    def _wake(self) -> None:
        if not self.awake:
            self.awake = True
            self.now = time.monotonic()
            self._monitor.advance(self.now)

    def _send(self, message: Any) -> None:
        self._loop.post(self._trainer, message)

    def _tell(self, content: End | Failure | messages.Lost | None) -> None:
        self._send(messages.Event(self._generation, self._scheduler.take_notices(), content))

    def warn(self, text: str) -> None:
        self._send(messages.Log(WARNING, text))

    def relay(self, message: messages.Relayed) -> None:
        self._send(message)

    def fail(self, failure: Failure | messages.Lost) -> None:
        self._broken = failure
        self._scheduler.close()
        self._tell(failure)

    # The trainer's messages.

    def _on_trainer(self, message: Any) -> None:
        self._wake()
        kind = type(message)
        if kind is messages.Took:
            self._took(message.number, message.released)
        elif kind is messages.Supply:
            if message.generation == self._generation:
                self._scheduler.supply(message.run, message.items)
        elif kind is messages.Start:
            self._start(message)
        elif kind is messages.Ship:
            fd = self._trainer.fds.popleft()
            self._scheduler.close()
            if message.template_pid is not None:
                template = Channel(socket.socket(fileno=self._trainer.fds.popleft()), messages.ALL)
                self._workers.adopt(template, message.template_pid)
            self.meter.snapshot_bytes = message.snapshot_bytes
            self._workers.ship(fd)
            os.close(fd)
            self._workers.adjust()
        elif message is None:
            self.close()
        else:
            self._send(self._answer(message))

    def _start(self, start: messages.Start) -> None:
        self._generation, self._epoch = start.generation, start.cursor.epoch
        self.read_at, self.started_at, self._gave_way = self.now, self.now, False
        self._drop_work()
        if self._broken is not None:
            self._tell(self._broken)
            return
        for pool in self._dispatcher.pools:
            if pool.node.traits.stateful and any(worker.chunks or worker.task for worker in pool.workers):
                self._workers.replace(pool)
        self._workers.adjust()
        self._scheduler.rewind(start.cursor, start.stop_epoch)

    def _drop_work(self) -> None:
        self._scheduler.close()
        while self._sent:
            self._sent.popleft()[1].drop()
        self._monitor.device = 0

    def _took(self, number: int, released: list[int]) -> None:
        while self._sent and self._sent[0][0] <= number:
            taken, piece = self._sent.popleft()
            self.read_at = self.now
            self._monitor.device -= piece.rows
            self._leases[taken] = piece.chunk.slots
            self._ledger.lease(piece.chunk.slots)
            piece.drop()
        for each in released:
            self._ledger.end_lease(self._leases.pop(each, ()), self._dispatcher.ring_bytes)

    def _answer(self, request: messages.Request) -> messages.Done | messages.Report:
        match request:
            case messages.EndEpoch(epoch):
                self._sampled = self.now
                self.tuning.sample(self.now, epoch, epoch_end=True)
                self._epoch = epoch + 1
            case messages.Retire():
                self._retire()
            case messages.ResizePool(op, workers, depth, concurrency):
                self.resize(op, workers, depth, concurrency)
            case messages.SetProfiled(on):
                if self.tuning.profiled or self._deliveries > len(self._sent):
                    self.tuning.sample(self.now, self._epoch, last=True)  # no window lies across its edge
                self.tuning.profiled = on
            case messages.GetStats():
                return messages.Report(self._stats())
            case messages.Explain():
                return messages.Report(self._stats(), self.tuning.explain())
            case messages.Finish():
                return self._finish()
        return messages.Done()

    def _retire(self) -> None:
        self._scheduler.close()
        workers = list(self._workers.by_cell.values())
        self._workers.close(at_once=False)
        for worker in workers:
            worker.leaving = True
            self.on_exit(worker, "was retired")

    def _stats(self) -> Stats:
        steps, wait_s, _ = self._monitor.trainer(self.now)
        ops = tuple(self.tuning.op_stats(pool) for pool in self._dispatcher.pools)
        found = ops, os.getpid(), self._ledger.nbytes, self.tuning.bottleneck(), steps, wait_s
        return Stats(*found, cache_bytes=self._dispatcher.images.nbytes)

    def _finish(self) -> messages.Report:
        self.tuning.sample(self.now, self._epoch, last=True)
        report = messages.Report(self._stats(), self.tuning.explain(), self.tuning.finish())
        self._scheduler.close()
        self._workers.close(at_once=False)
        self._ledger.punch_unleased()
        return report

    def resize(
        self, name: str, workers: int | None, depth: int | None, concurrency: int | None = None
    ) -> None:
        self._wake()
        pool = self._pools[name]
        if concurrency and not pool.cannot_overlap:
            pool.stage.concurrency = concurrency
            pool.chunker.follow_concurrency()
        before = pool.size + pool.stage.depth
        pool.size, pool.stage.depth = workers or pool.size, depth or pool.stage.depth
        if pool.size + pool.stage.depth < before:
            self._ledger.shrink(pool.ring, pool.size + pool.stage.depth + _SPARE_SLOTS)
        else:
            pool.ring.shrink_to = None
        self._workers.adjust()

    # What the memory budget asks.

    @property
    def dispatcher(self) -> Dispatcher:
        return self._dispatcher

    @property
    def budget_bytes(self) -> int:
        return self.tuning.total.memory_bytes

    @property
    def local_ranks(self) -> int:
        return self._plan.settings.local_ranks

    def measure(self, now: float, exact: bool = False) -> None:
        self.meter.measure(self._workers.by_cell.values(), self._workers.live_template_pid, now, exact)
        if exact:
            self.tuning.size_rings()

    def is_idle(self, now: float) -> bool:
        return now > self.read_at + self._idle_after_s and not self._monitor.trainer(now)[2]

    def can_rewind(self) -> bool:
        """At no risk to the rows. A generator or a stateful function might not give the same ones again."""
        plan = self._plan
        risky = any(
            node.traits.stateful or (node.traits.sequential and not node.inputs) for node in plan.stages
        )
        return plan.settings.ordered and not (risky or plan.settings.from_loader or plan.cluster)

    def drop_prefetched(self) -> None:
        """The trainer goes back to its position when it next reads, as after a lost worker."""
        generation = self._generation
        if self._gave_way or self._broken is not None or not self._ledger.nbytes or not self.can_rewind():
            return
        # The trainer looks at this mark after it has acknowledged a delivery. So it either sees the mark and
        # drops those rows, or its acknowledgement is in the socket by now and their slots stay its own.
        segment.revoke(self._files[0], generation)
        self._loop.read(self._trainer)
        if self.closed or self._generation != generation:
            return
        self._wake()
        self._gave_way, self._idle_after_s = True, 2 * self._idle_after_s
        self._drop_work()
        self._ledger.trim(0)
        self._tell(messages.GAVE_WAY)

    def end_processes(self) -> None:
        """The trainer starts new ones when it next reads."""
        self.drop_prefetched()
        if self.closed or self._broken is not None or not self._restartable or not self.can_rewind():
            return
        workers = list(self._workers.by_cell.values())
        self._workers.close(at_once=True)
        self.fail(messages.GAVE_WAY._replace(template=True, sizes=self._sizes()))
        for worker in workers:
            worker.leaving = True
            self.on_exit(worker, "gave way")
        self._ledger.trim(0)
        self.tuning.ended = True
        self.measure(time.monotonic())

    def cut(self, pool: Pool, size: int, at_once: bool) -> None:
        self.resize(pool.node.name, size, None)
        for worker in [each for each in pool.workers if at_once and each.number >= size]:
            self._workers.dismiss(worker)

    def _check_memory(self, now: float) -> None:
        self._memory_due = now + self._guard.check(self, now, has_delivered=self._deliveries > 0)

    # The workers' messages, and their deaths.

    def on_worker(self, worker: Worker, message: Any) -> None:
        if type(message) is messages.NeedSlot:
            self._dispatcher.ask(worker, message.size)
            return
        if type(message) is messages.Relayed:
            self.relay(message)
            return
        if type(message) is messages.Lost:  # an empty result follows
            if worker.task is not None and not worker.task.run.abandoned:
                self.warn(f"{worker.pool.node.name}: {message.failure.cause}, and is made again")
                self._scheduler.close()
                self._tell(message)
            return
        self._dispatcher.finish(worker, message)
        if retires := message.calls is not None and message.calls.left_a_thread:
            self._workers.dismiss(worker)
        if retires or worker.number >= worker.pool.size:
            self._workers.adjust()

    def on_exit(self, worker: Worker, cause: str) -> None:
        task, node = self._dispatcher.clear(worker), worker.pool.node
        if task is not None:
            task.owner = None
        if worker.leaving:
            if task is not None:
                task.run.put_back(task)
            return
        worker.pool.restarts += 1
        key, failure = self._watchdog.post_mortem(worker, task, cause)
        bystander = bool(worker.group) and (task is None or self._watchdog.is_queued(worker))
        what = ("timed out" if worker.timed_out else cause) + (f" on row {failure.row}" if key else "")
        if not bystander:
            worker.pool.shared_process = None  # if it dies again, it takes no other worker along
            self.warn(f"A worker of {node.name} ({worker.label}) {what}; it is replaced, and its work redone")
        elif worker.group != self._dead_group:
            self._dead_group = worker.group
            self.warn(f"A process that several ops share ({worker.label}) {cause}; their work is redone")
        redo = (
            task is None
            or task.run.abandoned
            or bystander
            or self._watchdog.blame(worker, task, key, failure)
        )
        if worker.pool.rewinds and (worker.chunks or task):
            self._scheduler.close()
            self._tell(messages.Lost(failure))
        if task is not None and (redo or task.run.abandoned):
            task.run.put_back(task)
        elif task is not None:
            task.run.finish(task, TaskResult([], 0, failure=failure), worker.number)

    def on_cluster_size(self, size: messages.ClusterSize) -> None:
        self.tuning.join(size)

    def on_template_lost(self, failure: Failure | None, loaded: bool | None) -> None:
        self._dispatcher.running, self._dispatcher.waiting = 0, []
        died = Failure("The pipeline", "the process that starts its workers keeps dying")
        self.fail(messages.Lost(failure or died, template=True, loaded=loaded, sizes=self._sizes()))

    def _sizes(self) -> messages.Sizes:
        pools = self._pools
        return {name: (pool.size, pool.stage.depth, pool.stage.concurrency) for name, pool in pools.items()}

    # Moving work on.

    def pump(self) -> None:
        scheduler = self._scheduler
        while True:
            while scheduler.epoch <= self._epoch + 1 and (item := scheduler.pull()) is not None:
                if isinstance(item, Slice):
                    self._deliver(item)
                else:
                    self._tell(item)
            # Rings bound the rows that wait for the trainer; the pause bounds notices and log lines.
            self._dispatcher.dispatch(self.now, paused=self._trainer in self._loop.backed_up)
            if not scheduler.changed():
                break
        notices = scheduler.notices
        if notices and (len(notices) > _MAX_NOTICES or IndexRequest in map(type, notices)):
            self._tell(None)
        if (
            self._dispatcher.waiting
            and self._dispatcher.running == len(self._dispatcher.waiting)
            and not self._sent
        ):
            self._break_deadlock()
        self.awake = False

    def _deliver(self, piece: Slice) -> None:
        if not self._deliveries:  # buffers are full now, and a warning about them must precede the rows
            self._check_memory(time.monotonic())
        self._deliveries += 1
        self._sent.append((self._deliveries, piece))
        self._monitor.device += piece.rows
        self._send(
            messages.Deliver(
                self._generation, self._scheduler.take_notices(), self._deliveries, piece.piece()
            )
        )

    def _break_deadlock(self) -> None:
        """All that runs waits for memory. Prefetched work goes first; after that the budget is too small."""
        dispatcher = self._dispatcher
        if any(not worker.ready for worker in self._workers.by_cell.values()):
            return
        worker = min(
            dispatcher.waiting, key=lambda each: not (each.task and each.pool.stage.is_urgent(each.task))
        )
        dispatcher.grant(
            worker, urgent=True
        )  # the rings' share may have shrunk, with room left in the budget
        if not worker.needs_bytes:
            return
        if dispatcher.prefetch_off or not self._plan.settings.ordered:
            dispatcher.refuse(worker, self._ledger.used_bytes + worker.needs_bytes)
            return
        dispatcher.prefetch_off, allowed = True, dispatcher.allowed_bytes
        self.warn(f"Prefetching is off from here: the memory budget of {allowed:,} bytes has no room")
        self._scheduler.close()
        self._tell(messages.Lost(Failure(worker.pool.node.name, "the memory budget is too small")))
        dispatcher.dispatch(self.now)

    def deadline(self) -> float | None:
        """When `tick` is next due. An idle pipeline has no timer."""
        if self._dispatcher.running or any(map(_in_transit, self._workers.by_cell.values())):
            return self.due
        return None

    def tick(self, now: float) -> None:
        if now >= self._memory_due:
            self._check_memory(now)
        if now >= self._watched + _WATCH_EVERY_S:
            self._watched = now
            self._watchdog.check(self._workers.by_cell.values(), now, self._workers.dismiss)
            self._watchdog.check_output(self._dispatcher.pools, not self._sent, now)
            self._watchdog.check_template(self._workers.template_pid, self._workers.awaits_template(), now)
        if now >= self._sampled + self.tuning.interval_s:
            self._wake()
            began_s = time.process_time()
            self.tuning.sample(self.now, self._epoch)
            # With hundreds of ops a sample is slow, and no task is given out meanwhile.
            spent_s = time.process_time() - began_s
            self._sampled = now + spent_s / _SLOW_SAMPLE_SHARE * (spent_s > _SLOW_SAMPLE_S)
        if now >= self._trimmed + _TRIM_EVERY_S:
            self._trimmed = now
            self._ledger.trim_unused()
        self.due = min(
            self._sampled + self.tuning.interval_s, self._watched + _WATCH_EVERY_S, self._memory_due
        )

    def close(self) -> None:
        self.closed = True
        self._workers.close(at_once=True)
        self._loop.remove(self._trainer)
        self._took(self._deliveries, [])  # the trainer may hold these, and not have said so
        self._ledger.punch_unleased()
        self._dispatcher.images.close()
        for fd in self._files:
            os.close(fd)

"""One pipeline inside the supervisor: it answers the trainer, and joins the parts that do the rest."""

from __future__ import annotations

import os
import socket
import time
from collections import deque
from collections.abc import Sequence
from logging import WARNING
from typing import Any

from mdpipe._metrics.stats import Stats
from mdpipe._plan.cutting import Ask
from mdpipe._plan.errors import Failure
from mdpipe._plan.streams import Slice
from mdpipe._plan.work import Outcome
from mdpipe._runtime import messages
from mdpipe._runtime.crew import Crew
from mdpipe._runtime.dispatch import Dispatcher
from mdpipe._runtime.ledger import Extent
from mdpipe._runtime.loop import Loop
from mdpipe._runtime.pool import Worker
from mdpipe._runtime.sampler import Sampler
from mdpipe._runtime.tuning import Tuning
from mdpipe._runtime.watchdog import Watchdog
from mdpipe._transport.channel import Channel

_WATCH_EVERY_S = 0.1
_TRIM_EVERY_S = 1.5
_SPARE_SLOTS = 2  # being read, beside those that wait and those being written


def _in_transit(worker: Worker) -> bool:
    return not worker.ready or worker.leaving or worker.channel is None


class Pipeline:
    def __init__(self, loop: Loop, opened: messages.Open, fds: Sequence[int], trainer_pid: int) -> None:
        trainer_fd, template_fd, segment_fd, stack_fd = fds
        plan = opened.plan
        self.closed = False
        self.awake = True  # something happened since the last `pump`
        self.now = time.monotonic()
        self._loop = loop
        self._plan = plan
        self._files = segment_fd, stack_fd
        self._trainer = Channel(socket.socket(fileno=trainer_fd), messages.ALL, carries_fds=True)
        loop.add(self._trainer, self._on_trainer, self._wake)
        self._work = Dispatcher(loop, plan, segment_fd)
        self._flow, self._ledger = self._work.flow, self._work.ledger
        self._pools = {pool.node.name: pool for pool in self._work.pools}
        template = Channel(socket.socket(fileno=template_fd), messages.ALL)
        self._crew = Crew(loop, template, opened.template_pid, self._work.pools, self)
        self._crew.wake, self._work.let_go = self._wake, self._crew.let_go
        self._watchdog = Watchdog(plan.settings, segment_fd, stack_fd, self.warn)
        self._sampler = Sampler(plan.root, self._work.pools, segment_fd, trainer_pid)
        self.tuning = Tuning(plan.settings, self._work, self._sampler, self.resize, self._send)
        self._generation = 0
        self._epoch = 0  # the trainer's
        self._deliveries = 0
        self._sent: deque[tuple[int, Slice]] = deque()  # the device ring
        self._leases: dict[int, tuple[Extent, ...]] = {}
        self._broken: Any = None  # the fault that ended the pools; each new generation is told
        self._sampled = self._watched = self._trimmed = self.now
        self.due = self.now  # the next `tick` has nothing to do before then
        for name, (workers, depth) in opened.sizes.items():
            self.resize(name, workers, depth)

    def _wake(self) -> None:
        if not self.awake:
            self.awake = True
            self.now = time.monotonic()
            self._sampler.advance(self.now)

    def _send(self, message: Any) -> None:
        self._loop.post(self._trainer, message)

    def _tell(self, content: Any) -> None:
        notes, self._flow.notes = self._flow.notes, []
        self._send(messages.Event(self._generation, notes, content))

    def warn(self, text: str) -> None:
        self._send(messages.Log(WARNING, text))

    def relay(self, message: messages.Relayed) -> None:
        self._send(message)

    def fail(self, failure: Failure | messages.Lost) -> None:
        self._broken = failure
        self._flow.close()
        self._tell(failure)

    # The trainer's messages.

    def _on_trainer(self, message: Any) -> None:
        self._wake()
        kind = type(message)
        if kind is messages.Took:
            self._took(message.number, message.released)
        elif kind is messages.Call:
            self._send(messages.Reply(getattr(self, f"_call_{message.method}")(*message.arguments)))
        elif kind is messages.Supply:
            if message.generation == self._generation:
                self._flow.supply(message.place, message.items)
        elif kind is messages.Start:
            self._start(message)
        elif kind is messages.Ship:
            fd = self._trainer.fds.popleft()
            self._flow.close()
            if message.template_pid is not None:
                template = Channel(socket.socket(fileno=self._trainer.fds.popleft()), messages.ALL)
                self._crew.adopt(template, message.template_pid)
            self._crew.ship(fd)
            os.close(fd)
            self._crew.adjust()
        else:
            self.close()

    def _start(self, start: messages.Start) -> None:
        self._generation, self._epoch = start.generation, start.cursor.epoch
        self._flow.close()
        while self._sent:
            self._sent.popleft()[1].drop()
        self._sampler.device = 0
        if self._broken is not None:
            self._tell(self._broken)
            return
        for pool in self._work.pools:
            if pool.node.stateful and any(worker.chunks or worker.task for worker in pool.workers):
                self._crew.replace(pool)
        self._crew.adjust()
        self._flow.rewind(start.cursor, start.stop_epoch)

    def _took(self, number: int, released: list[int]) -> None:
        while self._sent and self._sent[0][0] <= number:
            taken, piece = self._sent.popleft()
            self._sampler.device -= piece.rows
            self._leases[taken] = piece.chunk.slots
            self._ledger.lease(piece.chunk.slots)
            piece.drop()
        for each in released:
            self._ledger.end_lease(self._leases.pop(each, ()), self._work.ring_bytes)

    def _call_end_epoch(self, epoch: int) -> None:
        self._sampled = self.now
        self.tuning.sample(self.now, epoch, epoch_end=True)
        self._epoch = epoch + 1

    def _call_retire(self) -> None:
        """The template and its workers go. The trainer sees them gone before it starts any work again."""
        self._flow.close()
        workers = list(self._crew.seated.values())
        self._crew.close(at_once=False)
        for worker in workers:
            worker.leaving = True
            self.on_exit(worker, "was retired")

    def _call_resize(self, name: str, workers: int | None, depth: int | None) -> None:
        self.resize(name, workers, depth)

    def _call_profile(self, on: bool) -> None:
        if self.tuning.profiled or self._deliveries > len(self._sent):
            self.tuning.sample(self.now, self._epoch, last=True)  # no window lies across a profile's edge
        self.tuning.profiled = on

    def _call_explain(self) -> str:
        return self.tuning.tuner.explain()

    def _call_stats(self) -> Stats:
        steps, wait_s, _ = self._sampler.trainer(self.now)
        ops = tuple(self.tuning.op_stats(pool) for pool in self._work.pools)
        return Stats(ops, os.getpid(), self._ledger.nbytes, self.tuning.tuner.bottleneck, steps, wait_s)

    def _call_finish(self) -> tuple[Stats, str, Any]:
        self.tuning.sample(self.now, self._epoch, last=True)
        result = self._call_stats(), self._call_explain(), self.tuning.finish()
        self._flow.close()
        self._crew.close(at_once=False)
        self._ledger.punch_unleased()
        return result

    def resize(self, name: str, workers: int | None, depth: int | None) -> None:
        self._wake()
        pool = self._pools[name]
        before = pool.size + pool.stage.depth
        pool.size, pool.stage.depth = workers or pool.size, depth or pool.stage.depth
        if pool.size + pool.stage.depth < before:
            self._ledger.shrink(pool.ring, pool.size + pool.stage.depth + _SPARE_SLOTS)
        else:
            pool.ring.shrink_to = None
        self._crew.adjust()

    # The workers' messages, and their deaths.

    def on_worker(self, worker: Worker, message: Any) -> None:
        if type(message) is messages.NeedSlot:
            self._work.ask(worker, message.size)
            return
        if type(message) is messages.Relayed:
            self.relay(message)
            return
        if type(message) is messages.Lost:  # an empty outcome follows
            if worker.task is not None and not worker.task.stream.abandoned:
                self.warn(f"The input of {worker.pool.node.name} was lost with a Ray node, and is made again")
                self._flow.close()
                self._tell(message)
            return
        self._work.finish(worker, message)
        if worker.number >= worker.pool.size:
            self._crew.adjust()

    def on_exit(self, worker: Worker, cause: str) -> None:
        task, node = self._work.clear(worker), worker.pool.node
        if task is not None:
            task.owner = None
        if worker.leaving:
            if task is not None:
                task.stream.put_back(task)
            return
        worker.pool.restarts += 1
        key, failure = self._watchdog.post_mortem(worker, task, cause)
        what = ("timed out" if worker.timed_out else cause) + (f" on row {failure.row}" if key else "")
        self.warn(f"A worker of {node.name} ({worker.label}) {what}; it is replaced, and its work redone")
        redo = task is None or task.stream.abandoned or self._watchdog.blame(worker, task, key, failure)
        if worker.pool.rewinds and (worker.chunks or task):
            self._flow.close()
            self._tell(messages.Lost(failure))
        if task is not None and (redo or task.stream.abandoned):
            task.stream.put_back(task)
        elif task is not None:
            task.stream.finish(task, Outcome([], 0, failure=failure), worker.number)

    def on_joined(self, joined: messages.Joined) -> None:
        self.tuning.join(*joined)

    def on_template_lost(self, failure: Failure | None, loaded: bool | None) -> None:
        self._work.running, self._work.waiting = 0, []
        died = Failure("The pipeline", "the process that starts its workers keeps dying")
        sizes = {name: (pool.size, pool.stage.depth) for name, pool in self._pools.items()}
        self.fail(messages.Lost(failure or died, template=True, loaded=loaded, sizes=sizes))

    # Moving work on.

    def pump(self) -> None:
        flow = self._flow
        while True:
            while flow.epoch <= self._epoch + 1 and (item := flow.pull()) is not None:
                if isinstance(item, Slice):
                    self._deliver(item)
                else:
                    self._tell(item)
            # Rings bound the rows that wait for the trainer. This bounds the notes and log lines.
            self._work.dispatch(self.now, paused=self._trainer in self._loop.backed_up)
            if not flow.changed():
                break
        if flow.notes and (len(flow.notes) > 256 or any(type(note) is Ask for _, note in flow.notes)):
            self._tell(None)
        if self._work.waiting and self._work.running == len(self._work.waiting) and not self._sent:
            self._break_deadlock()
        self.awake = False

    def _deliver(self, piece: Slice) -> None:
        self._deliveries += 1
        self._sent.append((self._deliveries, piece))
        self._sampler.device += piece.rows
        notes, self._flow.notes = self._flow.notes, []
        self._send(messages.Deliver(self._generation, notes, self._deliveries, piece.piece()))

    def _break_deadlock(self) -> None:
        """All that runs waits for memory. Prefetched work goes first; after that the budget is too small."""
        work = self._work
        if any(not worker.ready for worker in self._crew.seated.values()):
            return
        worker = min(work.waiting, key=lambda each: not (each.task and each.pool.stage.is_urgent(each.task)))
        if work.frugal or not self._plan.settings.ordered:
            work.refuse(worker, self._ledger.used_bytes + worker.needs_bytes)
            return
        work.frugal = True
        self.warn(
            f"Prefetching is off from here: the memory budget of {work.allowed_bytes:,} bytes has no room"
        )
        self._flow.close()
        self._tell(messages.Lost(Failure(worker.pool.node.name, "the memory budget is too small")))
        work.dispatch(self.now)

    def deadline(self) -> float | None:
        """When `tick` is next due. An idle pipeline has no timer."""
        if self._work.running or any(map(_in_transit, self._crew.seated.values())):
            return self.due
        return None

    def tick(self, now: float) -> None:
        if now >= self._watched + _WATCH_EVERY_S:
            self._watched = now
            self._watchdog.check(self._crew.seated.values(), now, self._crew.dismiss)
            self._watchdog.check_output(self._work.pools, not self._sent, now)
            self._watchdog.check_template(self._crew.template_pid, self._crew.awaits_template(), now)
        if now >= self._sampled + self.tuning.interval_s:
            self._wake()
            self._sampled = now
            self.tuning.sample(self.now, self._epoch)
        if now >= self._trimmed + _TRIM_EVERY_S:
            self._trimmed = now
            self._ledger.trim_unused()
        self.due = min(self._sampled + self.tuning.interval_s, self._watched + _WATCH_EVERY_S)

    def close(self) -> None:
        self.closed = True
        self._crew.close(at_once=True)
        self._loop.remove(self._trainer)
        self._took(self._deliveries, [])  # the trainer may hold these, and not have said so
        self._ledger.punch_unleased()
        for fd in self._files:
            os.close(fd)

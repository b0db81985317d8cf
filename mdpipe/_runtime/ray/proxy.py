"""One remote worker's stand-in: it takes tasks from the supervisor, and has an actor do them."""

from __future__ import annotations

import functools
import secrets
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from logging import WARNING
from typing import Any

from mdpipe._plan.errors import Failure, Fatal
from mdpipe._runtime import messages
from mdpipe._runtime.channel import Channel, Closed
from mdpipe._runtime.children import ONE_THREAD
from mdpipe._runtime.messages import RemoteChunk
from mdpipe._runtime.ray import actor, status
from mdpipe._runtime.ray.placement import with_readers
from mdpipe._runtime.ray.session import ACTORS_PER_CORE, RaySession, Shipment
from mdpipe._runtime.ray.wire import WireChunk
from mdpipe._schedule.task import PublishedChunk, TaskResult, TaskSpec
from mdpipe._shm import segment
from mdpipe._shm.mapping import Mappings
from mdpipe._shm.row_batch import Extent
from mdpipe._shm.segment import ROW_INDEX, ROW_KEY
from mdpipe._shm.writer import SlotWriter

_POLL_S = 0.05  # how often to check for a hang-up by the supervisor, and for the actor's current row
_UNPLACED_WARNING_S = 15.0
_TRIPS_KEPT = 256


@functools.cache
def _actor_class(ray: Any) -> Any:
    class MdpipeWorker:
        """Made in a function, so that it travels by value, and can say so on a node that lacks mdpipe."""

        def start(self, paths: list[str], variables: dict[str, str], *arguments: Any) -> Any:
            import os
            import sys

            sys.path += [path for path in paths if path not in sys.path]
            os.environ.update(variables)
            try:
                from mdpipe._runtime.ray.actor import Actor
            except ImportError as error:
                return f"the Ray node {os.uname().nodename} cannot import mdpipe ({error}); install it there"
            self._actor = Actor()
            return self._actor.start(*arguments)

        def do(self, *arguments: Any) -> Any:
            return self._actor.do(*arguments)

    options = {"num_cpus": 1 / ACTORS_PER_CORE, "scheduling_strategy": "SPREAD"}
    return ray.remote(enable_task_events=False, **options)(MdpipeWorker)


@functools.cache
def _mappings(segment_fd: int) -> Mappings:
    """One for all proxies: a slot is warm whichever of them filled it last."""
    return Mappings(segment_fd)


class Proxy:
    def __init__(
        self,
        session: RaySession,
        shipment: Shipment,
        spawn: messages.Spawn,
        fd: int,
        segment_fd: int,
        tell: Callable[[Any], None],
    ) -> None:
        self._session = session
        self._ray = session.ray
        self._shipment = shipment
        self._spawn = spawn
        self._node = shipment.plan.stages[spawn.stage]
        reader = dict(with_readers(shipment.plan.root))[self._node]
        self._stays_remote = reader is not None and reader.remote
        self._channel = Channel(socket.socket(fileno=fd), messages.ALL)
        self._mappings = _mappings(segment_fd)
        self._status = segment.open_status(segment_fd, spawn.cell)
        self._tell = tell
        self._actor: Any = None
        self._status_key = secrets.token_hex(8)
        self._watched = False
        self._slot_wait_s = 0.0
        self._trips_s: deque[float] = deque(maxlen=_TRIPS_KEPT)

    def serve(self) -> None:
        self._tell(messages.Spawned(self._spawn.cell, None))
        cause = "was stopped"
        deaths = () if self._ray is None else (self._ray.exceptions.RayError,)
        try:
            started = self._shipment.refusal or self._session.refusal or self._start()
            failure = Failure(self._node.name, started) if isinstance(started, str) else started.failure
            if isinstance(started, str):
                self._channel.send(messages.Ready())
            else:
                self._channel.send(
                    messages.Ready(started.place, "pid {1} on Ray node {0}".format(*started.place))
                )
            while True:
                spec = self._channel.receive()
                self._channel.send(self._do(spec) if failure is None else TaskResult([], 0, failure=failure))
        except Closed:
            pass
        except deaths as error:
            cause = f"was lost ({type(error).__name__})"
        if self._actor is not None:
            self._ray.kill(self._actor)
        if self._watched:
            self._copy_status()
            status.erase(self._status_key)
        self._channel.close()
        self._tell(messages.Exited(self._spawn.cell, 0, cause))

    def _start(self) -> actor.Started | str:
        self._session.recount()
        self._actor = _actor_class(self._ray).remote()
        setup = actor.setup(self._spawn, self._node.name, self._shipment.paths, self._status_key)
        refs = self._shipment.refs(self._ray)
        started: actor.Started | str = self._get(
            self._actor.start.remote(sys.path, ONE_THREAD, setup, *refs), starting=True
        )
        return started

    def _get(self, ref: Any, starting: bool = False) -> Any:
        warn_at = time.monotonic() + _UNPLACED_WARNING_S
        while not self._ray.wait([ref], timeout=_POLL_S)[0]:
            self._channel.poll()  # raises Closed if the task is no longer wanted
            if self._watched:
                self._copy_status()
            if starting and not self._spawn.worker and time.monotonic() > warn_at:
                starting = False
                free = self._ray.available_resources().get("CPU", 0)
                text = f"{self._node.name} waits for its first Ray actor; the cluster has {free:g} free CPUs"
                self._tell(messages.Log(WARNING, text))
        return self._ray.get(ref)

    def _copy_status(self) -> None:
        self._status[ROW_KEY], self._status[ROW_INDEX] = status.read(self._status_key)

    def _do(self, spec: TaskSpec) -> TaskResult:
        began, self._slot_wait_s = time.monotonic(), 0.0
        if self._watched:
            self._status[ROW_KEY] = 0
        self._watched = spec.row_by_row or self._shipment.plan.settings.row_timeout_s is not None
        bodies = {body for port in spec.inputs for body, *_ in port if type(body) is RemoteChunk}
        held = {body.number: self._session.held[body.number] for body in bodies}
        refs = list({ref for ref, _ in held.values()})
        places = {number: (refs.index(ref), index) for number, (ref, index) in held.items()}
        try:
            if self._stays_remote:
                result = self._keep(*self._actor.do.options(num_returns=2).remote(spec, places, *refs))
            else:
                result = self._unload(spec, *self._get(self._actor.do.remote(spec, places, *refs)))
        except self._ray.exceptions.ObjectLostError:
            if not refs:
                raise
            self._channel.send(messages.Lost(Failure(self._node.name, "its input was lost with a Ray node")))
            return TaskResult([], 0)
        self._session.recount()
        return self._with_trip(result, time.monotonic() - began - self._slot_wait_s)

    def _with_trip(self, result: TaskResult, busy_s: float) -> TaskResult:
        """The round trip keeps the worker from its next task, so the tuner must count it as busy time.

        Any time beyond the quickest recent trip is queueing, which more actors would only add to.
        """
        self._trips_s.append(trip_s := max(0.0, busy_s - result.busy_s))
        queued_s = trip_s - min(self._trips_s)
        return result._replace(busy_s=busy_s, delay_s=(result.delay_s or 0.0) + queued_s)

    def _keep(self, result_ref: Any, chunks_ref: Any) -> TaskResult:
        """Leave the chunks in the object store, for the remote op that reads them."""
        result: TaskResult = self._get(result_ref)
        chunks: list[PublishedChunk] = []
        for index, (rows, nbytes, _, _) in enumerate(result.chunks):
            number = next(self._session.numbers)
            self._session.held[number] = chunks_ref, index
            chunks.append((rows, nbytes, (), RemoteChunk(number)))
        return result._replace(chunks=chunks)

    def _unload(self, spec: TaskSpec, result: TaskResult, packed: list[WireChunk]) -> TaskResult:
        writer = SlotWriter(self._mappings.writable, spec.slot, self._ask)
        try:
            chunks = [chunk.unload(writer) for chunk in packed]
        except (Fatal, OSError) as error:
            return TaskResult([], 0, failure=Failure(self._node.name, str(error), epoch=spec.pass_id[0]))
        return result._replace(chunks=chunks, written_bytes=writer.written_bytes)

    def _ask(self, size: int) -> Extent:
        began = time.monotonic()
        self._channel.send(messages.NeedSlot(size))
        granted: messages.Granted = self._channel.receive()
        self._slot_wait_s += time.monotonic() - began
        if granted.extent is None:
            raise Fatal(granted.refusal)
        return granted.extent

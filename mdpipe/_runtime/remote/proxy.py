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

from mdpipe._ops.job import Fatal
from mdpipe._plan.errors import Failure
from mdpipe._plan.work import Held, Outcome, Work
from mdpipe._runtime import launch, messages
from mdpipe._runtime.remote import actor, board
from mdpipe._runtime.remote.cluster import Cluster, Shipment
from mdpipe._transport import segment
from mdpipe._transport.block import Extent
from mdpipe._transport.channel import Channel, Closed
from mdpipe._transport.mapping import Mappings
from mdpipe._transport.parcel import Parcel
from mdpipe._transport.writer import SlotWriter

_LOOK_UP_S = 0.05  # while an actor works: whether the supervisor has hung up, and which row it is on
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
                from mdpipe._runtime.remote.actor import Actor
            except ImportError as error:
                return f"the Ray node {os.uname().nodename} cannot import mdpipe ({error}); install it there"
            self._actor = Actor()
            return self._actor.start(*arguments)

        def do(self, *arguments: Any) -> Any:
            return self._actor.do(*arguments)

    options = {"num_cpus": 1 / messages.ACTORS_PER_CORE, "scheduling_strategy": "SPREAD"}
    return ray.remote(enable_task_events=False, **options)(MdpipeWorker)


@functools.cache
def _mappings(segment_fd: int) -> Mappings:
    """One for all proxies: a slot is warm whichever of them filled it last."""
    return Mappings(segment_fd)


class Proxy:
    def __init__(
        self,
        cluster: Cluster,
        shipment: Shipment,
        spawn: messages.Spawn,
        fd: int,
        segment_fd: int,
        tell: Callable[[Any], None],
    ) -> None:
        self._cluster = cluster
        self._ray = cluster.ray
        self._shipment = shipment
        self._spawn = spawn
        self._node = shipment.plan.stages[spawn.stage]
        self._channel = Channel(socket.socket(fileno=fd), messages.ALL)
        self._mappings = _mappings(segment_fd)
        self._seat = segment.open_seat(segment_fd, spawn.seat)
        self._tell = tell
        self._actor: Any = None
        self._board_key = secrets.token_hex(8)
        self._watched = False
        self._slot_wait_s = 0.0
        self._trips_s: deque[float] = deque(maxlen=_TRIPS_KEPT)

    def serve(self) -> None:
        self._tell(messages.Spawned(self._spawn.seat, None))
        cause = "was stopped"
        deaths = () if self._ray is None else (self._ray.exceptions.RayError,)
        try:
            started = self._shipment.refusal or self._cluster.refusal or self._start()
            failure = Failure(self._node.name, started) if isinstance(started, str) else started.failure
            self._channel.send(messages.Ready(None if isinstance(started, str) else started.place))
            while True:
                work = self._channel.receive()
                self._channel.send(self._do(work) if failure is None else Outcome([], 0, failure=failure))
        except Closed:
            pass
        except deaths as error:
            cause = f"was lost ({type(error).__name__})"
        if self._actor is not None:
            self._ray.kill(self._actor)
        if self._watched:
            self._copy_seat()
            board.erase(self._board_key)
        self._channel.close()
        self._tell(messages.Exited(self._spawn.seat, 0, cause))

    def _start(self) -> actor.Started | str:
        self._cluster.recount()
        self._actor = _actor_class(self._ray).remote()
        setup = actor.setup(self._spawn, self._node.name, self._shipment.paths, self._board_key)
        refs = self._shipment.refs(self._ray)
        started: actor.Started | str = self._get(
            self._actor.start.remote(sys.path, launch.ONE_THREAD, setup, *refs), starting=True
        )
        return started

    def _get(self, ref: Any, starting: bool = False) -> Any:
        warn_at = time.monotonic() + _UNPLACED_WARNING_S
        while not self._ray.wait([ref], timeout=_LOOK_UP_S)[0]:
            self._channel.poll()  # raises Closed if the task is no longer wanted
            if self._watched:
                self._copy_seat()
            if starting and not self._spawn.worker and time.monotonic() > warn_at:
                starting = False
                free = self._ray.available_resources().get("CPU", 0)
                text = f"{self._node.name} waits for its first Ray actor; the cluster has {free:g} free CPUs"
                self._tell(messages.Log(WARNING, text))
        return self._ray.get(ref)

    def _copy_seat(self) -> None:
        self._seat[0], self._seat[1] = board.read(self._board_key)

    def _do(self, work: Work) -> Outcome:
        began, self._slot_wait_s = time.monotonic(), 0.0
        if self._watched:
            self._seat[0] = 0
        self._watched = work.careful or self._shipment.plan.settings.row_timeout_s is not None
        bodies = {piece[0] for port in work.inputs for piece in port if type(piece[0]) is Held}
        held = {body.number: self._cluster.held[body.number] for body in bodies}
        refs = list({ref for ref, _ in held.values()})
        places = {number: (refs.index(ref), index) for number, (ref, index) in held.items()}
        try:
            if self._node.stays_remote:
                outcome = self._keep(*self._actor.do.options(num_returns=2).remote(work, places, *refs))
            else:
                outcome = self._unload(work, *self._get(self._actor.do.remote(work, places, *refs)))
        except self._ray.exceptions.ObjectLostError:
            if not refs:
                raise
            self._channel.send(messages.Lost(Failure(self._node.name, "its input was lost with a Ray node")))
            return Outcome([], 0)
        self._cluster.recount()
        return self._with_trip(outcome, time.monotonic() - began - self._slot_wait_s)

    def _with_trip(self, outcome: Outcome, busy_s: float) -> Outcome:
        """The way there and back keeps the worker from its next task, so the tuner must count it.

        What it takes beyond the quickest recent trip is queueing, which more actors would only add to.
        """
        self._trips_s.append(trip_s := max(0.0, busy_s - outcome.busy_s))
        queued_s = trip_s - min(self._trips_s)
        return outcome._replace(busy_s=busy_s, delay_s=(outcome.delay_s or 0.0) + queued_s)

    def _keep(self, outcome_ref: Any, parcels_ref: Any) -> Outcome:
        outcome: Outcome = self._get(outcome_ref)
        chunks: list[Any] = []
        for index, (rows, nbytes, _, _) in enumerate(outcome.chunks):
            number = next(self._cluster.numbers)
            self._cluster.held[number] = parcels_ref, index
            chunks.append((rows, nbytes, (), Held(number)))
        return outcome._replace(chunks=chunks)

    def _unload(self, work: Work, outcome: Outcome, parcels: list[Parcel]) -> Outcome:
        writer = SlotWriter(self._mappings.writable, work.slot, self._ask)
        try:
            chunks = [parcel.unload(writer) for parcel in parcels]
        except (Fatal, OSError) as error:
            return Outcome([], 0, failure=Failure(self._node.name, str(error), epoch=work.pass_id[0]))
        return outcome._replace(chunks=chunks, written_bytes=writer.written_bytes)

    def _ask(self, size: int) -> Extent:
        began = time.monotonic()
        self._channel.send(messages.NeedSlot(size))
        granted: messages.Granted = self._channel.receive()
        self._slot_wait_s += time.monotonic() - began
        if granted.extent is None:
            raise Fatal(granted.refusal)
        return granted.extent

"""The template's end of its gateway."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mdpipe._ops.op import Op
from mdpipe._plan.plan import Plan
from mdpipe._runtime import channel, messages
from mdpipe._runtime.channel import Channel
from mdpipe._runtime.children import Child
from mdpipe._runtime.cluster import ClusterLink
from mdpipe._runtime.shipping import packing
from mdpipe._runtime.shipping.state import Snapshot


class ShipRemote(NamedTuple):
    """With two descriptors of pickled ops, unless there is a refusal."""

    plan: Plan
    paths: dict[int, str]  # by source: a file that every node must see
    refusal: str


def gateway_channel(end: socket.socket, carries_fds: bool = False) -> Channel:
    return Channel(end, (*messages.ALL, ShipRemote), carries_fds)


class GatewayLink(ClusterLink):
    """The gateway is in the template's process group, so they end together, and Ray then ends the actors."""

    def __init__(self, segment_fd: int) -> None:
        self.socket, theirs = channel.pair()
        with theirs:
            fds = [theirs.fileno(), segment_fd]
            self._child = Child.spawn("mdpipe._runtime.ray.gateway", fds, fds, own_session=False)
        self._channel = gateway_channel(self.socket)

    def ship(self, plan: Plan, ops: Sequence[Op], snapshot: Snapshot | None) -> None:
        """Ops without user code are packed apart. Their arrays never change, so actors can share them."""
        nodes = [node for node in plan.root.walk() if node.remote and node.stage >= 0]

        def pack(users: bool) -> packing.PackedOps:
            chosen = {node.stage for node in nodes if bool(ops[node.stage].user_code()) == users}
            packed = packing.pack(
                plan, [op if at in chosen else None for at, op in enumerate(ops)], remote=True
            )
            packed.add_snapshot(snapshot if users else None)
            return packed

        try:
            packs, refusal = [pack(users=False), pack(users=True)], ""
        except packing.CannotShip as error:
            packs = []
            refusal = (
                f"it cannot be pickled to go to the Ray cluster ({error}); make the object in worker_init"
            )
        files = {node.stage: _first_file(ops[node.stage]) for node in nodes if not node.inputs}
        paths = {stage: path for stage, path in files.items() if path and os.path.exists(path)}
        self._channel.send(ShipRemote(plan, paths, refusal), [each.fd for each in packs])

    def send(self, message: Any, fds: Sequence[int]) -> None:
        self._channel.send(message, fds)

    def relay(self, send: Callable[[Any], None]) -> None:
        pending = self._channel.poll()
        while pending:
            send(pending.popleft())


def _first_file(source: Op) -> str | None:
    try:
        return source.locate(0, 0)
    except IndexError:  # it has no rows
        return None

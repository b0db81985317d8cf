"""The template's end of its gateway. It does nothing for a pipeline with no remote op."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from mdpipe._ops.op import Op
from mdpipe._plan.graph import Plan
from mdpipe._plan.work import Held
from mdpipe._runtime import messages, shipping
from mdpipe._runtime.children import Child
from mdpipe._runtime.state import Snapshot
from mdpipe._transport import channel
from mdpipe._transport.channel import Channel


class GatewayLink:
    """The gateway is in the template's process group, so they end together, and Ray then ends the actors."""

    def __init__(self, segment_fd: int) -> None:
        self.sockets: list[socket.socket] = []  # to wait on, and to close in a worker
        self._segment_fd = segment_fd
        self._channel: Channel | None = None
        self._remote: set[int] = set()

    def _open(self) -> Channel:
        if self._channel is None:
            ours, theirs = channel.pair()
            with theirs:
                fds = [theirs.fileno(), self._segment_fd]
                self._child = Child.spawn("mdpipe._runtime.remote.gateway", fds, fds, own_session=False)
            self._channel, self.sockets = Channel(ours, messages.ALL), [ours]
        return self._channel

    def ship(self, plan: Plan, ops: Sequence[Op], snapshot: Snapshot | None) -> None:
        """Ops without user code go apart: a node's actors can share their arrays, which nothing edits."""
        nodes = [node for node in plan.root.walk() if node.remote and node.name]
        if not nodes:
            return
        gateway, self._remote, refusal = self._open(), {node.stage for node in nodes}, ""
        try:
            packs = [self._pack(plan, ops, users, snapshot if users else None) for users in (False, True)]
        except shipping.CannotShip as error:
            packs = []
            refusal = (
                f"it cannot be pickled to go to the Ray cluster ({error}); make the object in worker_init"
            )
        files = {node.stage: ops[node.stage].locate(0, 0) for node in nodes if node.count and not node.inputs}
        paths = {stage: path for stage, path in files.items() if path and os.path.exists(path)}
        gateway.send(messages.ShipRemote(plan, paths, refusal), [pack.fd for pack in packs])

    def _pack(self, plan: Plan, ops: Sequence[Op], users: bool, snapshot: Snapshot | None) -> shipping.Packed:
        chosen = {stage for stage in self._remote if bool(ops[stage].user_code()) == users}
        ours = [op if stage in chosen else None for stage, op in enumerate(ops)]
        packed = shipping.pack(plan, ours, remote=True)
        packed.add_snapshot(snapshot)
        return packed

    def take(self, message: Any, fds: deque[int]) -> bool:
        """Pass on one of the supervisor's messages, if it is the gateway's."""
        if type(message) is Held:
            self._open().send(message)
        elif type(message) is messages.Spawn and message.stage in self._remote:
            self._open().send(message, [fds[0]])
            os.close(fds.popleft())
        else:
            return False
        return True

    def relay(self, send: Callable[[Any], None]) -> None:
        """A gateway that has died raises Closed, which ends the template: the trainer replaces both."""
        pending = self._channel.poll() if self._channel is not None else deque()
        while pending:
            send(pending.popleft())

"""All that the local code knows of workers on other machines."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from mdpipe._plan.plan import Plan
from mdpipe._runtime.shipping.state import Snapshot


class Cluster(ABC):
    """Where some ops run. It travels in the plan, so it holds plain data and imports little."""

    name: ClassVar[str]
    workers_name: ClassVar[str]  # what its workers are called

    @abstractmethod
    def place(self, plan: Plan, ops: list[Any], others: Sequence[Cluster]) -> tuple[Plan, list[Any]]:
        """In the trainer: the plan as it will run, and its ops. `others` are those of the other nodes."""

    @abstractmethod
    def connect(self, segment_fd: int) -> ClusterLink:
        """In the template."""


class ClusterLink(ABC):
    """Stands in for the template where a worker is remote. To the supervisor, that worker is as any other."""

    socket: socket.socket  # readable when there is something to `relay`

    @abstractmethod
    def ship(self, plan: Plan, ops: Sequence[Any], snapshot: Snapshot | None) -> None: ...

    @abstractmethod
    def send(self, message: Any, fds: Sequence[int]) -> None:
        """Pass on a `Spawn` of a remote op, or a `RemoteChunk`."""

    @abstractmethod
    def relay(self, send: Callable[[Any], None]) -> None:
        """Pass on what has come from the cluster. Raises Closed if the link has died."""

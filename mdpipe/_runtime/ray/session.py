"""The gateway's connection to Ray, and what it keeps there."""

from __future__ import annotations

import itertools
import json
import logging
import math
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mdpipe._runtime import messages, ranks
from mdpipe._runtime.ray.link import ShipRemote

ACTORS_PER_CORE = 16  # each reserves this part of a CPU, so that waiting ops can outnumber the cores
_REACH_S = 5.0
_JOIN_S = 20.0
_RECOUNT_S = 2.0


class Shipment:
    """The ops of one `ShipRemote`. They enter the object store when the first actor needs them."""

    def __init__(self, message: ShipRemote, fds: Sequence[int]) -> None:
        self.plan, self.paths, self.refusal = message
        self._packs = [np.frombuffer(mmap.mmap(fd, 0, prot=mmap.PROT_READ), np.uint8) for fd in fds]
        self._refs: list[Any] = []
        self._lock = threading.Lock()

    def refs(self, ray: Any) -> list[Any]:
        with self._lock:
            if self._packs:
                self._refs, self._packs = [ray.put(pack) for pack in self._packs], []
            return self._refs


class RaySession:
    def __init__(self, address: str, runtime_env: str, tell: Callable[[Any], None]) -> None:
        self.ray: Any = None
        self.refusal = ""
        self.held: dict[int, tuple[Any, int]] = {}  # by number: an ObjectRef, and the chunk's index in it
        self.numbers = itertools.count()
        self._address = address
        self._tell = tell
        self._counted = -math.inf
        self._cores: float | None = None
        done: list[str] = []
        # Ray retries for minutes, and cannot be interrupted.
        thread = threading.Thread(target=lambda: done.append(self._connect(runtime_env)), daemon=True)
        thread.start()
        thread.join(_REACH_S + _JOIN_S)
        self.refusal = done[0] if done else self._unreachable(f"Ray did not answer in {_JOIN_S:g} s")

    def _unreachable(self, cause: object) -> str:
        if self._address == "auto":
            return (
                f"no Ray cluster can be reached ({cause}); start one with `ray start --head` or ray.init(), "
                "or give distribute() an address"
            )
        return (
            f"the Ray cluster at {self._address} cannot be reached ({cause}); check the address, and that "
            "this machine has joined it with `ray start --address`"
        )

    def _connect(self, runtime_env: str) -> str:
        try:
            if self._address != "auto":
                host, _, port = self._address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _REACH_S).close()
            import ray

            ray.init(self._address, logging_level=logging.ERROR, runtime_env=json.loads(runtime_env) or None)
        except Exception as error:
            return self._unreachable(f"{type(error).__name__}: {error}")
        self.ray = ray
        return ""

    def recount(self) -> None:
        """Tell the tuner of nodes that came or went. Every rank has an equal share."""
        if time.monotonic() < self._counted + _RECOUNT_S:
            return
        self._counted, launch = time.monotonic(), ranks.detect()
        cores = self.ray.cluster_resources().get("CPU", 0.0) / (launch.world_size if launch else 1)
        if cores != self._cores:
            self._cores = cores
            self._tell(messages.ClusterSize(cores, int(cores * ACTORS_PER_CORE), os.getpid()))

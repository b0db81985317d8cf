"""A worker on a Ray node. It runs the same jobs as a local one, and packs its results as parcels."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import time
from dataclasses import replace
from typing import Any, NamedTuple

from mdpipe._ops.fused import FusedRunner
from mdpipe._ops.job import Host, describe
from mdpipe._plan.errors import Failure
from mdpipe._plan.placement import fused_into
from mdpipe._plan.work import Held, Outcome, Work
from mdpipe._runtime import messages, processes, template
from mdpipe._runtime.loading import Package
from mdpipe._runtime.log import logger
from mdpipe._runtime.remote.board import NotedSeat
from mdpipe._runtime.restoring import Restorer
from mdpipe._runtime.stopwatch import Stopwatch
from mdpipe._transport.arrow import Memory
from mdpipe._transport.parcel import Packer, Parcel

_HEAP_ARRAY_BYTES = 32 << 20  # the most that glibc allows: results are made on the heap, and reuse its pages
_KEPT_HEAP_BYTES = 128 << 20


class Started(NamedTuple):
    place: tuple[str, int]  # the node's address, and the pid there
    failure: Failure | None


@functools.cache
def _version() -> str:
    try:
        return importlib.metadata.version("mdpipe")
    except importlib.metadata.PackageNotFoundError:
        return ""


def setup(spawn: messages.Spawn, name: str, paths: dict[int, str], board_key: str) -> tuple[Any, ...]:
    """Plain values, which a node can load before it has imported mdpipe."""
    return _version(), tuple(spawn), name, paths, board_key


class Actor:
    def start(self, setup: tuple[Any, ...], shared: Memory, users: Memory) -> Started:
        import ray

        address = ray.util.get_node_ip_address()
        self._where = f"the Ray node {os.uname().nodename} ({address})"
        version, spawn, name, paths, board_key = setup
        if version and _version() not in ("", version):
            cause = f"{self._where} has mdpipe {_version()}, and the trainer {version}; install the same one"
            return Started((address, os.getpid()), Failure(name, cause))
        try:
            failure = self._load(messages.Spawn(*spawn), paths, board_key, shared, users)
        except BaseException as error:
            failure = describe(name, error)
        return Started((address, os.getpid()), self._placed(failure))

    def _load(
        self, spawn: messages.Spawn, paths: dict[int, str], board_key: str, shared: Memory, users: Memory
    ) -> Failure | None:
        template.keep_heap_warm(_HEAP_ARRAY_BYTES, _KEPT_HEAP_BYTES)
        processes.loading = True
        package = Package(users.copy().data)
        if (snapshot := package.snapshot()) is not None:
            Restorer(logger.warning, remote=True).restore(snapshot)
        plan, ours = Package(shared.data).ops()
        theirs = package.ops()[1]
        processes.loading = False
        ops = [other if op is None else op for op, other in zip(ours, theirs)]
        self._node = plan.stages[spawn.stage]
        for node in (*fused_into(self._node), self._node):
            path = paths.get(node.stage)
            if path is not None and not os.path.exists(path):
                cause = f"{self._where} cannot see {path}; every node needs the data at the trainer's path"
                return Failure(node.name, cause)
            try:
                ops[node.stage].prepare()
                template.use_one_thread()
                ops[node.stage].start(spawn.worker, spawn.pool_size)
            except BaseException as error:
                return describe(node.name, error)
        self._timeout_s = plan.settings.row_timeout_s
        self._seat = NotedSeat(board_key)
        self._plain = FusedRunner(Host(plan, ops, [0, 0]))
        self._watched = FusedRunner(Host(plan, ops, self._seat))
        self._stopwatch = Stopwatch()
        return None

    def _placed(self, failure: Failure | None) -> Failure | None:
        """Say where, for the faults that may be one node's alone."""
        kind = failure and failure.cause.partition(":")[0]
        if failure is None or kind not in ("ModuleNotFoundError", "ImportError", "FileNotFoundError"):
            return failure
        advice = "" if kind == "FileNotFoundError" else "; install it there, or name it in Ray's runtime_env"
        return replace(failure, cause=f"{failure.cause}, on {self._where}{advice}")

    def do(
        self, work: Work, places: dict[int, tuple[int, int]], *inputs: list[Parcel]
    ) -> tuple[Outcome, list[Parcel]]:
        """`places` says where among the inputs each held chunk is."""

        def open_body(body: Held) -> Any:
            which, index = places[body.number]
            return inputs[which][index].open()

        self._stopwatch.start()
        watched = work.careful or self._timeout_s is not None
        self._seat.note_from = 0 if work.careful else time.monotonic() + (self._timeout_s or 0) / 4
        packer = Packer()
        job = (self._watched if watched else self._plain).run(self._node, work, packer.allocate, open_body)
        try:
            parcels = packer.pack(job.blocks)
        except MemoryError as error:
            return Outcome([], 0, failure=job.describe(error, job.blocks[0].keys()[0].tolist())), []
        chunks = [(parcel.rows, parcel.nbytes, (), None) for parcel in parcels]
        outcome = job.outcome(chunks, *self._stopwatch.stop())
        return outcome._replace(failure=self._placed(outcome.failure)), parcels

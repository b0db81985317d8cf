"""A worker on a Ray node. It runs the same tasks as a local one, and packs its results for the network."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import time
from dataclasses import replace
from typing import Any, NamedTuple

from mdpipe._ops.context import Host, describe
from mdpipe._plan.errors import Failure
from mdpipe._runtime import messages, processes
from mdpipe._runtime.log import logger
from mdpipe._runtime.messages import RemoteChunk
from mdpipe._runtime.ray.fused import FusedRunner
from mdpipe._runtime.ray.status import StoredStatus
from mdpipe._runtime.ray.wire import Packer, WireChunk
from mdpipe._runtime.shipping.loading import Package
from mdpipe._runtime.shipping.restoring import Restorer
from mdpipe._runtime.stopwatch import Stopwatch
from mdpipe._schedule.task import TaskResult, TaskSpec
from mdpipe._shm.arrow import Memory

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


def setup(spawn: messages.Spawn, name: str, paths: dict[int, str], status_key: str) -> tuple[Any, ...]:
    """Plain values, which a node can load before it has imported mdpipe."""
    return _version(), tuple(spawn), name, paths, status_key


class Actor:
    def start(self, setup: tuple[Any, ...], shared: Memory, users: Memory) -> Started:
        import ray

        address = ray.util.get_node_ip_address()
        self._where = f"the Ray node {os.uname().nodename} ({address})"
        version, spawn, name, paths, status_key = setup
        if version and _version() not in ("", version):
            cause = f"{self._where} has mdpipe {_version()}, and the trainer {version}; install the same one"
            return Started((address, os.getpid()), Failure(name, cause))
        try:
            failure = self._load(messages.Spawn(*spawn), paths, status_key, shared, users)
        except BaseException as error:
            failure = describe(name, error)
        return Started((address, os.getpid()), self._with_node(failure))

    def _load(
        self, spawn: messages.Spawn, paths: dict[int, str], status_key: str, shared: Memory, users: Memory
    ) -> Failure | None:
        processes.keep_heap_warm(_HEAP_ARRAY_BYTES, _KEPT_HEAP_BYTES)
        processes.loading = True
        package = Package(users.copy().data)
        if (snapshot := package.snapshot()) is not None:
            Restorer(logger.warning, remote=True).restore(snapshot)
        plan, ours = Package(shared.data).ops()
        theirs = package.ops()[1]
        processes.loading = False
        ops = [other if op is None else op for op, other in zip(ours, theirs)]
        self._node = plan.stages[spawn.stage]
        for node in (*self._node.includes, self._node):
            path = paths.get(node.stage)
            if path is not None and not os.path.exists(path):
                cause = f"{self._where} cannot see {path}; every node needs the data at the trainer's path"
                return Failure(node.name, cause)
            try:
                ops[node.stage].prepare()
                processes.use_one_thread()
                ops[node.stage].start(spawn.worker, spawn.pool_size)
            except BaseException as error:
                return describe(node.name, error)
        self._timeout_s = plan.settings.row_timeout_s
        self._status = StoredStatus(status_key)
        self._plain = FusedRunner(Host(plan, ops, [0, 0]))
        self._watched = FusedRunner(Host(plan, ops, self._status))
        self._stopwatch = Stopwatch()
        return None

    def _with_node(self, failure: Failure | None) -> Failure | None:
        """Name this node in an error that other nodes may not have."""
        kind = failure and failure.cause.partition(":")[0]
        if failure is None or kind not in ("ModuleNotFoundError", "ImportError", "FileNotFoundError"):
            return failure
        advice = "" if kind == "FileNotFoundError" else "; install it there, or name it in Ray's runtime_env"
        return replace(failure, cause=f"{failure.cause}, on {self._where}{advice}")

    def do(
        self, spec: TaskSpec, places: dict[int, tuple[int, int]], *inputs: list[WireChunk]
    ) -> tuple[TaskResult, list[WireChunk]]:
        """`places` gives for each `RemoteChunk`'s number the input that holds it, and its index there."""

        def open_body(body: RemoteChunk) -> Any:
            which, index = places[body.number]
            return inputs[which][index].open()

        self._stopwatch.start()
        watched = spec.row_by_row or self._timeout_s is not None
        self._status.store_from = 0 if spec.row_by_row else time.monotonic() + (self._timeout_s or 0) / 4
        packer = Packer()
        task = (self._watched if watched else self._plain).run(self._node, spec, packer.allocate, open_body)
        try:
            packed = packer.pack(task.row_batches)
        except MemoryError as error:
            return TaskResult([], 0, failure=task.describe(error, task.row_batches[0].keys()[0].tolist())), []
        chunks = [(chunk.rows, chunk.nbytes, (), None) for chunk in packed]
        result = task.result(chunks, *self._stopwatch.stop())
        return result._replace(failure=self._with_node(result.failure)), packed

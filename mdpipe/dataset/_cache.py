"""`cache()`: where it may stand in a graph, and what it does to a plan's ops when the pipeline starts."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from mdpipe._kernels import compile_chain, flatten, is_builtin
from mdpipe._ops.batched_map import BatchedMapOp
from mdpipe._ops.batching import BatchOp
from mdpipe._ops.counting import ConcatOp, EditOp, RepeatOp, SkipOp, TakeOp
from mdpipe._ops.filter import FilterOp
from mdpipe._ops.indexed_source import IndexedOp
from mdpipe._ops.map import MapOp
from mdpipe._ops.mix import MixOp
from mdpipe._ops.pack import PackOp
from mdpipe._ops.shuffle import ShuffleOp
from mdpipe._ops.split_source import SplitReaderOp
from mdpipe._ops.subset import SubsetOp
from mdpipe._ops.zip import ZipOp
from mdpipe._plan.plan import Plan, PlanNode
from mdpipe._readers.files import absolute
from mdpipe._runtime import limits
from mdpipe._tune.advice import MEMORY_SHARE
from mdpipe._util.checks import check_bool, check_int
from mdpipe.dataset import _display
from mdpipe.dataset._graph import Node

if TYPE_CHECKING:
    from mdpipe._ops.cache import Identity
    from mdpipe._store.file import MemoryFile

_MOVE_ROWS = (TakeOp, SkipOp, RepeatOp, ShuffleOp, SubsetOp)  # they choose and order rows, and change none
_MAX_OPS = 250  # a row's fate is one byte


@dataclass(eq=False)
class CacheRequest:
    """The arguments of one `cache()`, and the rows that it keeps in memory from one iterator to the next."""

    folder: str | None
    max_bytes: int | None
    size: int = field(default=0, init=False)  # the rows of its source, once it has run
    _kept: tuple[int, MemoryFile, Identity] | None = field(default=None, init=False)

    def __reduce__(self) -> Any:
        return CacheRequest, (self.folder, self.max_bytes)

    def arguments(self) -> dict[str, Any]:
        return {name: value for name in ("folder", "max_bytes") if (value := getattr(self, name)) is not None}

    def kept(self, portable: bool) -> tuple[MemoryFile, Identity]:
        from mdpipe._ops.cache import Identity
        from mdpipe._store.file import MemoryFile

        if self._kept is None or self._kept[0] != os.getpid():
            self._kept = os.getpid(), MemoryFile(0, portable), Identity()
        return self._kept[1:]

    def usage(self) -> tuple[int, int]:
        """The rows that it holds, and their bytes."""
        from mdpipe._store.folder import FolderFile
        from mdpipe._store.rows import RowStore

        if self._kept is None:
            return 0, 0
        file: Any = self._kept[1]
        if self.folder is not None and (name := file.stand_in()):
            if not os.path.exists(path := os.path.join(self.folder, name)):
                return 0, 0
            file = FolderFile(path, None, "")
        return RowStore(file, self.size).count(), file.used_bytes()


def cached(node: Node, folder: Any, max_bytes: Any) -> Node:
    if folder is not None:
        if isinstance(folder, str) and "://" in folder:
            raise ValueError("a cache's folder must be on this machine, and not a URL")
        folder = absolute("folder", folder)
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise ValueError(f"folder must be a folder, and {folder} is not one")
    return _placed(node, folder, None if max_bytes is None else check_int("max_bytes", max_bytes, 0, 2**62))


def _only_arranges(node: Node) -> bool:
    """Whether it only chooses, orders or joins rows. That is cheap, and differs from epoch to epoch."""
    if isinstance(op := node.op, BatchOp):
        return not op.collator.function
    return isinstance(op, (*_MOVE_ROWS, ConcatOp, MixOp, ZipOp, PackOp))


def _placed(node: Node, folder: str | None, max_bytes: int | None) -> Node:
    """On the last op that changes rows. Several inputs each get their own, and share the bytes."""
    if _only_arranges(node) or (isinstance(node.op, EditOp) and _joins_rows(node)):
        share = max_bytes and max_bytes // len(node.inputs)
        return replace(node, inputs=tuple(_placed(child, folder, share) for child in node.inputs))
    nodes = list(node.walk())
    if len(nodes) > _MAX_OPS:
        raise ValueError(f"cache() can follow at most {_MAX_OPS} ops")
    for each in reversed(nodes):
        if objection := _objection(each):
            raise ValueError(objection(f"{each.label}({_display.caption(replace(each, cache=None))})"))
    return replace(node, cache=CacheRequest(folder, max_bytes))


def _joins_rows(node: Node) -> bool:
    return any(_only_arranges(each) and not isinstance(each.op, _MOVE_ROWS) for each in node.walk())


def _objection(node: Node) -> Callable[[str], str] | None:
    """Why no cache can follow this op, given its name."""
    op = node.op
    if node.cache is not None:
        return "{} has a cache already, and one cache() cannot follow another; keep one".format
    if isinstance(op, MapOp | BatchedMapOp):
        if op.stateful:
            return "{} is stateful, so it must see every row. Put cache() before it".format
        for each in flatten(op.operations):
            if is_builtin(each) and compile_chain([each]).draws:
                return partial(_draws, f"{type(each).__name__} in {node.label}")
    elif not node.inputs and not isinstance(op, IndexedOp | SplitReaderOp):
        return (
            "cache() knows rows by their index, and {} is a stream that has none. Give it an object with "
            "__getitem__ and __len__, or write a reader"
        ).format
    elif node.inputs and not isinstance(op, (FilterOp, EditOp, *_MOVE_ROWS)):
        return (
            f"cache() keeps one row for each row of one source, so it cannot follow {node.label}. "
            "Put cache() before it"
        ).format
    return None


def _draws(transform: str, name: str) -> str:
    from mdpipe._ops.cache_watch import refusal

    return refusal(transform, "draws random numbers")


def could_be_cached(root: Node) -> set[Node]:
    """The ops that a `cache()` could follow, as far as can be told without running them."""
    found: set[Node] = set()
    for node in root.walk():
        if node.cache is not None:
            return set()
        if node.cluster is None and found.issuperset(node.inputs) and not _objection(node):
            found.add(node)
    return found


def _needed(nodes: list[Node]) -> tuple[str, ...] | None:
    """The columns that must be there for the ops after the last pool."""
    needed: set[str] | None = None
    for node in reversed(nodes):
        if isinstance(op := node.op, EditOp):
            if op.new is None:
                needed = set(op.old)
            elif needed is not None:
                needed = needed - set(op.new) | set(op.old)
        elif not isinstance(op, _MOVE_ROWS):
            break
    return None if needed is None else tuple(sorted(needed))


def _stretches(root: Node, plan: Plan) -> Iterator[list[tuple[Node, PlanNode]]]:
    for node, placed in zip(root.walk(), plan.root.walk()):
        if node.cache is not None:
            yield list(zip(node.walk(), placed.walk()))


def applied(root: Node, plan: Plan, ops: list[Any]) -> tuple[Plan, list[Any]]:
    """The plan stays as it is, but for the memory that it counts. The ops before each cache are wrapped."""
    if not (stretches := list(_stretches(root, plan))):
        return plan, ops
    from mdpipe._ops.cache import Cache, Link
    from mdpipe._ops.cached import CachedOp

    settings, ops, stores = plan.settings, list(ops), []
    budget = limits.detect(settings.cpu_budget, settings.memory_budget, settings.local_ranks)
    share = int(MEMORY_SHARE * budget.memory_bytes / len({pairs[-1][0].cache for pairs in stretches}))
    for pairs in stretches:
        nodes = [node for node, _ in pairs]
        request: CacheRequest = nodes[-1].cache
        if remote := next((placed for _, placed in pairs if placed.remote), None):
            raise ValueError(f"a cache is on one machine, so {remote.name} before it cannot be distributed")
        memory, identity = request.kept(settings.portable)
        limit = share if request.max_bytes is None else request.max_bytes
        memory.set_limit(limit if request.folder is None else min(limit, share))
        chain, claimer = list[Link](), None
        for node, placed in pairs:
            if isinstance(node.op, SplitReaderOp):
                ops[placed.stage].counts = node.op.count_rows()
            if isinstance(node.op, ShuffleOp):
                claimer = None  # a claim would grow old in its buffer
            elif not isinstance(node.op, _MOVE_ROWS):
                if claimer is None and placed.stage >= 0 and not isinstance(node.op, SplitReaderOp):
                    claimer = len(chain)
                chain.append(
                    Link(placed.name, ops[placed.stage] if placed.stage >= 0 else node.op, placed.stage)
                )
        about = " > ".join(
            f"{node.label}({_display.caption(replace(node, cache=None)):.70})"
            for node in nodes
            if node.traits.pooled
        )
        cache = Cache(chain, _needed(nodes), request.folder, request.max_bytes, memory, about, identity)
        request.size = int(cache.firsts[-1])
        for place, link in enumerate(chain):
            if link.stage >= 0:
                ops[link.stage] = CachedOp(cache, place, claimer is not None and place >= claimer)
        stores.append(memory)
    return replace(plan, stores=(*plan.stores, *stores)), ops


class DatasetCache:
    """MindSpore's cache, for `cache=` of a source or a `map`. It needs no server.

    `size` is the limit in MiB, and 0 means the default of `cache()`. Rows are kept in memory. With
    `spilling`, they are kept in the user's cache folder instead, with no limit, and outlive the job. The
    other arguments have no effect: a cache is known by its data and its ops, and not by a session.
    """

    __module__ = "mdpipe"

    def __init__(
        self,
        session_id: int,
        size: int = 0,
        spilling: bool = False,
        hostname: str | None = None,
        port: int | None = None,
        num_connections: int | None = None,
        prefetch_size: int | None = None,
    ) -> None:
        self.session_id = check_int("session_id", session_id, 0, 2**32 - 1)
        self.size = check_int("size", size, 0, 2**42)
        self.spilling = check_bool("spilling", spilling)
        self.hostname, self.port = hostname, port
        self.num_connections, self.prefetch_size = num_connections, prefetch_size
        self._requests: weakref.WeakSet[CacheRequest] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        return DatasetCache, (self.session_id, self.size, self.spilling)

    def get_stat(self) -> CacheStat:
        """`num_mem_cached` and `num_disk_cached` count the rows, and `avg_cache_sz` is a row's bytes."""
        usages = [request.usage() for request in self._requests]
        rows, nbytes = sum(rows for rows, _ in usages), sum(nbytes for _, nbytes in usages)
        return CacheStat(nbytes // rows if rows else 0, *((0, rows) if self.spilling else (rows, 0)))


class CacheStat(NamedTuple):
    avg_cache_sz: int
    num_mem_cached: int
    num_disk_cached: int


def with_option(node: Node, cache: Any) -> Node:
    """For the argument `cache=`."""
    if cache is None:
        return node
    if not isinstance(cache, DatasetCache):
        raise TypeError(f"cache must be a DatasetCache or None, not {cache!r:.80}; or call .cache() after it")
    from mdpipe._store.folder import default_folder

    place = (default_folder(), None) if cache.spilling else (None, cache.size << 20 or None)
    node = cached(node, *place)
    cache._requests.update(each.cache for each in node.walk() if each.cache is not None)
    return node

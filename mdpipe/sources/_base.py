"""What all sources share: sampling, shards, and their node in the graph."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from mdpipe import config
from mdpipe._ops.indexed_source import IndexedOp, ReaderOp
from mdpipe._ops.order import Selection
from mdpipe._ops.split_source import SplitReaderOp
from mdpipe._ops.windowed_source import WindowedOp
from mdpipe._plan.plan import Calls, PoolSize
from mdpipe._readers.contract import IndexedReader, SplitReader, is_built_in, read_rows
from mdpipe._schedule.task import PassId
from mdpipe._seeding.draws import combine
from mdpipe._util.checks import check_int
from mdpipe._util.recorded import Recorded
from mdpipe._util.urls import without_secrets
from mdpipe.dataset import Dataset, _nodes
from mdpipe.dataset._cache import DatasetCache, with_option
from mdpipe.dataset._graph import Node
from mdpipe.samplers import DistributedSampler, SubsetSampler, _select

_SAMPLING = ("num_samples", "shuffle", "num_shards", "shard_id")


class Shuffle(str, enum.Enum):
    """How a source that streams from files is shuffled, afresh each epoch."""

    __module__ = "mdpipe"

    GLOBAL = "global"
    """Its files and their splits, and the rows of many of those together."""
    FILES = "files"
    """Only its files and their splits."""
    FALSE = "false"
    """Not at all."""
    INFILE = "infile"
    """The rows of each file. The files keep their order."""
    PARTIAL = "partial"
    """The same as GLOBAL, for MindSpore's scripts."""
    ADAPTIVE = "adaptive"
    """The same as GLOBAL, for MindSpore's scripts."""


def check_shards(num_shards: int | None, shard_id: int | None) -> tuple[int, int]:
    if num_shards is None and shard_id is None:
        return 1, 0
    if num_shards is None or shard_id is None:
        raise RuntimeError("num_shards and shard_id must be given together")
    return check_int("num_shards", num_shards, 1), check_int("shard_id", shard_id, 0, num_shards - 1)


def limited(node: Node, num_samples: int | None) -> Node:
    """As in MindSpore, 0 means all."""
    if num_samples is None or not check_int("num_samples", num_samples, 0, 2**62):
        return node
    return _nodes.take(node, int(num_samples))


def _indices(sampler: Iterable[Any], size: int, pass_id: PassId) -> Iterator[int]:
    limit: int | None = 0
    for place, index in enumerate(sampler):
        # Its length is asked late, since it may work that out as it starts.
        if place == limit:
            limit = sampling(sampler)[1]
        if limit is not None and place >= limit:
            return
        if not 0 <= operator.index(index) < size:
            raise IndexError(f"the sampler gave index {index}, and the dataset has {size} rows")
        yield operator.index(index)


def sampling(chosen: Selection | Iterable[int]) -> tuple[Selection | None, int | None]:
    """An indexed op's selection, or the length of the user's sampler."""
    if isinstance(chosen, Selection):
        return chosen, None
    try:
        return None, len(chosen) if isinstance(chosen, Sized) else None
    except (TypeError, NotImplementedError):
        return None, None


class Source(Recorded, Dataset):
    _cache: DatasetCache | None = None  # a source with the argument `cache` sets it first

    def __init__(self, node: Node) -> None:
        super().__init__(with_option(node, self._cache))

    def _arguments(self) -> dict[str, Any]:
        """A user's subclass has arguments of its own, and may do anything with them."""
        own = type(self).__module__.startswith("mdpipe.")
        given = without_secrets(super()._arguments()) if own else {"class": type(self)}
        return {"op_type": type(self).__name__, **{name: given[name] for name in given if name != "cache"}}

    def use_sampler(self, new_sampler: Any) -> None:
        """Read by this sampler instead. Datasets that were already made from this one do not change."""
        if not isinstance(op := self._node.op, IndexedOp):
            raise TypeError(f"this {type(self).__name__} is a stream, so it takes no sampler")
        node, rows = self._node, self._reader if hasattr(self, "_reader") else cast(Any, op).source
        chosen = _select(rows, None, None, new_sampler, None, None)
        selection, sampler_length = sampling(chosen)
        op = replace(op, selection=selection, sampler_length=sampler_length)
        params = {key: value for key, value in node.params.items() if key not in _SAMPLING}
        indexed = self._indexed_node(node.label, op, chosen, node.pool)
        self._become(
            replace(indexed, params=params | {"sampler": new_sampler}, calls=node.calls, cache=node.cache)
        )

    def __getitem__(self, index: int) -> Any:
        """Row `index` of the first epoch, read in this process. With no seed, it is that of seed 0.

        It is what the source's own `__getitem__` gives, or else a tuple with a value for each column.
        """
        op: Any = self._node.op
        if not isinstance(op, IndexedOp):
            raise TypeError(f"this {type(self).__name__} is a stream, so it cannot be indexed")
        place = range(len(self))[operator.index(index)]
        if op.selection is None:
            (row,) = itertools.islice(cast(Any, self._node.sampler)((0,)), place, place + 1)
        else:
            key, positions = combine(config.get_seed() or 0, 0), op.selection.positions(np.array([place]))
            row = int(op.selection.indices(key, positions)[0])
        if isinstance(op, ReaderOp):
            return tuple(column[0] for column in read_rows(op.reader, np.array([row]), np.empty))
        return cast(Any, op).source[row]

    def add_sampler(self, new_sampler: Any) -> None:
        """Let a built-in sampler choose among the rows that this source gives now."""
        given = self._node.params
        if "class" in given:
            raise TypeError("add_sampler is not supported in a subclass: give it sampler=, after add_child")
        current = given.get("sampler")
        if current is None:
            shuffle = True if given.get("shuffle") is None else given["shuffle"]
            shards = check_shards(given.get("num_shards"), given.get("shard_id"))
            current = DistributedSampler(*shards, shuffle, given.get("num_samples"))
        new_sampler.add_child(SubsetSampler(current) if isinstance(current, list) else current)
        self.use_sampler(new_sampler)

    def _indexed_node(self, label: str, op: IndexedOp, chosen: Any, pool: PoolSize) -> Node:
        sampler = partial(_indices, chosen, op.size) if op.selection is None else None
        return Node(label, op, (), op.columns, self._arguments(), pool, sampler)


class IndexedSource(Source):
    def __init__(
        self,
        reader: IndexedReader,
        op_name: str,
        num_samples: int | None,
        num_parallel_workers: int | None,
        shuffle: bool | None,
        sampler: Any,
        num_shards: int | None,
        shard_id: int | None,
    ) -> None:
        self._reader = reader
        chosen = _select(reader, num_samples, shuffle, sampler, num_shards, shard_id)
        op = ReaderOp(tuple(reader.columns), len(reader), *sampling(chosen), reader)
        node = self._indexed_node(op_name, op, chosen, _nodes.pool(num_parallel_workers))
        is_remote = is_built_in(reader) and getattr(reader, "remote", False)
        super().__init__(replace(node, calls=Calls("auto")) if is_remote else node)


class SplitSource(Source):
    def __init__(
        self,
        reader: SplitReader,
        op_name: str,
        num_samples: int | None,
        num_parallel_workers: int | None,
        shuffle: bool | Shuffle,
        num_shards: int | None,
        shard_id: int | None,
    ) -> None:
        if not isinstance(shuffle, bool | Shuffle | None):
            raise TypeError(
                f"shuffle must be True, False or a Shuffle, such as Shuffle.FILES, not {shuffle!r}"
            )
        if not isinstance(shuffle, Shuffle):
            shuffle = Shuffle.FALSE if shuffle is False else Shuffle.GLOBAL
        self._reader = reader
        op = SplitReaderOp(reader, shuffle is not Shuffle.FALSE, *check_shards(num_shards, shard_id))
        if shuffle not in (Shuffle.FALSE, Shuffle.FILES):
            by_file, window = shuffle is Shuffle.INFILE, config.get_shuffle_window_bytes()
            op = WindowedOp(reader, True, op.num_shards, op.shard_id, by_file=by_file, window_bytes=window)
        if op.num_shards > 1:
            op.count_rows()
        pool = _nodes.pool(num_parallel_workers)
        node = Node(op_name, op, (), tuple(reader.columns), self._arguments(), pool)
        super().__init__(limited(node, num_samples))

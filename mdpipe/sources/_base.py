"""What all sources share: sampling, shards, and their node in the graph."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import Any

from mdpipe._ops.arrangers import ShuffleOp
from mdpipe._ops.contracts import BlockReader, IndexedReader
from mdpipe._ops.order import Selection
from mdpipe._ops.sources import IndexedOp, ReaderOp
from mdpipe._ops.streaming import BlocksOp
from mdpipe._plan.checks import check_int
from mdpipe._plan.graph import Kind, Node
from mdpipe._plan.recorded import Recorded
from mdpipe._plan.work import PassId
from mdpipe.dataset import Dataset, _nodes
from mdpipe.samplers import _select

_FEED_INDICES = 2048
_SHUFFLE_ROWS = 10_000


class Shuffle(str, enum.Enum):
    """How a source that streams from files is shuffled, afresh each epoch."""

    __module__ = "mdpipe"

    GLOBAL = "global"
    """Its files and their blocks, and then its rows through a buffer of 10,000."""
    FILES = "files"
    """Only its files and their blocks."""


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
    for index in sampler:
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
    def _indexed_node(self, label: str, op: IndexedOp, chosen: Any, pool: dict[str, Any]) -> Node:
        if op.selection is not None:
            pool |= {"count": op.selection.length}
        else:
            pool |= {"fed": _FEED_INDICES, "feed": partial(_indices, chosen, op.size)}
        return Node(Kind.INDEXED, label, (), op, op.columns, self._arguments(), fallible=True, **pool)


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
        op = ReaderOp(reader.columns, len(reader), *sampling(chosen), reader)
        super().__init__(self._indexed_node(op_name, op, chosen, _nodes.pool(num_parallel_workers)))


class BlockSource(Source):
    def __init__(
        self,
        reader: BlockReader,
        op_name: str,
        num_samples: int | None,
        num_parallel_workers: int | None,
        shuffle: bool | Shuffle,
        num_shards: int | None,
        shard_id: int | None,
    ) -> None:
        if not isinstance(shuffle, bool | Shuffle):
            raise TypeError(f"shuffle must be True, False, Shuffle.GLOBAL or Shuffle.FILES, not {shuffle!r}")
        self._reader = reader
        op = BlocksOp(reader, bool(shuffle), *check_shards(num_shards, shard_id))
        if op.num_shards > 1:
            op.count_rows()
        node = Node(
            Kind.BLOCKS, op_name, (), op, reader.columns, self._arguments(),
            count=reader.num_blocks + 1,  # a shard that wraps round may meet one block twice
            exact=False, fallible=True, **_nodes.pool(num_parallel_workers),
        )  # fmt: skip
        if shuffle is True or shuffle is Shuffle.GLOBAL:
            node = Node(
                Kind.SEQUENCE, "ShuffleOp", (node,), ShuffleOp(_SHUFFLE_ROWS), node.columns, sequential=True
            )
        super().__init__(limited(node, num_samples))

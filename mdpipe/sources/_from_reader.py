"""The source for a reader from outside the package."""

from __future__ import annotations

from typing import Any

from mdpipe._readers.contract import IndexedReader, SplitReader
from mdpipe._util.checks import check_int, check_names
from mdpipe.dataset import Dataset
from mdpipe.sources._base import IndexedSource, Shuffle, Source, SplitSource


class _FromReader(Source):
    def _arguments(self) -> dict[str, Any]:
        given = super()._arguments() | {"op_type": "from_reader", "op_name": None}
        return {name: value for name, value in given.items() if value is not None}


class IndexedReaderDataset(_FromReader, IndexedSource):
    pass


class SplitReaderDataset(_FromReader, SplitSource):
    pass


def check_members(reader: Any) -> None:
    """Check what can be checked without reading."""
    if not isinstance(reader, IndexedReader | SplitReader):
        found = f"the class {reader.__name__}" if isinstance(reader, type) else f"a {type(reader).__name__}"
        raise TypeError(f"reader must be an mdpipe.sources.IndexedReader or SplitReader, not {found}")
    name, columns = type(reader).__name__, getattr(reader, "columns", None)
    if not isinstance(columns, list | tuple):
        raise TypeError(f"{name}.columns must be a list or a tuple of names, not {columns!r:.80}")
    check_names(f"{name}.columns", columns)
    if isinstance(reader, SplitReader):
        check_int(f"{name}.num_splits", getattr(reader, "num_splits", None), 0, 2**27 - 1)


def from_reader(
    reader: IndexedReader | SplitReader,
    *,
    num_samples: int | None = None,
    num_parallel_workers: int | None = None,
    shuffle: bool | Shuffle | None = None,
    sampler: Any = None,
    num_shards: int | None = None,
    shard_id: int | None = None,
) -> Dataset:
    """Make a source from your own `mdpipe.sources.IndexedReader` or `SplitReader`.

    It is shuffled, sharded, resumed and tuned as the built-in sources are. Rows are shuffled afresh each
    epoch unless `shuffle=False`. The other arguments are those of `MnistDataset` for an `IndexedReader`,
    and of `ParquetDataset` for a `SplitReader`, which takes no `sampler`.
    """
    check_members(reader)
    common: tuple[str, Any, Any, Any] = ("ReaderOp", num_samples, num_parallel_workers, shuffle)
    if isinstance(reader, IndexedReader):
        return IndexedReaderDataset(reader, *common, sampler, num_shards, shard_id)
    if sampler is not None:
        raise ValueError("a SplitReader has no indices, so it takes no sampler")
    return SplitReaderDataset(reader, *common, num_shards, shard_id)

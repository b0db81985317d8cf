"""The sources that read Parquet and Arrow."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from mdpipe._readers.arrow import IpcReader, ParquetReader, TableReader
from mdpipe._readers.contract import SplitReader
from mdpipe._readers.files import Path, StorageOptions, find_files
from mdpipe.sources._arguments import check_columns
from mdpipe.sources._base import Shuffle, SplitSource


class ParquetDataset(SplitSource):
    """Rows of Parquet files: a path, a glob, a folder, or a list of those.

    Only `columns` are read; the default is all. Row groups are read in parallel.
    """

    def __init__(
        self,
        dataset_files: Path | Sequence[Path],
        columns: str | Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        files = find_files(dataset_files, (".parquet", ".parq", ".pq"), storage_options=storage_options)
        reader = ParquetReader(files, check_columns("columns", columns))
        super().__init__(
            reader, "ParquetOp", num_samples, num_parallel_workers, shuffle, num_shards, shard_id
        )


class ArrowDataset(SplitSource):
    """Rows of a `pyarrow.Table` or `RecordBatch`, or of Arrow IPC files in the file or the stream format.

    Files are given as a path, a glob, a folder, or a list of those. `columns` defaults to all.
    """

    def __init__(
        self,
        dataset_files: Any,
        columns: str | Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        chosen = check_columns("columns", columns)
        pa = sys.modules.get("pyarrow")
        reader: SplitReader
        if pa is not None and isinstance(dataset_files, pa.Table | pa.RecordBatch):
            reader = TableReader(pa.table(dataset_files), chosen)
        else:
            reader = IpcReader(
                find_files(
                    dataset_files, (".arrow", ".arrows", ".feather", ".ipc"), storage_options=storage_options
                ),
                chosen,
            )
        super().__init__(reader, "ArrowOp", num_samples, num_parallel_workers, shuffle, num_shards, shard_id)

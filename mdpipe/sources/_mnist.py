"""The MNIST source."""

from __future__ import annotations

from typing import Any

from mdpipe._readers.files import Path, StorageOptions, locate
from mdpipe._readers.mnist import MnistReader
from mdpipe.dataset._cache import DatasetCache
from mdpipe.sources._arguments import check_usage
from mdpipe.sources._base import IndexedSource


class MnistDataset(IndexedSource):
    """MNIST, with columns `image` (uint8, 28 x 28 x 1) and `label` (uint32).

    `dataset_dir` holds the idx files, plain or gzipped. `usage` is "train", "test", or "all" (the
    same as None). Rows are shuffled afresh each epoch unless `shuffle=False` or a `sampler` is given.
    """

    def __init__(
        self,
        dataset_dir: Path,
        usage: str | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: DatasetCache | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = cache
        reader = MnistReader(locate("dataset_dir", dataset_dir, storage_options), check_usage(usage))
        super().__init__(
            reader, "MnistOp", num_samples, num_parallel_workers, shuffle, sampler, num_shards, shard_id
        )

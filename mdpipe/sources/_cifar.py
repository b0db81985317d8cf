"""The CIFAR sources."""

from __future__ import annotations

from typing import Any

from mdpipe._readers.cifar import CIFAR10, CIFAR100, CifarReader
from mdpipe._readers.files import Path, StorageOptions, locate
from mdpipe.dataset._cache import DatasetCache
from mdpipe.sources._arguments import check_usage
from mdpipe.sources._base import IndexedSource


class Cifar10Dataset(IndexedSource):
    """CIFAR-10, with columns `image` (uint8, 32 x 32 x 3) and `label` (uint32).

    `dataset_dir` is the folder of the binary or the Python layout, the archive of either, or the
    folder that holds one of those. `usage` is "train", "test", or "all" (the same as None).
    Rows are shuffled afresh each epoch unless `shuffle=False` or a `sampler` is given.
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
        reader = CifarReader(CIFAR10, locate("dataset_dir", dataset_dir, storage_options), check_usage(usage))
        super().__init__(
            reader, "CifarOp", num_samples, num_parallel_workers, shuffle, sampler, num_shards, shard_id
        )


class Cifar100Dataset(IndexedSource):
    """CIFAR-100, with columns `image`, `coarse_label` and `fine_label`.

    The arguments are those of `Cifar10Dataset`.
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
        reader = CifarReader(
            CIFAR100, locate("dataset_dir", dataset_dir, storage_options), check_usage(usage)
        )
        super().__init__(
            reader, "CifarOp", num_samples, num_parallel_workers, shuffle, sampler, num_shards, shard_id
        )

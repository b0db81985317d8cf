"""The image folder source."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from mdpipe._readers.files import Path, StorageOptions, locate
from mdpipe._readers.folder import FolderReader
from mdpipe._util.checks import INT32_MAX, check_bool, check_int
from mdpipe.dataset._cache import DatasetCache
from mdpipe.sources._arguments import refuse
from mdpipe.sources._base import IndexedSource


def _check_extensions(extensions: Any) -> tuple[str, ...] | None:
    if extensions is None:
        return None
    items = [extensions] if isinstance(extensions, str) else extensions
    if not isinstance(items, Collection) or not all(isinstance(each, str) for each in items):
        raise TypeError(f"extensions must be a list such as ['.jpg', '.png'], not {extensions!r}")
    return tuple("." + each.lower().lstrip(".") if each else "" for each in items) or None


def _check_classes(classes: Any) -> dict[str, int] | None:
    if classes is None:
        return None
    if not isinstance(classes, Mapping) or not all(isinstance(name, str) for name in classes):
        raise TypeError(f"class_indexing must be a dict from folder name to label, not {classes!r}")
    low = -INT32_MAX - 1
    return {name: check_int(f"class_indexing[{name!r}]", classes[name], low) for name in classes} or None


class ImageFolderDataset(IndexedSource):
    """Images in one folder a class, with columns `image` and `label` (int32).

    `image` is the file's bytes as a uint8 vector or, with `decode=True`, RGB pixels (height, width, 3).
    Labels number the folders in sorted order; `class_indexing` selects folders and gives their labels.
    `extensions` selects files, in any letter case; the default is the usual image extensions.
    Rows are shuffled afresh each epoch unless `shuffle=False` or a `sampler` is given.
    """

    _reader: FolderReader

    def __init__(
        self,
        dataset_dir: Path,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        extensions: Collection[str] | None = None,
        class_indexing: Mapping[str, int] | None = None,
        decode: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: DatasetCache | None = None,
        decrypt: None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        refuse(decrypt=decrypt)
        self._cache = cache
        reader = FolderReader(
            locate("dataset_dir", dataset_dir, storage_options),
            _check_extensions(extensions),
            _check_classes(class_indexing),
            check_bool("decode", decode),
        )
        super().__init__(
            reader, "ImageFolderOp", num_samples, num_parallel_workers, shuffle, sampler, num_shards, shard_id
        )

    def num_classes(self) -> int:
        """Return the number of class folders that are read."""
        return len(self._reader.classes)

    def get_class_indexing(self) -> dict[str, int]:
        """Return the label of each class folder."""
        return dict(self._reader.classes)

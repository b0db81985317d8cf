"""The source that reads MindRecord files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mdpipe._readers.files import DataFile, Path, StorageOptions, find_files
from mdpipe._readers.mindrecord import MindFrames, MindReader, MindSplitReader, with_siblings
from mdpipe._readers.overlap import each_of
from mdpipe._util.checks import check_int
from mdpipe.dataset._cache import DatasetCache
from mdpipe.sources._arguments import check_columns
from mdpipe.sources._base import IndexedSource, Shuffle, Source, SplitSource

_ENDINGS = (".mindrecord", ".mr", *"0123456789")  # The writer numbers its files.


def find_mindrecords(given: Any, storage_options: StorageOptions) -> list[DataFile]:
    """A list keeps its order. One file alone brings those that were written with it."""

    def find(item: Any) -> list[DataFile]:
        found = find_files(item, _ENDINGS, storage_options=storage_options)
        return [file for file in found if not file.path.endswith(".db")] or found

    if isinstance(given, list | tuple) and given:
        return [file for found in each_of(find, given, "://" in str(given[0])) for file in found]
    files = find(given)
    return with_siblings(files[0]) if len(files) == 1 else files


def _check_padding(sample: Any, count: Any, names: Sequence[str] | None) -> int:
    if (sample is None) != (count is None):
        raise RuntimeError("padded_sample and num_padded must be given together")
    if sample is None:
        return 0
    if not isinstance(sample, Mapping):
        raise TypeError(f"padded_sample must be a dict from column name to value, not {sample!r:.80}")
    if names is None:
        raise RuntimeError("padded_sample needs columns_list")
    if missing := [name for name in names if name not in sample]:
        raise ValueError(f"padded_sample has no value for the column {missing[0]!r}")
    return check_int("num_padded", count)


class MindDataset(Source):
    """Rows of MindRecord files: one path or URL, with the files that were written with it, or a list.

    The columns are `columns_list`, or all in sorted order. A bytes column is an `S` array of shape (1,).
    `num_padded` copies of `padded_sample` are added to the rows.

    `Shuffle.GLOBAL` permutes all rows. `Shuffle.PARTIAL` mixes runs of rows from many files, which takes far
    fewer reads. The default is GLOBAL for local files and PARTIAL at a URL. FILES and INFILE shuffle only the
    order of the files, or only the rows in each.
    """

    def __init__(
        self,
        dataset_files: Path | Sequence[Path],
        columns_list: Sequence[str] | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        sampler: Any = None,
        padded_sample: Mapping[str, Any] | None = None,
        num_padded: int | None = None,
        num_samples: int | None = None,
        cache: DatasetCache | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = cache
        if not isinstance(shuffle, bool | Shuffle | None):
            raise TypeError(f"shuffle must be True, False or a member of Shuffle, not {shuffle!r}")
        names = None if columns_list == [] else check_columns("columns_list", columns_list)
        padding = _check_padding(padded_sample, num_padded, names)
        mode = (
            shuffle
            if isinstance(shuffle, Shuffle)
            else Shuffle.FALSE
            if shuffle is False
            else Shuffle.ADAPTIVE
        )
        by_file = mode in (Shuffle.FILES, Shuffle.INFILE)
        if by_file and (num_samples or padding):
            raise ValueError(f"shuffle={mode.name} cannot be given with num_samples or padded_sample")
        frames = MindFrames(find_mindrecords(dataset_files, storage_options), names)
        shards = num_shards, shard_id
        in_runs = by_file or mode is Shuffle.PARTIAL or (frames.remote and mode is not Shuffle.GLOBAL)
        if in_runs and sampler is None and not padding:
            mode = mode if by_file or mode is Shuffle.FALSE else Shuffle.GLOBAL
            self._make(SplitSource, MindSplitReader(frames), num_samples, num_parallel_workers, mode, *shards)
            return
        reader = MindReader(frames, padded_sample, padding)
        frames.index.complete()
        shuffle = None if shuffle is None else mode is not Shuffle.FALSE
        self._make(IndexedSource, reader, num_samples, num_parallel_workers, shuffle, sampler, *shards)
        if padding and len(reader) % (count := self._node.op.shard()[0]):
            raise ValueError(
                f"with num_padded there are {len(reader)} rows, which {count} shards cannot share"
            )

    def _make(self, kind: Any, reader: Any, *arguments: Any) -> None:
        """Become either kind of source."""
        made = kind.__new__(kind)
        made._arguments = self._arguments
        made.__init__(reader, "MindRecordOp", *arguments)
        self._reader = reader
        super().__init__(made._node)

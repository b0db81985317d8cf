"""The base of the readers whose splits are parts of files."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.contract import SplitReader
from mdpipe._readers.files import DataFile, digest
from mdpipe._readers.index import Index, split_counts, split_index

SPLIT_BYTES = 4 * 2**20
PIECE_BYTES = 2**20


class FileSplits(SplitReader):
    """Numbers the splits of its files, one file after another. Saved states depend on a subclass's name."""

    def __init__(self, files: Sequence[DataFile], splits: Sequence[int], options: object = None) -> None:
        self._files = files
        self._firsts = np.cumsum([0, *splits], dtype=np.int64)
        self._options = options
        self.num_splits = int(self._firsts[-1])

    @property
    def first_splits(self) -> NDArray[np.int64]:
        """Of each file, and then the number of splits."""
        return self._firsts

    def _place(self, split: int) -> tuple[int, int]:
        """A split's file, and its number there."""
        number = int(self._firsts.searchsorted(split, side="right")) - 1
        return number, split - int(self._firsts[number])

    def locate(self, split: int) -> str:
        return self._files[self._place(split)[0]].path

    def fingerprint(self) -> str:
        identities = [file.identity() for file in self._files]
        return digest(type(self).__name__, self.columns, self._options, self._firsts.data, identities)


class ScannedSplits(FileSplits):
    """For formats that do not state their rows. All files are counted at once, and the index keeps that."""

    _counted_by: object = None
    """The options that change a count."""

    @abstractmethod
    def _count_split(self, number: int, split: int) -> int:
        """Read a split of file `number` through."""

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {file.path: number for number, file in enumerate(self._files)}

    def _scan(self, file: DataFile) -> list[int]:
        number = self._numbers[file.path]
        splits = range(self._firsts[number + 1] - self._firsts[number])
        return [self._count_split(number, split) for split in splits]

    def _kind(self) -> str:
        return f"{type(self).__name__} 1 {SPLIT_BYTES} {self._counted_by!a}"

    @cached_property
    def index(self) -> Index:
        return split_index(self._files, self._kind(), self._scan)

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        return split_counts(self._files, self._kind(), self._scan)

    def count(self, split: int) -> int:
        return int(self._counts[split])

    def count_all(self) -> NDArray[np.int64]:
        return self._counts

    def has_index(self) -> bool:
        return "_counts" in vars(self) or self.index.is_complete()

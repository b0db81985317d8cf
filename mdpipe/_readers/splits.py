"""The base of the readers whose splits are parts of files."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mdpipe._readers.contract import SplitReader
from mdpipe._readers.files import DataFile, digest

SPLIT_BYTES = 4 * 2**20
PIECE_BYTES = 2**20


class FileSplits(SplitReader):
    """Numbers the splits of its files, one file after another. Saved states depend on a subclass's name."""

    def __init__(self, files: Sequence[DataFile], splits: Sequence[int], options: object = None) -> None:
        self._files = files
        self._firsts = np.cumsum([0, *splits], dtype=np.int64)
        self._options = options
        self.num_splits = int(self._firsts[-1])

    def _place(self, split: int) -> tuple[int, int]:
        """A split's file, and its number there."""
        number = int(self._firsts.searchsorted(split, side="right")) - 1
        return number, split - int(self._firsts[number])

    def locate(self, split: int) -> str:
        return self._files[self._place(split)[0]].path

    def fingerprint(self) -> str:
        identities = [file.identity() for file in self._files]
        return digest(type(self).__name__, self.columns, self._options, self._firsts.data, identities)

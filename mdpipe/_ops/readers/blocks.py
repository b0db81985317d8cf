"""What readers of files in blocks share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mdpipe._ops.contracts import BlockReader
from mdpipe._ops.readers.files import DataFile, digest

BLOCK_BYTES = 4 * 2**20
PIECE_BYTES = 2**20


class FileBlocks(BlockReader):
    """Numbers the blocks of several files in a row."""

    def __init__(self, files: Sequence[DataFile], blocks: Sequence[int], options: object = None) -> None:
        self._files = files
        self._firsts = np.cumsum([0, *blocks], dtype=np.int64)
        self._options = options
        self.num_blocks = int(self._firsts[-1])

    def _place(self, block: int) -> tuple[int, int]:
        """A block's file, and its number there."""
        number = int(self._firsts.searchsorted(block, side="right")) - 1
        return number, block - int(self._firsts[number])

    def locate(self, block: int) -> str:
        return self._files[self._place(block)[0]].path

    def fingerprint(self) -> str:
        identities = [file.identity() for file in self._files]
        return digest(type(self).__name__, self.columns, self._options, self._firsts.data, identities)

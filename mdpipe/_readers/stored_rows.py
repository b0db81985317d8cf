"""The base of readers that fetch rows as they are stored, and then parse many at once."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.contract import SplitReader, Unreadable
from mdpipe._readers.files import digest
from mdpipe._shm.columns import Values

PIECE_BYTES = 2**18  # of stored rows; a shuffle holds a piece of each open file


class ParsingReader(SplitReader):
    """`stored` finds, counts and fetches the rows. A shuffle holds them in that form, which is smaller."""

    def __init__(self, stored: SplitReader, columns: Sequence[str], options: object) -> None:
        self._stored, self._options = stored, options
        self.columns, self.num_splits = tuple(columns), stored.num_splits
        self.reads_in_threads = stored.reads_in_threads

    @abstractmethod
    def parse_rows(self, piece: list[Values], splits: NDArray[np.int64]) -> list[Values]:
        """Raises ValueError if a row is bad."""

    def unparsed(self) -> SplitReader:
        return self._stored

    def fingerprint(self) -> str:
        return digest(self._stored.fingerprint(), self._options)

    def locate(self, split: int) -> str | None:
        return self._stored.locate(split)

    def count(self, split: int) -> int:
        return self._stored.count(split)

    def count_all(self) -> Sequence[int] | NDArray[np.int64]:
        return self._stored.count_all()

    def has_index(self) -> bool:
        return self._stored.has_index()

    def can_seek(self, split: int) -> bool:
        return self._stored.can_seek(split)

    def stored_bytes(self) -> Sequence[int] | NDArray[np.int64] | None:
        return self._stored.stored_bytes()

    def mean_row_bytes(self) -> float | None:
        return self._stored.mean_row_bytes()

    def read(self, split: int, skip: int) -> Iterator[list[Values] | Unreadable]:
        return self._parsed(split, self._stored.read(split, skip))

    def read_between(self, split: int, start: int, stop: int) -> Iterator[list[Values] | Unreadable]:
        return self._parsed(split, self._stored.read_between(split, start, stop))

    def _parsed(
        self, split: int, pieces: Iterable[list[Values] | Unreadable]
    ) -> Iterator[list[Values] | Unreadable]:
        """A piece with a bad row is halved until that row stands alone."""
        for piece in pieces:
            assert not isinstance(piece, Unreadable)
            rows = len(piece[0])
            try:
                parsed: list[Values] | Unreadable = self.parse_rows(piece, np.full(rows, split))
            except ValueError as error:
                parsed = Unreadable(error)
            if isinstance(parsed, Unreadable) and rows > 1:
                halves = slice(rows // 2), slice(rows // 2, rows)
                yield from self._parsed(split, ([values[half] for values in piece] for half in halves))
            else:
                yield parsed

"""What the readers with a row a line share: their index, and their rows before they are parsed."""

from __future__ import annotations

import contextlib
import importlib
from abc import abstractmethod
from collections.abc import Generator, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.contract import SplitReader, Unreadable
from mdpipe._readers.files import DataFile
from mdpipe._readers.index import Index
from mdpipe._readers.lines import Piece, TextFile, tidy
from mdpipe._readers.splits import FileSplits, ScannedSplits
from mdpipe._shm.columns import Values

Parsed = list[Values] | Unreadable
Rows = tuple[list[bytes], NDArray[np.int64]]
"""Each row's text, without its last line feed, and the index of its first line in the piece."""

_MARK_BYTES = 2**15  # between the rows whose offsets the index has
_STREAMED_BYTES = 2**17  # of a piece, where a shuffle has many splits open
_SAMPLED_SPLITS = 4
# About what a decompressor holds at its usual setting. A shuffled order depends on these.
_OPEN_BYTES = {".bz2": 2**22, ".xz": 2**23, ".zst": 2**22, ".zstd": 2**22}


def filled(lines: list[bytes], contents: Iterator[bytes]) -> Rows:
    """The lines whose content is not empty."""
    numbers = np.flatnonzero(np.fromiter(map(len, contents), np.int64, len(lines)))
    return (lines if len(numbers) == len(lines) else [lines[n] for n in numbers.tolist()]), numbers


class LineReader(ScannedSplits):
    """A file's index has three rising runs: the rows before each split and in all, some rows' numbers, and
    those rows' offsets. Each run is raised by the file's rows over the one before, so that the whole rises.
    """

    def __init__(self, texts: list[TextFile], options: object = None) -> None:
        super().__init__([text.file for text in texts], [text.num_splits for text in texts], options)
        self._texts = texts

    def prepare(self) -> None:
        if any(text.compressed for text in self._texts):
            importlib.import_module("xopen")

    def _pieces(self, number: int, split: int, size: int | None = None) -> Generator[Piece, None, None]:
        return self._texts[number].pieces(*self._texts[number].span(split), size)

    @abstractmethod
    def _rows(self, number: int, piece: Piece) -> Rows:
        """Those in a piece of file `number`."""

    @abstractmethod
    def _parse(self, number: int, piece: Piece) -> Iterator[Parsed]: ...

    def _parsed_as(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each of these files, the first file whose rows are parsed in the same way."""
        return np.zeros_like(numbers)

    def _count(self, number: int, piece: Piece) -> int:
        return len(self._rows(number, piece)[0])

    def _count_split(self, number: int, split: int) -> int:
        return sum(self._count(number, piece) for piece in self._pieces(number, split))

    def _scan(self, file: DataFile) -> Any:
        number = self._numbers[file.path]
        text, before, marks, rows = self._texts[number], [0], [(0, self._texts[number].start)], 0
        for split in range(text.num_splits):
            for piece in self._pieces(number, split, _MARK_BYTES if text.seekable else None):
                if piece.offset is not None:
                    marks.append((rows, piece.offset))
                rows += self._count(number, piece)
            before.append(rows)
        marked, offsets = np.array([*marks, (rows, max(file.size, text.start))], np.int64).T
        return np.concatenate([before, marked + rows, offsets + 2 * rows])

    @cached_property
    def index(self) -> Index:
        return Index(self._files, f"{self._kind()} marks {_MARK_BYTES}", self._scan)

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        self.index.complete()
        before = (self.index.bounds(n)[: text.num_splits + 1] for n, text in enumerate(self._texts))
        return np.concatenate([np.diff(each.astype(np.int64)) for each in before])

    def read(self, split: int, skip: int) -> Iterator[Parsed]:
        number, split = self._place(split)
        for piece in self._pieces(number, split):
            if skip and skip >= (rows := self._count(number, piece)):
                skip -= rows
                continue
            for parsed in self._parse(number, piece):
                rows = 1 if isinstance(parsed, Unreadable) else len(parsed[0])
                if skip >= rows:
                    skip -= rows
                    continue
                yield [each[skip:] for each in parsed] if skip and isinstance(parsed, list) else parsed
                skip = 0

    def unparsed(self) -> SplitReader:
        return _Unparsed(self)

    def parse_rows(self, piece: list[Values], splits: NDArray[np.int64]) -> list[Values]:
        records, origins, lines = piece
        files = self._firsts.searchsorted(splits, "right") - 1
        if len(records) == 1:
            return self._parse_all(int(files[0]), list(records), int(origins[0]), int(lines[0]))
        files = self._parsed_as(files)
        if (files == files[0]).all():
            return self._parse_all(int(files[0]), list(records))
        columns: list[Any] = [[None] * len(records) for _ in self.columns]
        for number in np.unique(files).tolist():
            places = np.flatnonzero(files == number).tolist()
            for column, values in zip(columns, self._parse_all(number, [records[at] for at in places])):
                for at, value in zip(places, values):
                    column[at] = value
        return columns

    def _parse_all(self, number: int, records: list[bytes], origin: int = 0, line: int = 0) -> list[Values]:
        """Only a single row's error is ever shown, so only it needs its true line."""
        parsed = next(self._parse(number, Piece(b"\n".join([*records, b""]), origin, line)))
        if isinstance(parsed, Unreadable):
            raise parsed.error
        if len(parsed[0]) != len(records):
            raise ValueError("one of these rows is bad")
        return parsed


class _Unparsed(FileSplits):
    columns = ("row", "origin", "line")
    reads_in_threads = True

    def __init__(self, reader: LineReader) -> None:
        self._reader, self._texts = reader, reader._texts
        self._files, self._firsts, self.num_splits = reader._files, reader._firsts, reader.num_splits

    def count(self, split: int) -> int:
        return self._reader.count(split)

    def _columns(self, number: int, piece: Piece) -> list[Values]:
        records, lines = self._reader._rows(number, piece)
        return [records, np.full(len(lines), piece.origin), lines + piece.lines_before]

    def read(self, split: int, skip: int) -> Iterator[list[Values]]:
        number, split = self._place(split)
        for piece in self._reader._pieces(number, split, _STREAMED_BYTES):
            columns = self._columns(number, piece)
            if skip < len(columns[0]):
                yield [values[skip:] for values in columns]
            skip = max(0, skip - len(columns[0]))

    def can_seek(self, split: int) -> bool:
        return self._texts[self._place(split)[0]].seekable

    def read_between(self, split: int, start: int, stop: int) -> Iterator[list[Values]]:
        number, split = self._place(split)
        text, entry = self._texts[number], self._reader.index.bounds(number)
        before, rows = int(entry[split]), int(entry[text.num_splits])
        marked, offsets = entry[text.num_splits + 1 :].reshape(2, -1)
        low = int(marked.searchsorted(marked.dtype.type(rows + before + start), "right")) - 1
        high = int(marked.searchsorted(marked.dtype.type(rows + before + stop)))
        origin, skip = int(offsets[low]) - 2 * rows, rows + before + start - int(marked[low])
        data = tidy(bytes(text.file.read(origin, int(offsets[high]) - 2 * rows)))
        yield [values[skip : skip + stop - start] for values in self._columns(number, Piece(data, origin, 0))]

    def stored_bytes(self) -> NDArray[np.int64]:
        return np.concatenate([text.split_sizes() for text in self._texts])

    def mean_row_bytes(self) -> float | None:
        means = []
        for split in sorted({self.num_splits * n // _SAMPLED_SPLITS for n in range(_SAMPLED_SPLITS)}):
            number, split = self._place(split)
            with contextlib.closing(self._reader._pieces(number, split, _MARK_BYTES)) as pieces:
                if (piece := next(pieces, None)) and (rows := self._reader._count(number, piece)):
                    means.append(len(piece.data) / rows)
        return sum(means) / len(means) if means else None

    def open_split_bytes(self) -> int:
        paths = [text.file.path.lower() for text in self._texts if text.compressed]
        return max(
            (size for path in paths for end, size in _OPEN_BYTES.items() if path.endswith(end)), default=0
        )

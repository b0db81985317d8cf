"""MindRecord files, read by index or from front to back."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers import mindrecord_file
from mdpipe._readers.contract import IndexedReader
from mdpipe._readers.files import DataFile, digest, read_ranges
from mdpipe._readers.index import Index
from mdpipe._readers.index_entry import Bounds
from mdpipe._readers.mindrecord_file import BLOB, RAW, header_of
from mdpipe._readers.mindrecord_rows import blob_columns, padding_row, raw_columns
from mdpipe._readers.overlap import each_of
from mdpipe._readers.splits import FileSplits
from mdpipe._readers.stored_rows import PIECE_BYTES, ParsingReader
from mdpipe._shm.columns import Allocate, Values, offsets_of

_GAP_BYTES = 2**12  # Rows that lie closer than this are read together.
_REQUEST_BYTES = 2**22
# A remote part that is this many times smaller than the whole, as labels are beside images, is fetched in
# blocks, and kept. Otherwise every other request would be tiny.
_MINOR, _BLOCK_BYTES = 40, 2**16
_LABEL_ROWS = 2**16

Indices = NDArray[np.int64]


def with_siblings(file: DataFile) -> list[DataFile]:
    """All the files that were written together with this one."""
    header = header_of(file)

    def find(number: int) -> DataFile:
        if (found := file if number == header.number else file.beside(header.names[number])) is None:
            advice = "to read only some files, or renamed ones, give them in a list"
            raise ValueError(f"{header.names[number]} is missing beside {file.path}; {advice}")
        return found

    return each_of(find, range(len(header.names)), file.remote)


@functools.lru_cache(maxsize=256)
def _block(file: DataFile, number: int) -> bytes:
    return file.read(number * _BLOCK_BYTES, (number + 1) * _BLOCK_BYTES)


def _from_blocks(file: DataFile, start: int, stop: int) -> bytes:
    first, skip = divmod(start, _BLOCK_BYTES)
    blocks = [_block(file, number) for number in range(first, -(-stop // _BLOCK_BYTES))]
    return b"".join(blocks)[skip : skip + stop - start]


def _slices(file: DataFile, starts: Indices, stops: Indices, is_minor: bool) -> list[bytes]:
    """The bytes of each range. Neighbours are read together."""
    gaps = starts[1:] - stops[:-1]
    cuts = [0, *(((gaps < 0) | (gaps > _GAP_BYTES)).nonzero()[0] + 1).tolist(), len(starts)]
    begins, ends, rows = starts.tolist(), stops.tolist(), list[bytes]()
    runs = [(begins[first], ends[last - 1]) for first, last in pairwise(cuts)]
    if not file.remote:
        with file.open() as stream:
            descriptor = stream.fileno()
            found = [os.pread(descriptor, stop - start, start) for start, stop in runs]
        file.check()
    elif is_minor:
        found = [_from_blocks(file, start, stop) for start, stop in runs]
    else:
        found = list(read_ranges((file, start, stop) for start, stop in runs))
    if len(found) == len(begins):
        return found
    for data, (start, _), (first, last) in zip(found, runs, pairwise(cuts)):
        rows += [
            data[begin - start : end - start] for begin, end in zip(begins[first:last], ends[first:last])
        ]
    return rows


class MindFrames(FileSplits):
    """The raw part and the blob of each row as they are stored, and their offsets. A split is a file."""

    columns = ("raw", "blob", "offsets")
    reads_in_threads = True

    def __init__(self, files: Sequence[DataFile], names: Sequence[str] | None) -> None:
        self.remote = any(file.remote for file in files)
        headers = each_of(header_of, files, self.remote)
        self._schema = headers[0].schema
        for file, header in zip(files, headers):
            if header.schema != self._schema:
                raise ValueError(f"{file.path} has another schema than {files[0].path}")
        self._layouts = [header.layout for header in headers]
        self._counts = np.array([layout.rows for layout in self._layouts], np.int64)
        if not self._counts.any():
            raise ValueError(f"{files[0].path} holds no row")
        self._choose(names or list(self._schema.fields))
        super().__init__(files, [1] * len(files), self.fields)
        # Each row stands in it twice: for its raw part, and for its blob.
        counts = (2 * self._counts).tolist()
        self.index = Index(files, "mindrecord 1", mindrecord_file.scan, mindrecord_file.from_database, counts)
        self._totals: dict[
            int, Bounds
        ] = {}  # A shuffle by row visits more files than the index keeps loaded.

    def _choose(self, names: Sequence[str]) -> None:
        schema = self._schema
        if missing := [name for name in names if name not in schema.fields]:
            raise ValueError(f"there is no column {missing[0]!r}; the columns are {list(schema.fields)}")
        self.fields = [schema.fields[name] for name in names]
        self._parts = [
            [each for each in self.fields if (each.name in schema.blobs) == part] for part in (RAW, BLOB)
        ]
        # For each file, the bytes of the parts that are read.
        self._bytes = np.array([layout.sizes.sum(1) for layout in self._layouts]) * list(
            map(bool, self._parts)
        )

    def only(self, name: str) -> MindFrames:
        narrow = copy.copy(self)
        narrow._choose([name])
        return narrow

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_totals": {}}

    def count(self, split: int) -> int:
        return int(self._counts[split])

    def count_all(self) -> Indices:
        return self._counts

    def has_index(self) -> bool:
        return True

    def can_seek(self, split: int) -> bool:
        return True

    def stored_bytes(self) -> Indices:
        sizes: Indices = self._bytes.sum(1)
        return sizes

    def mean_row_bytes(self) -> float:
        return int(self._bytes.sum()) / int(self._counts.sum())

    def _spans(self, split: int, rows: Indices, part: int) -> tuple[Indices, Indices]:
        """Where this part of each row begins and ends."""
        if (totals := self._totals.get(split)) is None:
            totals = self._totals[split] = self.index.bounds(split)
        layout = self._layouts[split]
        totals = totals[part * layout.rows :]
        groups = layout.firsts.searchsorted(rows, side="right") - 1
        origins = layout.starts[part, groups] - totals[layout.firsts[groups]].astype(np.int64)
        return origins + totals[rows].astype(np.int64), origins + totals[rows + 1].astype(np.int64)

    def fetch(self, split: int, rows: Indices) -> list[Any]:
        """Rows of one file, best in rising order. A part that holds no wanted column is left empty."""
        piece: list[Any] = [[b""] * len(rows), [b""] * len(rows), np.zeros((len(rows), 2), np.int64)]
        sizes = self._bytes[split].tolist()
        for part, fields in enumerate(self._parts):
            if fields:
                starts, stops = self._spans(split, rows, part)
                piece[part] = _slices(self._files[split], starts, stops, _MINOR * sizes[part] < sum(sizes))
                piece[2][:, part] = starts
        return piece

    def _pieces(self, split: int, start: int, stop: int, size: int) -> Iterator[list[Values]]:
        step = max(1, size * self.count(split) // max(1, int(self._bytes[split].sum())))
        return (self.fetch(split, np.arange(at, min(stop, at + step))) for at in range(start, stop, step))

    def read(self, split: int, skip: int) -> Iterator[list[Values]]:
        return self._pieces(split, skip, self.count(split), _REQUEST_BYTES if self.remote else PIECE_BYTES)

    def read_between(self, split: int, start: int, stop: int) -> Iterator[list[Values]]:
        return self._pieces(split, start, stop, _REQUEST_BYTES)

    def parse(self, piece: list[Any], splits: Indices) -> list[Values]:
        columns: dict[str, Values] = {}
        for part, fields in enumerate(self._parts):
            if fields:
                try:
                    stored = list(piece[part])
                    parsed = (
                        blob_columns(stored, fields, self._schema) if part else raw_columns(stored, fields)
                    )
                except ValueError as error:
                    where = f"the record at byte {piece[2][0][part]} of {self._files[splits[0]].path}"
                    raise ValueError(
                        f"{where}{' or a later one' * (len(splits) > 1)} is bad: {error}"
                    ) from None
                columns.update(zip([field.name for field in fields], parsed))
        return [columns[field.name] for field in self.fields]


class MindSplitReader(ParsingReader):
    _stored: MindFrames

    def __init__(self, frames: MindFrames) -> None:
        super().__init__(frames, [field.name for field in frames.fields], None)
        self.index = frames.index

    def parse_rows(self, piece: list[Values], splits: Indices) -> list[Values]:
        return self._stored.parse(piece, splits)


class MindReader(IndexedReader):
    """After the stored rows come `num_padded` copies of `padded_sample`."""

    def __init__(self, frames: MindFrames, padded_sample: Any = None, num_padded: int = 0) -> None:
        self.columns, self.remote = tuple(field.name for field in frames.fields), frames.remote
        self.index = frames.index
        self._frames, self._firsts = frames, offsets_of(frames.count_all().tolist())
        self.stored_rows, self._num_padded = int(self._firsts[-1]), num_padded
        self._padding = [] if padded_sample is None else padding_row(padded_sample, frames.fields)

    def __len__(self) -> int:
        return self.stored_rows + self._num_padded

    def fingerprint(self) -> str:
        return digest(self._frames.fingerprint(), *(np.asarray(each).tobytes() for each in self._padding))

    def locate(self, index: int) -> str | None:
        split = int(self._firsts.searchsorted(index, side="right")) - 1
        return self._frames.locate(split) if index < self.stored_rows else None

    def row_bytes(self, indices: Indices) -> Indices:
        return np.full(len(indices), int(self._frames.mean_row_bytes()))

    def labels(self, column: str) -> NDArray[Any]:
        narrow = MindReader(self._frames.only(column))
        if (field := narrow._frames.fields[0]).type == "bytes" or field.shape is not None:
            raise ValueError(f"class_column must hold a number or a string for each row, unlike {column!r}")
        firsts = range(0, len(narrow), _LABEL_ROWS)
        rows = (np.arange(first, min(len(narrow), first + _LABEL_ROWS)) for first in firsts)
        return np.concatenate([narrow.read(each, np.empty)[0] for each in rows])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(column[0] for column in self.read(np.array([index]), np.empty))

    def read(self, indices: Indices, allocate: Allocate) -> list[Values]:
        if not len(indices):
            return [[] for _ in self.columns]
        if not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"a row index is outside 0 to {len(self) - 1}")
        if (is_stored := indices < self.stored_rows).all():
            return self._stored(indices)
        columns = map(iter, self.read(indices[is_stored], allocate))
        return [
            [next(rows) if each else pad for each in is_stored] for rows, pad in zip(columns, self._padding)
        ]

    def _stored(self, indices: Indices) -> list[Values]:
        order = indices.argsort()
        rising = indices[order]
        splits = self._firsts.searchsorted(rising, side="right") - 1
        rows = rising - self._firsts[splits]
        cuts = [0, *((splits[1:] != splits[:-1]).nonzero()[0] + 1).tolist(), len(rows)]
        raws, blobs, offsets = zip(
            *(self._frames.fetch(int(splits[a]), rows[a:b]) for a, b in pairwise(cuts))
        )
        back = order.argsort()
        places = back.tolist()
        piece = [list(map(list(chain(*part)).__getitem__, places)) for part in (raws, blobs)]
        return self._frames.parse([*piece, np.concatenate(offsets)[back]], splits[back])

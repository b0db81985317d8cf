"""MindRecord files, read by index or from front to back."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers import mindrecord_file
from mdpipe._readers.contract import IndexedReader
from mdpipe._readers.files import DataFile, digest, read_ranges
from mdpipe._readers.index import Index
from mdpipe._readers.index_entry import Bounds
from mdpipe._readers.mindrecord_file import BLOB, RAW, Header, header_of
from mdpipe._readers.mindrecord_rows import blob_columns, padding_row, raw_columns
from mdpipe._readers.overlap import each_of
from mdpipe._readers.splits import FileSplits
from mdpipe._readers.stored_rows import PIECE_BYTES, ParsingReader
from mdpipe._shm.columns import Allocate, Values

_GAP_BYTES = 2**12  # Rows that lie closer than this are read together.
_REQUEST_BYTES = 2**23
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


def _slices(file: DataFile, starts: Indices, stops: Indices) -> list[bytes]:
    """The bytes of ranges, which come in the order of their rows."""
    gaps = starts[1:] - stops[:-1]
    cuts = [0, *(((gaps < 0) | (gaps > _GAP_BYTES)).nonzero()[0] + 1).tolist(), len(starts)]
    begins, ends, rows = starts.tolist(), stops.tolist(), list[bytes]()
    runs = [(begins[first], ends[last - 1]) for first, last in pairwise(cuts)]
    if file.remote:
        found = list(read_ranges((file, start, stop) for start, stop in runs))
    else:
        with file.open() as stream:
            descriptor = stream.fileno()
            found = [os.pread(descriptor, stop - start, start) for start, stop in runs]
        file.check()
    if len(found) == len(begins):
        return found
    for data, (start, _), (first, last) in zip(found, runs, pairwise(cuts)):
        rows += [data[begin - start : end - start] for begin, end in zip(begins[first:last], ends[first:last])]
    return rows


class MindFrames(FileSplits):
    """The raw part and the blob of each row as they are stored, and their offsets. A split is a file."""

    columns = ("raw", "blob", "offsets")
    reads_in_threads = True

    def __init__(self, files: Sequence[DataFile], names: Sequence[str] | None) -> None:
        self.remote = any(file.remote for file in files)
        headers: list[Header] = each_of(header_of, files, self.remote)
        self._schema = schema = headers[0].schema
        for file, header in zip(files, headers):
            if header.schema != schema:
                raise ValueError(f"{file.path} has another schema than {files[0].path}")
        if missing := [name for name in names or () if name not in schema.fields]:
            raise ValueError(f"columns_list names {missing[0]!r}, and the columns are {list(schema.fields)}")
        self.fields = [schema.fields[name] for name in names or schema.fields]
        self._parts = [[each for each in self.fields if (each.name in schema.blobs) == part] for part in (RAW, BLOB)]
        self._layouts = [header.layout for header in headers]
        self._counts = np.array([layout.rows for layout in self._layouts], np.int64)
        if not self._counts.any():
            raise ValueError(f"{files[0].path} holds no row")
        super().__init__(files, [1] * len(files), self.fields)
        # Each row stands in it twice: for its raw part, and for its blob.
        counts = (2 * self._counts).tolist()
        self.index = Index(files, "mindrecord 1", mindrecord_file.scan, mindrecord_file.from_database, counts)
        self._totals: dict[int, Bounds] = {}  # A shuffle by row visits more files than the index keeps loaded.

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

    def stored_bytes(self) -> list[int]:
        wanted = [bool(fields) for fields in self._parts]
        return [int(layout.sizes[wanted].sum()) for layout in self._layouts]

    def mean_row_bytes(self) -> float:
        return sum(self.stored_bytes()) / int(self._counts.sum())

    def spans(self, split: int, rows: Indices, part: int) -> tuple[Indices, Indices]:
        """Where this part of each row begins and ends."""
        if (totals := self._totals.get(split)) is None:
            totals = self._totals[split] = self.index.bounds(split)
        layout = self._layouts[split]
        totals = totals[part * layout.rows :]
        groups = layout.firsts.searchsorted(rows, side="right") - 1
        origins = layout.starts[part, groups] - totals[layout.firsts[groups]].astype(np.int64)
        return origins + totals[rows].astype(np.int64), origins + totals[rows + 1].astype(np.int64)

    def fetch(self, split: int, rows: Indices, parts: Sequence[Any] | None = None) -> list[Any]:
        """Rising rows of a file. A part that holds no wanted column is left empty."""
        piece: list[Any] = [[b""] * len(rows), [b""] * len(rows), np.zeros((len(rows), 2), np.int64)]
        for part, fields in enumerate(parts or self._parts):
            if fields:
                starts, stops = self.spans(split, rows, part)
                piece[part], piece[2][:, part] = _slices(self._files[split], starts, stops), starts
        return piece

    def _runs(self, split: int, start: int, stop: int, size: int) -> Iterator[Indices]:
        step = max(1, size * self.count(split) // max(1, self.stored_bytes_of(split)))
        return (np.arange(first, min(stop, first + step)) for first in range(start, stop, step))

    def read(self, split: int, skip: int) -> Iterator[list[Values]]:
        return self.read_between(split, skip, self.count(split))

    def read_between(self, split: int, start: int, stop: int) -> Iterator[list[Values]]:
        return iter(())

    def parse(self, piece: list[Any], splits: Indices, parts: Sequence[Any] | None = None) -> dict[str, Values]:
        columns: dict[str, Values] = {}
        for part, fields in enumerate(parts or self._parts):
            if fields:
                try:
                    stored = list(piece[part])
                    parsed = blob_columns(stored, fields, self._schema) if part else raw_columns(stored, fields)
                except ValueError as error:
                    where = f"the record at byte {piece[2][0][part]} of {self._files[splits[0]].path}"
                    raise ValueError(f"{where}{' or a later one' * (len(splits) > 1)} is bad: {error}") from None
                columns.update(zip([field.name for field in fields], parsed))
        return columns

"""Reading tar shards, each a split: from the start, or where the index says that some samples lie."""

from __future__ import annotations

import importlib
import io
import itertools
import marshal
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._plan.errors import Fatal
from mdpipe._readers import samples, splits, tar, tar_bulk
from mdpipe._readers.contract import Unreadable
from mdpipe._readers.files import DataFile, read_ranges
from mdpipe._readers.index import Index
from mdpipe._readers.index_entry import Bounds
from mdpipe._readers.samples import Sample, name_of, samples_of
from mdpipe._readers.splits import FileSplits
from mdpipe._shm.columns import Values

RANGE_BYTES = 2**22  # of a request, when a remote shard is read onward
# The ends of compressed shards' names, and what a decompressor holds at its usual setting.
PACKINGS = {".gz": 2**18, ".tgz": 2**18, ".bz2": 2**22, ".zst": 2**22, ".xz": 2**23}
_SMALL_ROW_BYTES = 2**14
_GROUPED = -1

Piece = list[Values] | Unreadable


def _cuts(bounds: Bounds) -> list[int]:
    """Offsets that cut these rows into ranges of about equal size."""
    first, last = int(bounds[0]), int(bounds[-1])
    targets = np.linspace(first, last, max(1, (last - first) // RANGE_BYTES) + 1).astype(bounds.dtype)
    return sorted({*bounds[bounds.searchsorted(targets)].tolist(), first, last})


def _members(file: DataFile, bounds: Bounds) -> Iterator[tar.Member]:
    if file.remote:
        ranges = [(file, *pair) for pair in itertools.pairwise(_cuts(bounds))]
        for (_, start, _), data in zip(ranges, read_ranges(ranges)):
            yield from samples.members_in(data, start)
        return
    with file.open() as stream:
        stream.seek(start := int(bounds[0]))
        last = int(bounds[-1])
        for member in tar.members(stream, start, size=file.size):
            yield member
            if member[2] >= last:
                return


def _contradicted(file: DataFile, end: int) -> ValueError:
    advice = "delete any index file that lies beside it"
    return ValueError(f"{file.path} has no sample that ends at byte {end}, as its index says; {advice}")


def runs_of(file: DataFile, found: Iterable[Sample], size: int) -> Iterator[list[Sample]]:
    """Samples in lists of about `size` bytes. Those before any damage come out before its error."""
    run: list[Sample] = []
    before = 0
    try:
        for sample in found:
            run.append(sample)
            if sample.end - before >= size:
                file.check()
                yield run
                run, before = [], sample.end
    except ValueError:
        if run:
            file.check()
            yield run
        raise
    file.check()
    if run:
        yield run


class Shards(FileSplits):
    """Its rows are samples that are not yet decoded, as a shuffle holds them. `sample` opens one.

    A row is its bytes in the shard, and their offset. One that was found by reading onward has been
    parsed already, so it is the marshalled `Sample`, with an offset of -1.
    """

    columns: Sequence[str] = ("stored", "offset")
    reads_in_threads = True

    def __init__(
        self,
        files: Sequence[DataFile],
        index: Index,
        row_bytes: float,
        is_plain: bool,
        options: object = None,
    ) -> None:
        """`row_bytes` and `is_plain`, that is uncompressed, describe the first shard."""
        super().__init__(files, [1] * len(files), options)
        self.index, self._row_bytes = index, row_bytes
        self._names_tell = is_plain or self._packing(0) > 0

    def _packing(self, split: int) -> int:
        return PACKINGS.get("." + name_of(self._files[split]).lower().rpartition(".")[2], 0)

    def prepare(self) -> None:
        if not all(map(self.can_seek, range(self.num_splits))):
            importlib.import_module("xopen")

    def count(self, split: int) -> int:
        return int(self.index.counts()[split])

    def count_all(self) -> NDArray[np.int64]:
        return self.index.counts()

    def has_index(self) -> bool:
        return self.index.is_complete()

    def can_seek(self, split: int) -> bool:
        """By its name, which costs no request. A wrong answer costs only time."""
        return self._names_tell and not self._packing(split)

    def stored_bytes(self) -> list[int]:
        return [file.size for file in self._files]

    def mean_row_bytes(self) -> float:
        return self._row_bytes

    def open_split_bytes(self) -> int:
        return max(map(self._packing, range(self.num_splits)))

    def read(self, split: int, skip: int) -> Iterator[Piece]:
        if skip or not self.has_small_rows or not self.can_seek(split):
            return self._grouped(split, self.samples(split, skip))
        return self._in_bulk(split)

    @property
    def has_small_rows(self) -> bool:
        return self._row_bytes < _SMALL_ROW_BYTES

    def _in_bulk(self, split: int) -> Iterator[Piece]:
        """Stored rows for as long as the headers are usual, and then parsed ones."""
        file, bounds, data = self._files[split], array("q", [0]), b""
        with samples.explained(file), file.open() as stream:
            while ends := tar_bulk.sample_ends(data := data + stream.read(splits.PIECE_BYTES // 4)):
                file.check()
                starts = [0, *ends[:-1]]
                yield [[data[low:high] for low, high in zip(starts, ends)], np.add(starts, bounds[-1])]
                bounds.extend(np.add(ends, bounds[-1]).tolist())
                data = data[ends[-1] :]
            if len(bounds) > 1:
                rest: Any = io.BytesIO(data) if stream.tell() == file.size else stream
                stream.seek(bounds[-1])
                yield from self._grouped(
                    split, self._noted(split, tar.members(rest, bounds[-1]), bounds, False)
                )
                return
        yield from self._grouped(split, self.samples(split, 0))

    def read_between(self, split: int, start: int, stop: int) -> Iterator[Piece]:
        if (bounds := self.index.bounds_if_any(split)) is None:
            yield from self._grouped(split, self.samples(split, start, stop))
        elif len(ends := bounds[start : stop + 1].astype(np.int64)) > 1:
            data = self._files[split].read(int(ends[0]), int(ends[-1]))
            yield [[data[low:high] for low, high in itertools.pairwise((ends - ends[0]).tolist())], ends[:-1]]

    def _grouped(self, split: int, found: Iterable[Sample]) -> Iterator[Piece]:
        for run in runs_of(self._files[split], found, splits.PIECE_BYTES // 4):
            yield [[marshal.dumps(tuple(sample)) for sample in run], np.full(len(run), _GROUPED)]

    def sample(self, split: int, stored: bytes, offset: int) -> Sample:
        if offset == _GROUPED:
            return Sample(*marshal.loads(stored))
        try:
            found = list(samples_of(samples.members_in(stored, offset)))
            if len(found) == 1 and found[0].end == offset + len(stored):
                return found[0]
            cause = str(_contradicted(self._files[split], offset + len(stored)))
        except tar.Damaged as error:
            cause = f"{self._files[split].path} is damaged, or is not as its index says: {error}"
        self.index.forget(split)
        raise Fatal(cause)  # as it would be with no index

    def samples(self, split: int, start: int, stop: int | None = None) -> Iterator[Sample]:
        bounds = self.index.stored(split, search=start > 0)
        if bounds is None:
            yield from itertools.islice(self._from_start(split), start, stop)
        elif len(bounds := bounds[start : None if stop is None else stop + 1]) > 1:
            yield from self._within(split, bounds)

    def _from_start(self, split: int) -> Iterator[Sample]:
        with samples.opened(self._files[split], tar.MAX_MEMBER_BYTES) as (members, compressed):
            yield from self._noted(split, members, array("q", [0]), compressed)

    def _noted(
        self, split: int, members: Iterable[tar.Member], bounds: array[int], compressed: bool
    ) -> Iterator[Sample]:
        """A shard that is read to its end has been indexed on the way."""
        for sample in samples_of(members):
            bounds.append(sample.end)
            yield sample
        (file := self._files[split]).check()
        self.index.keep(split, samples.index_entry(file, bounds, compressed))

    def _within(self, split: int, bounds: Bounds) -> Iterator[Sample]:
        file = self._files[split]
        try:
            with samples.explained(file):
                found = samples_of(_members(file, bounds))
                for end in map(int, bounds[1:]):
                    if (sample := next(found, None)) is None or sample.end != end:
                        raise _contradicted(file, end)
                    yield sample
        except ValueError:
            self.index.forget(split)
            raise

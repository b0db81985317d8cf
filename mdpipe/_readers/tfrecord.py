"""TFRecord files of tf.Example messages. A split is a file."""

from __future__ import annotations

import io
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers import tfrecord_file as framing
from mdpipe._readers.example import ExampleParser, Feature, features_of
from mdpipe._readers.files import DataFile
from mdpipe._readers.index import Index
from mdpipe._readers.splits import FileSplits
from mdpipe._readers.stored_rows import PIECE_BYTES, ParsingReader
from mdpipe._readers.tfrecord_file import HEAD, TAIL
from mdpipe._shm.columns import Values

_SAMPLED_ROWS, _SAMPLED_BYTES = 16, 2**19


def _pieces(found: Iterable[tuple[int, bytes]], start: int) -> Iterator[list[Values]]:
    records: list[bytes] = []
    offsets, failure = [start], None
    try:
        for end, record in found:
            records.append(record)
            offsets.append(end)
            if end - offsets[0] >= PIECE_BYTES:
                yield [records, np.array(offsets[:-1], np.int64)]
                records, offsets = [], [end]
    except ValueError as error:  # The records before the damage are good.
        failure = error
    if records:
        yield [records, np.array(offsets[:-1], np.int64)]
    if failure is not None:
        raise failure


class TFRecordFrames(FileSplits):
    """Each record as it is stored, and its offset."""

    columns = ("record", "offset")
    reads_in_threads = True

    def __init__(self, files: Sequence[DataFile], compression: str | None) -> None:
        self.compression = compression or framing.compression_of(files[0].read(0, HEAD))
        super().__init__(files, [1] * len(files), self.compression)
        dali = None if self.compression else framing.from_dali
        self.index = Index(
            files, f"tfrecord 1 {self.compression}", partial(framing.scan, self.compression), dali
        )

    def first_records(self) -> tuple[int, list[tuple[int, bytes]]]:
        """The first file that has any, and the offset and bytes of a few."""
        found: list[tuple[int, bytes]] = []
        for number, file in enumerate(self._files):
            with framing.opened(file, self.compression) as stream:
                try:
                    for end, record in framing.records(stream, file, 0, self.compression):
                        found.append((end - len(record), record))
                        if len(found) == _SAMPLED_ROWS or end > _SAMPLED_BYTES:
                            break
                except ValueError:  # Reading gets there in its turn.
                    if not found:
                        raise
            if found:
                return number, found
        raise ValueError(f"{self._files[0].path} holds no record")

    @cached_property
    def _mean_row_bytes(self) -> float:
        return float(np.mean([len(record) for _, record in self.first_records()[1]]))

    def mean_row_bytes(self) -> float:
        return self._mean_row_bytes

    def place(self, split: int, offset: int) -> str:
        return framing.place(self._files[split], offset, self.compression)

    def count(self, split: int) -> int:
        return int(self.index.counts()[split])

    def count_all(self) -> NDArray[np.int64]:
        return self.index.counts()

    def has_index(self) -> bool:
        return self.index.is_complete()

    def can_seek(self, split: int) -> bool:
        return not self.compression

    def stored_bytes(self) -> list[int]:
        return [file.size for file in self._files]

    def read(self, split: int, skip: int) -> Iterator[list[Values]]:
        file = self._files[split]
        bounds = self.index.stored(split, search=True) if skip and not self.compression else None
        start = 0 if bounds is None else int(bounds[skip])
        with framing.opened(file, self.compression, start) as stream:
            found = framing.records(stream, file, start, self.compression)
            if bounds is None:
                found = self._indexing(split, found)
                start = max((end for end, _ in islice(found, skip)), default=0)
            for piece in _pieces(found, start):
                file.check()
                yield piece

    def _indexing(self, split: int, found: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        """A file that is read to its end has been indexed on the way."""
        bounds = array("q", [0])
        for each in found:
            bounds.append(each[0])
            yield each
        self._files[split].check()
        self.index.keep(split, len(bounds) - 1 if self.compression else bounds)

    def read_between(self, split: int, start: int, stop: int) -> Iterator[list[Values]]:
        file, bounds = self._files[split], self.index.bounds(split)[start : stop + 1].tolist()
        data = file.read(bounds[0], bounds[-1])
        found = [(end, data[begin - bounds[0] : end - bounds[0]]) for begin, end in pairwise(bounds)]
        try:
            if any(framing.length_in(record[:HEAD]) != len(record) - HEAD - TAIL for _, record in found):
                found = list(framing.records(io.BytesIO(data), file, bounds[0], ""))  # which names the fault
            if [end for end, _ in found] != bounds[1:]:
                raise ValueError(f"{self.place(split, bounds[0])}, or one soon after, has another length")
        except ValueError as error:
            self.index.forget(split)
            raise ValueError(f"{error}, unless an index file beside it is out of date") from None
        yield from _pieces(found, bounds[0])


class TFRecordReader(ParsingReader):
    _stored: TFRecordFrames

    def __init__(
        self,
        files: Sequence[DataFile],
        compression: str | None,
        features: Sequence[Feature] | None,
        names: Sequence[str] | None,
    ) -> None:
        """With no `features`, they are those of the first sound record, or those of them in `names`."""
        frames = TFRecordFrames(files, compression)
        self._features = features or self._first_features(frames, names)
        self.index = frames.index
        super().__init__(frames, [feature.name for feature in self._features], self._features)

    @staticmethod
    def _first_features(frames: TFRecordFrames, names: Sequence[str] | None) -> list[Feature]:
        split, found = frames.first_records()
        sound = framing.are_sound([record for _, record in found])
        offset, record = found[int(sound.argmax())]
        try:
            if not sound.any():
                raise ValueError("it fails its CRC")
            return features_of(record[HEAD:-TAIL], names)
        except ValueError as error:
            raise ValueError(
                f"the columns cannot be taken from {frames.place(split, offset)}: {error}"
            ) from None

    @cached_property
    def _parser(self) -> ExampleParser:
        return ExampleParser(self._features)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_parser"}

    def parse_rows(self, piece: list[Values], splits: NDArray[np.int64]) -> list[Values]:
        records: list[bytes] = list(piece[0])
        try:
            if not framing.are_sound(records).all():
                raise ValueError("it fails its CRC")
            return self._parser.columns([(record, HEAD, len(record) - TAIL) for record in records])
        except ValueError as error:
            where = self._stored.place(int(splits[0]), int(piece[1][0]))
            raise ValueError(f"{where}{' or a later one' * (len(records) > 1)} is bad: {error}") from None

"""WebDataset's samples as rows: which fields make the columns, and their values."""

from __future__ import annotations

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers import samples, saved, splits, tar, tar_bulk
from mdpipe._readers.contract import Unreadable
from mdpipe._readers.fields import decoder_of
from mdpipe._readers.files import DataFile
from mdpipe._readers.index import Index
from mdpipe._readers.samples import KEY, Sample, samples_of
from mdpipe._readers.shards import Piece, Shards, runs_of
from mdpipe._shm.columns import Values

URL = "__url__"
_SAMPLED_ROWS = _SAMPLED_FILES = 16
_SAMPLED_BYTES = 2**19
_LEAST_FOR_BULK = 16

Fields = dict[str, tuple[str, ...]]
"""For each column, the fields that may hold it. The first that a sample has is taken."""


class _Head(NamedTuple):
    """The start of the first shard that has samples."""

    file: DataFile
    first: list[Sample]
    saved_columns: Fields
    compressed: bool


def _saved_columns(file: DataFile, content: bytes | None) -> Fields:
    document = json.loads(content or b"")
    saved.check_version(document["version"], file.path)
    stems = document["columns"]
    return {name: tuple(stem + ending for ending in saved.TAR_EXTENSIONS) for name, stem in stems.items()}


def _head(files: Sequence[DataFile]) -> _Head:
    for file in files[:_SAMPLED_FILES]:
        with samples.opened(file, _SAMPLED_BYTES) as (members, compressed):
            leading = list(itertools.islice(members, 1))
            is_saved = leading and leading[0][0] == saved.TAR_MEMBER.encode()
            head = _Head(file, [], _saved_columns(file, leading[0][1]) if is_saved else {}, compressed)
            for sample in samples_of(itertools.chain(leading, members)):
                head.first.append(sample)
                if len(head.first) == _SAMPLED_ROWS or sample.end > _SAMPLED_BYTES:
                    break
        if head.first:
            return head
    raise ValueError(f"{files[0].path} holds no sample: no member is named as KEY.FIELD, like 001.jpg")


def _usual_fields(head: _Head) -> Fields:
    counts = Counter(field for sample in head.first for field in sample.fields if field != KEY)
    usual = [field for field in counts if 2 * counts[field] > len(head.first)] or list(counts)
    if rare := [field for field in counts if field not in usual]:
        message = "few of the first samples of %s have %s, so only %s are read; choose with `columns`"
        logging.getLogger("mdpipe").warning(message, head.file.path, rare, usual)
    return {field: (field,) for field in usual}


def _chosen_fields(columns: Sequence[str], known: Fields) -> Fields:
    chosen = {
        name if name in known else name.partition(";")[0]: known.get(name) or tuple(name.lower().split(";"))
        for name in columns
    }
    if len(chosen) < len(columns) or "" in chosen:
        raise ValueError(f"each of columns must begin with a field of its own, unlike {list(columns)}")
    return chosen


def _transposed(rows: Sequence[Sequence[Any]]) -> list[Values]:
    return list(map(list, zip(*rows)))


class WebDatasetReader(Shards):
    def __init__(
        self, files: Sequence[DataFile], columns: Sequence[str] | None, counts: Sequence[int] | None = None
    ) -> None:
        head = _head(files)
        known = head.saved_columns
        self.fields = (known or _usual_fields(head)) if columns is None else _chosen_fields(columns, known)
        self.columns = tuple(self.fields)
        self._decoders = [[(field, decoder_of(field)) for field in each] for each in self.fields.values()]
        self._wants_url = any(URL in each for each in self.fields.values())
        index = Index(files, "webdataset 1", samples.scan, samples.from_dali, counts)
        layout = files, index, head.first[-1].end / len(head.first), not head.compressed
        super().__init__(*layout, self.fields)
        self._unparsed = Shards(*layout)

    def unparsed(self) -> Shards:
        return self._unparsed

    def parse_rows(self, piece: list[Values], splits: NDArray[np.int64]) -> list[Values]:
        stored, offsets = list(piece[0]), np.asarray(piece[1])
        is_raw = offsets >= 0
        columns = self._in_bulk_columns(list(itertools.compress(stored, is_raw.tolist())))
        if columns is not None and is_raw.all():
            return columns
        ready = zip(*columns or ())
        rows = zip(splits.tolist(), stored, offsets.tolist())
        return _transposed(
            [
                next(ready) if columns and row[2] >= 0 else self._row(self._files[row[0]], self.sample(*row))
                for row in rows
            ]
        )

    def _in_bulk_columns(self, stored: list[bytes]) -> list[Values] | None:
        """None if the rows must be taken one at a time. A bad one raises, and is then found that way."""
        suits = len(stored) >= _LEAST_FOR_BULK and self.has_small_rows and not self._wants_url
        if not suits or (found := tar_bulk.alike(stored)) is None:
            return None
        contents = found[1] | {KEY: found[0]}
        chosen = [next((pair for pair in choices if pair[0] in contents), None) for choices in self._decoders]
        if not all(chosen) or KEY in found[1]:
            return None
        return [list(map(decode, contents[field])) for field, decode in filter(None, chosen)]

    def read(self, split: int, skip: int) -> Iterator[Piece]:
        return self._decoded(split, self.samples(split, skip))

    def read_between(self, split: int, start: int, stop: int) -> Iterator[Piece]:
        self.index.bounds_if_any(split)  # A list of wids gives counts, but no offsets.
        return self._decoded(split, self.samples(split, start, stop))

    def _decoded(self, split: int, found: Iterator[Sample]) -> Iterator[Piece]:
        file = self._files[split]
        for run in runs_of(file, found, splits.PIECE_BYTES):
            rows: list[list[Any]] = []
            for sample in run:
                try:
                    rows.append(self._row(file, sample))
                except ValueError as error:
                    if rows:
                        yield _transposed(rows)
                        rows = []
                    yield Unreadable(error)
            if rows:
                yield _transposed(rows)

    def _row(self, file: DataFile, sample: Sample) -> list[Any]:
        fields, row = sample.fields, []
        if sample.repeated is not None:
            raise _bad(file, sample, f"has the field {sample.repeated!r} twice")
        if self._wants_url:
            fields[URL] = file.path.encode("utf-8", "surrogateescape")
        for choices in self._decoders:
            for field, decode in choices:  # noqa: B007
                if field in fields:
                    break
            else:
                others = [name for name in fields if name not in (KEY, URL)]
                raise _bad(file, sample, f"lacks the field {choices[0][0]!r}; it has {others}")
            if (content := fields[field]) is None:
                raise _bad(file, sample, f"has a field {field!r} of over {tar.MAX_MEMBER_BYTES} bytes")
            try:
                row.append(decode(content))
            except Exception as error:
                what = f"has a field {field!r} that cannot be decoded: {error!s:.200}"
                raise _bad(file, sample, what) from None
        return row


def _bad(file: DataFile, sample: Sample, what: str) -> ValueError:
    key = tar.shown(sample.fields[KEY] or b"")
    return ValueError(f"the sample {key} of {file.path}, before byte {sample.end}, {what}")

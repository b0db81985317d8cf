"""WebDataset's tar shards. A split is a shard."""

from __future__ import annotations

import importlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mdpipe._readers import samples, saved, splits, tar
from mdpipe._readers.contract import Unreadable
from mdpipe._readers.fields import decoder_of
from mdpipe._readers.files import DataFile, read_ranges
from mdpipe._readers.index import Index
from mdpipe._readers.index_entry import Bounds
from mdpipe._readers.samples import KEY, Sample, samples_of
from mdpipe._readers.splits import FileSplits
from mdpipe._shm.columns import Values

URL = "__url__"
RANGE_BYTES = 2**21  # of a request, where the index says which bytes are needed
_SAMPLED_ROWS = _SAMPLED_FILES = 16
_SAMPLED_BYTES = 2**19

Fields = dict[str, tuple[str, ...]]
"""For each column, the fields that may hold it. The first that a sample has is taken."""


def _saved_columns(file: DataFile, content: bytes | None) -> Fields:
    document = json.loads(content or b"")
    saved.check_version(document["version"], file.path)
    stems = document["columns"]
    return {name: tuple(stem + ending for ending in saved.TAR_EXTENSIONS) for name, stem in stems.items()}


def _usual_fields(file: DataFile, first: list[Sample]) -> Fields:
    counts = Counter(field for sample in first for field in sample.fields if field != KEY)
    usual = [field for field in counts if 2 * counts[field] > len(first)] or list(counts)
    if rare := [field for field in counts if field not in usual]:
        message = "few of the first samples of %s have %s, so only %s are read; choose with `columns`"
        logging.getLogger("mdpipe").warning(message, file.path, rare, usual)
    return {field: (field,) for field in usual}


def _inspect(files: Sequence[DataFile], columns: Sequence[str] | None) -> Fields:
    known: Fields = {}
    for file in files[:_SAMPLED_FILES]:
        with samples.opened(file, _SAMPLED_BYTES) as (members, _):
            if (head := next(members, None)) is None:
                continue
            if head[0] == saved.TAR_MEMBER.encode():
                known = _saved_columns(file, head[1])
            elif columns is None:
                first: list[Sample] = []
                for sample in samples_of(itertools.chain([head], members)):
                    first.append(sample)
                    if len(first) == _SAMPLED_ROWS or sample.end > _SAMPLED_BYTES:
                        break
                if not (known := _usual_fields(file, first)):
                    continue
        break
    if columns is None:
        if not known:
            raise ValueError(
                f"{files[0].path} holds no sample: no member is named as KEY.FIELD, like 001.jpg"
            )
        return known
    chosen = {
        name if name in known else name.partition(";")[0]: known.get(name) or tuple(name.lower().split(";"))
        for name in columns
    }
    if len(chosen) < len(columns) or "" in chosen:
        raise ValueError(f"each of columns must begin with a field of its own, unlike {list(columns)}")
    return chosen


def _cuts(bounds: Bounds) -> list[int]:
    """Offsets that cut these rows into ranges of about equal size."""
    first, last = int(bounds[0]), int(bounds[-1])
    targets = np.linspace(first, last, max(1, (last - first) // RANGE_BYTES) + 1).astype(bounds.dtype)
    return sorted({*bounds[bounds.searchsorted(targets)].tolist(), first, last})


class WebDatasetReader(FileSplits):
    def __init__(
        self, files: Sequence[DataFile], columns: Sequence[str] | None, counts: Sequence[int] | None = None
    ) -> None:
        self.fields = _inspect(files, columns)
        self.columns = tuple(self.fields)
        super().__init__(files, [1] * len(files), self.fields)
        self._decoders = [[(field, decoder_of(field)) for field in each] for each in self.fields.values()]
        self.index = Index(files, "webdataset 1", samples.scan, samples.from_dali, counts)

    def prepare(self) -> None:
        if not all(file.path.endswith(".tar") for file in self._files):
            importlib.import_module("xopen")

    def count(self, split: int) -> int:
        return int(self.index.counts()[split])

    def read(self, split: int, skip: int, stop: int | None = None) -> Iterator[list[Values] | Unreadable]:
        file = self._files[split]
        bounds = self.index.stored(split, search=skip > 0)
        if bounds is None:
            found: Iterable[Sample] = itertools.islice(self._from_start(split), skip, stop)
        else:
            found = self._within(split, bounds[skip : None if stop is None else stop + 1])
        for piece in self._pieces(file, found):
            file.check()
            yield piece

    def _from_start(self, number: int) -> Iterator[Sample]:
        """A shard that is read to its end has been indexed on the way."""
        file, bounds = self._files[number], [0]
        with samples.opened(file, tar.MAX_MEMBER_BYTES) as (members, compressed):
            for sample in samples_of(members):
                bounds.append(sample.end)
                yield sample
        file.check()
        self.index.keep(number, samples.index_entry(file, bounds, compressed))

    def _members(self, file: DataFile, bounds: Bounds) -> Iterator[tar.Member]:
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

    def _within(self, number: int, bounds: Bounds) -> Iterator[Sample]:
        if len(bounds) < 2:
            return
        file = self._files[number]
        try:
            with samples.explained(file):
                found = samples_of(self._members(file, bounds))
                for end in map(int, bounds[1:]):
                    if (sample := next(found, None)) is None or sample.end != end:
                        raise ValueError(
                            f"{file.path} has no sample that ends at byte {end}, as its index says; "
                            "delete any index file that lies beside it"
                        )
                    yield sample
        except ValueError:
            self.index.forget(number)
            raise

    def _pieces(self, file: DataFile, found: Iterable[Sample]) -> Iterator[list[Values] | Unreadable]:
        rows: list[list[Any]] = []
        url, limit = file.path.encode("utf-8", "surrogateescape"), 0
        try:
            for sample in found:
                if not rows:
                    limit = sample.end + splits.PIECE_BYTES
                sample.fields[URL] = url
                row = self._row(file, sample)
                if isinstance(row, list):
                    rows.append(row)
                    if sample.end < limit:
                        continue
                if rows:
                    yield list(map(list, zip(*rows)))
                    rows = []
                if isinstance(row, Unreadable):
                    yield row
        except ValueError:  # The rows before the damage are good.
            if rows:
                yield list(map(list, zip(*rows)))
            raise
        if rows:
            yield list(map(list, zip(*rows)))

    def _row(self, file: DataFile, sample: Sample) -> list[Any] | Unreadable:
        fields, row = sample.fields, []
        if sample.repeated is not None:
            return _bad(file, sample, f"has the field {sample.repeated!r} twice")
        for choices in self._decoders:
            for field, decode in choices:  # noqa: B007
                if field in fields:
                    break
            else:
                others = [name for name in fields if name not in (KEY, URL)]
                return _bad(file, sample, f"lacks the field {choices[0][0]!r}; it has {others}")
            if (content := fields[field]) is None:
                return _bad(file, sample, f"has a field {field!r} of over {tar.MAX_MEMBER_BYTES} bytes")
            try:
                row.append(decode(content))
            except Exception as error:
                return _bad(file, sample, f"has a field {field!r} that cannot be decoded: {error!s:.200}")
        return row


def _bad(file: DataFile, sample: Sample, what: str) -> Unreadable:
    key = tar.shown(sample.fields[KEY] or b"")
    return Unreadable(ValueError(f"the sample {key} of {file.path}, before byte {sample.end}, {what}"))

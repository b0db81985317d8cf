"""tf.Example messages as columns, without a protobuf library.

An Example's field 1 is its Features, whose field 1 repeats: an entry with a name (1) and a Feature (2).
A Feature is a list of byte strings (1), float32s (2) or int64s (3), and each list has its values in field 1.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.shapes import Shape, fits, fitted, floats, rows_of, sizes_of
from mdpipe._shm.columns import Values

MISSING, UNSET, BYTES, FLOATS, INTS = range(-1, 4)
_KIND_NAMES = ("no list", "byte strings", "floats", "integers")
_DEFAULT_TYPES = {BYTES: "uint8", FLOATS: "float32", INTS: "int64"}
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_UNPACKED = {BYTES: _SIZED, FLOATS: _FIXED32, INTS: _VARINT}
_MAX_HEADS, _MAX_HEAD_BYTES = 2**14, 256
_NO_HEAD = b"", 0, 2**63, 0, 0
_MAX_PADDED_BYTES = 2**26

Span = tuple[int, int]
Field = tuple[int, int, int, int]  # its number, its wire type, and where its value begins and ends


@dataclass(frozen=True)
class Feature:
    """A column, as a schema declares it or as the first record has it."""

    name: str
    type: str  # a NumPy name, or "string"
    shape: Shape | None = None  # None: a vector of any length
    kind: int | None = None  # set if no schema asked for a conversion, so that every record must agree


def _varint(data: bytes, at: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while at < end and shift < 70:
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7
    raise ValueError("it is not a tf.Example: a number has no end")


def _field(data: bytes, at: int, end: int) -> Field:
    tag, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at, end)
    wire = tag & 7
    if wire == _SIZED:
        size, at = (data[at], at + 1) if at < end and data[at] < 128 else _varint(data, at, end)
        stop = at + size
    elif wire == _VARINT:
        stop = _varint(data, at, end)[1]
    else:
        stop = at + (8 if wire == _FIXED64 else 4 if wire == _FIXED32 else end)
    if stop > end or tag < 8:
        raise ValueError("it is not a tf.Example: a field is malformed")
    return tag >> 3, wire, at, stop


def _fields(data: bytes, at: int, end: int) -> Iterator[Field]:
    while at < end:
        field = _field(data, at, end)
        yield field
        at = field[3]


def _entry(data: bytes, at: int, end: int) -> tuple[bytes, int, list[Field]]:
    """A feature's name, its kind, and the fields that hold its values."""
    name, kind, values = b"", UNSET, list[Field]()
    for number, wire, begin, stop in _fields(data, at, end):
        if (number, wire) == (1, _SIZED):
            name = data[begin:stop]
        elif (number, wire) == (2, _SIZED):
            for listed in _fields(data, begin, stop):
                if listed[1] == _SIZED and listed[0] in _UNPACKED:
                    if listed[0] != kind:  # a list of the same kind adds to the one before
                        kind, values = listed[0], []
                    wires = _SIZED, _UNPACKED[kind]
                    values += [
                        each for each in _fields(data, *listed[2:]) if each[0] == 1 and each[1] in wires
                    ]
    return name, kind, values


def _messages(data: bytes, at: int, end: int) -> list[Span]:
    """The values of a message's field 1."""
    return [each[2:] for each in _fields(data, at, end) if each[:2] == (1, _SIZED)]


def features_of(record: bytes, names: Sequence[str] | None) -> list[Feature]:
    """The columns that a record has, in sorted order, or those of them that are named."""
    entries = [each for span in _messages(record, 0, len(record)) for each in _messages(record, *span)]
    kinds = {name.decode(): kind for name, kind, _ in (_entry(record, *span) for span in entries)}
    if not kinds:
        raise ValueError("it has no features")
    features = []
    for name in names or sorted(kinds):
        if name not in kinds:
            raise ValueError(f"it has no feature {name!r}, only {sorted(kinds)}")
        if kinds[name] == UNSET:
            raise ValueError(f"its feature {name!r} has no list of values; leave it out of columns_list")
        features.append(Feature(name, _DEFAULT_TYPES[kinds[name]], None, kinds[name]))
    return features


class ExampleParser:
    """All that comes before a feature's values, its head, follows from their name, kind and size.

    So a head that has been parsed once is recognised by comparing bytes, which is several times as fast.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features
        self._numbers = {feature.name.encode(): number for number, feature in enumerate(features)}
        # By an entry's place and first bytes: its head, the head's size, its own size, its column and kind.
        self._heads: dict[tuple[int, bytes], tuple[bytes, int, int, int, int]] = {}

    def columns(self, records: Iterable[tuple[bytes, int, int]]) -> list[Values]:
        """Each record is a buffer, and where it begins and ends there. A bad one is a ValueError."""
        heads, rows = self._heads, []
        blank: list[Any] = [(MISSING, None)] * (len(self._features) + 1)  # One more takes unwanted features.
        for data, begin, stop in records:
            view, row = memoryview(data), blank.copy()
            while begin < stop:
                number, wire, at, begin = _field(data, begin, stop)
                end, place = begin if number == 1 and wire == _SIZED else at, 0
                while at < end:
                    head, skip, size, column, kind = heads.get((place, data[at : at + 4]), _NO_HEAD)
                    if at + size <= end and data.startswith(head, at):
                        row[column] = kind, view[at + skip : at + size]
                        at += size
                    else:
                        at = self._parse(data, at, end, place, row)
                    place += 1
            rows.append(row)
        return [_column(feature, cells) for feature, cells in zip(self._features, zip(*rows))]

    def _parse(self, data: bytes, at: int, end: int, place: int, row: list[Any]) -> int:
        """Put the values of the entry at `at` in the row, and return where it ends."""
        number, wire, begin, stop = _field(data, at, end)
        if (number, wire) != (1, _SIZED):
            return stop
        name, kind, values = _entry(data, begin, stop)
        column = self._numbers.get(name, -1)
        parts = [memoryview(data)[first:last] for _, _, first, last in values]
        if len(parts) == 1:
            row[column] = kind, parts[0]
            _, wire, first, last = values[0]
            if wire == _SIZED and last == stop and first - at < _MAX_HEAD_BYTES:
                if len(self._heads) > _MAX_HEADS:
                    self._heads.clear()
                self._heads[place, data[at : at + 4]] = data[at:first], first - at, stop - at, column, kind
        elif kind == BYTES or column < 0:
            row[column] = kind, parts
        elif any(len(part) % 4 if kind == FLOATS else len(part) and part[-1] > 127 for part in parts):
            raise ValueError(f"column {name.decode()!r} ends in the middle of a number")
        else:
            row[column] = kind, b"".join(parts)
        return stop


def _column(feature: Feature, cells: Sequence[tuple[int, Any]]) -> Values:
    kinds, parts = map(list, zip(*cells))
    name, kind, shape = feature.name, kinds[0], (-1,) if feature.shape is None else feature.shape
    if kinds.count(kind) < len(kinds):
        return [_row(_column(feature, [cell])) for cell in cells]
    if kind == MISSING:
        raise ValueError(f"it has no feature {name!r}")
    if kind == UNSET:
        raise ValueError(f"its feature {name!r} has no list of values")
    if feature.kind not in (None, kind):
        first = _KIND_NAMES[feature.kind or 0]
        raise ValueError(f"its feature {name!r} has {_KIND_NAMES[kind]}, and the first record's has {first}")
    if kind == BYTES and feature.type == "string":
        return [_text(name, part, shape) for part in parts]
    if kind == BYTES and feature.type == "uint8":
        return [_bytes(feature, part) for part in parts]
    if kind == BYTES or feature.type == "string":
        raise ValueError(
            f"its feature {name!r} has {_KIND_NAMES[kind]}, which cannot be read as {feature.type}"
        )
    flat, counts = floats(name, parts, np.dtype("<f4")) if kind == FLOATS else _varints(name, parts)
    with np.errstate(invalid="ignore", over="ignore"):
        return rows_of(name, flat.astype(feature.type), counts, shape)


def _row(column: Values) -> Any:
    return column[0] if isinstance(column, list) else column[0, ...]


def _text(name: str, part: Any, shape: Shape) -> Any:
    try:
        texts = [str(each, "utf-8") for each in (part if isinstance(part, list) else [part])]
    except UnicodeDecodeError:
        raise ValueError(f"its feature {name!r} is not UTF-8 text; read it as uint8") from None
    shape = fitted(name, shape, len(texts))
    return np.array(texts, str).reshape(shape) if shape else texts[0]


def _bytes(feature: Feature, part: Any) -> NDArray[np.uint8]:
    """As in MindSpore, several strings are joined: with no schema, after spaces have made them equal."""
    name, shape, count = feature.name, feature.shape or (), 1
    if isinstance(part, list):
        count, width = len(part), 0 if feature.kind is None else max(map(len, part), default=0)
        if count * width > max(_MAX_PADDED_BYTES, 8 * sum(map(len, part))):
            raise ValueError(
                f"padding the strings of {name!r} would take {count * width} bytes; give a schema"
            )
        part = b"".join([bytes(each).ljust(width) for each in part])
    array = np.frombuffer(part, np.uint8)
    is_flat = feature.shape is None or (-1 in shape and fits(shape, count))  # it then counts the strings
    return array if is_flat else array.reshape(fitted(name, shape, len(array)))


def _varints(name: str, parts: list[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The integers in these buffers, end to end, and how many each has."""
    data, sizes = np.frombuffer(b"".join(parts), np.uint8), sizes_of(parts)
    is_last = data < 128
    if is_last.all():
        return data, sizes
    stops = sizes.cumsum()
    if not is_last[stops[sizes > 0] - 1].all():
        raise ValueError(f"column {name!r} ends in the middle of a number")
    lasts = is_last.nonzero()[0]
    # A number's last byte has its highest bits, so each round adds a byte from further back.
    values, longer, at = data[lasts].astype(np.int64), np.arange(len(lasts)), lasts
    for _ in range(10):
        byte = data[at - 1]  # Before the first number, this wraps round to a last byte, as it should.
        more = (byte > 127).nonzero()[0]
        if not len(more):
            return values, np.diff(lasts.searchsorted(stops), prepend=0)
        longer, at = longer[more], at[more] - 1
        values[longer] = values[longer] << 7 | byte[more] & 127
    raise ValueError(f"column {name!r} has a number of more than ten bytes")

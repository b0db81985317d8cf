"""MindRecord's raw parts and blobs as columns. A bad one is a ValueError."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.mindrecord_file import PREFIX, Field, Schema
from mdpipe._readers.shapes import fitted, floats, rows_of, sizes_of
from mdpipe._shm.columns import Values

_BIG_SIZE = struct.Struct(">Q").unpack_from
# For each byte of two-bit codes, the widths of its four integers.
_WIDTHS = (
    (1 << (np.arange(256)[:, None] >> [6, 4, 2, 0] & 3)).astype(np.uint8, order="C").view(np.uint32)[:, 0]
)


def _check_lengths(parts: list[bytes]) -> None:
    if (np.frombuffer(b"".join([part[:PREFIX] for part in parts]), "<i8") != sizes_of(parts) - PREFIX).any():
        raise ValueError("its length is not the one in the index")


def raw_columns(parts: list[bytes], fields: Sequence[Field]) -> list[Values]:
    _check_lengths(parts)
    try:
        rows = [msgpack.unpackb(part[PREFIX:]) for part in parts]
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"it is not MessagePack ({type(error).__name__}: {error})") from None
    columns = []
    for field in fields:
        try:
            values = [row[field.name] for row in rows]
        except (LookupError, TypeError):
            raise ValueError(f"it has no column {field.name!r}") from None
        columns.append(_scalars(field, values))
    return columns


def _scalars(field: Field, values: list[Any]) -> Values:
    kinds = {str} if field.type == "string" else {int} if field.type.startswith("int") else {int, float}
    if not kinds.issuperset(map(type, values)):
        raise ValueError(f"column {field.name!r} holds {values[0]!r:.40}, which is no {field.type}")
    if field.type == "string":
        return values
    if (
        kinds == {int}
        and not np.iinfo(field.type).min <= min(values) <= max(values) <= np.iinfo(field.type).max
    ):
        raise ValueError(f"column {field.name!r} holds {values[0]}, which is no {field.type}")
    with np.errstate(over="ignore"):
        return np.array(values, field.type)


def blob_columns(parts: list[bytes], fields: Sequence[Field], schema: Schema) -> list[Values]:
    _check_lengths(parts)
    if len(schema.blobs) == 1:
        return [_arrays(fields[0], [memoryview(part)[PREFIX:] for part in parts])]
    cells = []
    try:
        for part in parts:
            view, end = memoryview(part), PREFIX
            for _ in schema.blobs:
                start = end + PREFIX
                end = start + _BIG_SIZE(part, end)[0]
                cells.append(view[start:end])
            if end != len(part):
                raise struct.error
    except (struct.error, OverflowError):
        raise ValueError("the sizes of its columns do not add up to its own") from None
    return [_arrays(field, cells[schema.blobs.index(field.name) :: len(schema.blobs)]) for field in fields]


def as_bytes_cell(data: Any) -> NDArray[np.bytes_]:
    """As in MindSpore: one byte string in an array, whose buffer keeps any final NULs."""
    return np.frombuffer(data, f"S{len(data)}") if len(data) else np.array([b""])


def _arrays(field: Field, cells: list[memoryview]) -> Values:
    if field.type == "bytes":
        return list(map(as_bytes_cell, cells))
    dtype = np.dtype(field.type)
    flat, counts = (
        floats(field.name, cells, dtype) if dtype.kind == "f" else _integers(field.name, cells, dtype)
    )
    return rows_of(field.name, flat.astype(dtype), counts, field.shape or ())


def _integers(
    name: str, cells: list[memoryview], dtype: np.dtype[Any]
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """A cell has its count (4 bytes), two bits for the width of each integer, and then the integers."""
    damaged = ValueError(f"the integers of column {name!r} do not fit their count and widths")
    sizes = sizes_of(cells)
    if (sizes < 4).any():
        raise damaged
    counts = np.frombuffer(b"".join([cell[:4] for cell in cells]), ">u4").astype(np.int64)
    code_sizes = (counts + 3) // 4
    if (sizes - 4 - code_sizes < counts).any():
        raise damaged
    cuts = (4 + code_sizes).tolist()
    codes = np.frombuffer(b"".join([cell[4:cut] for cell, cut in zip(cells, cuts)]), np.uint8)
    body = b"".join([bytes(8), *[cell[cut:] for cell, cut in zip(cells, cuts)]])
    if not codes.any():
        if len(body) != 8 + counts.sum():
            raise damaged
        return np.frombuffer(body, np.int8, offset=8), counts
    widths = _WIDTHS.take(codes).view(np.uint8)
    if (spare := -counts % 4).any():
        widths = widths[np.tile([True, False], len(cells)).repeat(np.stack([counts, spare], 1).ravel())]
    ends, widest = widths.cumsum(dtype=np.int64), int(widths.max())
    lasts = counts.cumsum() - 1
    if (
        widest > dtype.itemsize
        or (np.where(lasts < 0, 0, ends[lasts]) != (sizes - 4 - code_sizes).cumsum()).any()
    ):
        raise damaged
    # Each integer is read with the bytes before it, which a shift then drops, keeping the sign.
    wide = np.ndarray((len(body) - 7,), f"<i{widest}", body, 8 - widest, (1,))
    return wide.take(ends) >> (8 * (widest - widths)).view(np.int8), counts


def padding_row(sample: Any, fields: Sequence[Field]) -> list[Any]:
    """The user's `padded_sample`, with the types and shapes of the other rows."""
    row: list[Any] = []
    for field in fields:
        value = sample[field.name]
        try:
            if field.type == "string":
                row.append(value if isinstance(value, str) else _scalars(field, [value]))
            elif field.type == "bytes":
                row.append(
                    as_bytes_cell(value.encode() if isinstance(value, str) else memoryview(value).tobytes())
                )
            else:
                given = np.frombuffer(value, field.type) if isinstance(value, bytes) else np.asarray(value)
                array = given.astype(field.type)
                if given.dtype.kind not in "biuf" or (array.dtype.kind == "i" and (array != given).any()):
                    raise ValueError(f"{value!r:.40} is no {field.type}")
                row.append(array.reshape(fitted(field.name, field.shape or (), array.size)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"padded_sample[{field.name!r}] does not fit its column: {error}") from None
    return row

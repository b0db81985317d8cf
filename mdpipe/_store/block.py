"""Rows that were stored together: a short preface, and then an Arrow IPC stream of one record batch.

The preface repeats the schema as JSON, so that a single row is found without parsing Arrow's.
"""

from __future__ import annotations

import functools
import json
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from mdpipe._shm import objects
from mdpipe._shm.arrow import Encoded, Field, Memory, Schema, read_column, read_dense, schema_of
from mdpipe._shm.builder import Verbatim, as_array
from mdpipe._shm.columns import Blobs, Column, Ragged, as_text
from mdpipe._store import plain

_PREFACE = struct.Struct("<IIQ")  # the size of the JSON, the rows, and where the record batch's body begins
_END_BYTES = 8

Row = tuple[tuple[str, ...], list[Any]]
"""Its columns' names, and its values."""


class Unstorable(TypeError):
    """A column holds objects that only pickle could bring back."""


def encode(names: Sequence[str], columns: Sequence[Column], is_trusted: bool) -> Memory:
    kept, fields = list[Column](), list[Any]()
    for name, column in zip(names, columns):
        try:
            if not is_trusted and isinstance(column, Blobs) and column.kind == "object":
                kept.append(Blobs.of("bytes", [plain.dump(value) for value in column.views()]))
                fields.append([name, "plain", None, []])
            else:
                kept.append(column)
                fields.append([name, *_form(column)])
        except plain.NotPlain as error:
            raise Unstorable(f"column {name!r} holds a {error}") from None
    encoded, text = Encoded(list(names), kept), json.dumps(fields).encode()
    body = objects.aligned(_PREFACE.size + len(text) + len(encoded.header))
    block = np.zeros(body + encoded.body_bytes + _END_BYTES, np.uint8)
    block.data[: _PREFACE.size + len(text)] = _PREFACE.pack(len(text), len(columns[0]), body) + text
    encoded.write_body(block, body)
    encoded.write_frame(block, body)
    return block


_dtype_to_json = functools.lru_cache(maxsize=256)(plain.dtype_to_json)


def _form(column: Column) -> list[Any]:
    if isinstance(column, Blobs):
        return [column.kind, None, []]
    if isinstance(column, Ragged):
        return ["ragged", _dtype_to_json(column.dtype), column.shapes.shape[1:]]
    return ["dense", _dtype_to_json(column.array.dtype), column.array.shape[1:]]


def _as_given(value: Any) -> Any:
    """It was stored as an object, so it must not be taken for an array now."""
    is_array = type(value) is np.ndarray or isinstance(value, str | bytes) or as_array(value) is None
    return value if is_array else Verbatim(value)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "bytes": bytes,
    "text": lambda data: as_text(str(data, "utf-8")),
    "plain": lambda data: _as_given(plain.load(bytes(data))),
    "object": lambda data: _as_given(objects.load(bytes(data))),
}


class _Layout(NamedTuple):
    names: tuple[str, ...]
    forms: tuple[str, ...]
    schema: Schema
    seed: int


@functools.lru_cache(maxsize=256)
def _layout(text: bytes, is_trusted: bool) -> _Layout:
    names, forms, descrs, shapes = zip(*json.loads(text))
    if "object" in forms and not is_trusted:
        raise ValueError("a pickle")
    dtypes = [descr and plain.dtype_from_json(descr) for descr in descrs]
    stored = ["bytes" if form == "plain" else form for form in forms]
    fields = map(Field, names, stored, dtypes, map(tuple, shapes))
    return _Layout(names, forms, schema_of(tuple(fields)), zlib.crc32(text))


class _Cells(NamedTuple):
    """One column. Row i is `data[offsets[i] * scale : offsets[i + 1] * scale]`."""

    data: memoryview
    offsets: Sequence[int]
    scale: int
    dtype: Any = None
    shape: tuple[int, ...] = ()
    shapes: memoryview | None = None  # of a ragged column, `rank` numbers a row
    rank: int = 0
    decode: Callable[[Any], Any] | None = None


def _flat(array: Any, kind: Any = np.uint8) -> Any:
    return array.reshape(-1).view(kind).data


class Block:
    """It raises whatever damaged bytes may cause."""

    def __init__(self, memory: Memory, offset: int, is_trusted: bool) -> None:
        size, rows, body = _PREFACE.unpack_from(memory.data, offset)
        start, body = offset + _PREFACE.size, offset + body
        if start + size > body or body > len(memory):
            raise ValueError("the block is cut short")
        self.names, forms, schema, self._seed = _layout(bytes(memory[start : start + size]), is_trusted)
        self._columns: list[_Cells] = []
        for index, (form, field) in enumerate(zip(forms, schema.fields)):
            if form == "dense":
                array = read_dense(index, memory, body, schema, 0, (rows,))
                cells = _Cells(_flat(array), range(rows + 1), array.nbytes // rows, field.dtype, field.shape)
            else:
                column: Any = read_column(memory, body, schema, index)
                cells = _Cells(_flat(column.data), column.offsets.data, 1, decode=_DECODERS.get(form))
                if form == "ragged":
                    shapes, scale = _flat(column.shapes, np.int64), field.dtype.itemsize
                    cells = cells._replace(scale=scale, dtype=field.dtype, shapes=shapes, rank=field.shape[0])
            self._columns.append(cells)

    def checksum(self, row: int) -> int:
        found = self._seed
        for data, offsets, scale, _, _, shapes, rank, _ in self._columns:
            raw = data[offsets[row] * scale : offsets[row + 1] * scale]
            found = xxh3_64_intdigest(raw, found)
            if shapes is not None and rank > 1:
                found = xxh3_64_intdigest(shapes[row * rank : (row + 1) * rank], found)
        return found & 0xFFFFFFFF

    def row(self, row: int, copy: bool) -> Row:
        values = []
        for data, offsets, scale, dtype, shape, shapes, rank, decode in self._columns:
            start, stop = offsets[row], offsets[row + 1]
            raw = data[start * scale : stop * scale]
            if decode is not None:
                values.append(decode(raw))
                continue
            if shapes is not None:
                shape = (stop - start,) if rank == 1 else tuple(shapes[row * rank : (row + 1) * rank])
            values.append(np.ndarray(shape, dtype, bytearray(raw) if copy else raw))
        return self.names, values

"""Columns as an Arrow IPC stream of one record batch, written and read in place.

    schema message | record batch message | body: buffers, each 64-byte aligned | end marker

pyarrow writes the schema, once for each set of types. The record batch message is a short table of
lengths and offsets, and is written here: pyarrow's writer aligns to 8 bytes, and needs the data
before the header, so a result could not be computed straight into its slot.
"""

from __future__ import annotations

import functools
import json
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdpipe._shm.columns import Blobs, Column, Dense, Ragged
from mdpipe._shm.objects import aligned, from_wire, to_wire

Memory = NDArray[np.uint8]

_END_MARKER = b"\xff\xff\xff\xff\0\0\0\0"
_INT32_MAX = 2**31 - 1
# The flatbuffer of Message.fbs for a RecordBatch, up to its nodes. Of the fields only the lengths vary:
# continuation, size; root; Message's vtable and table (V5, RecordBatch); RecordBatch's vtable and table.
_MESSAGE = struct.Struct("<Ii I 6H ihBxI4xq 5H6x iIqII")
_ROWS_AT = 72
_OFFSET = struct.Struct("<q")


class Field(NamedTuple):
    name: str
    form: str  # "dense", "ragged", or a kind of blob
    dtype: Any = None
    shape: tuple[int, ...] = ()  # of a dense row; for a ragged one, (rank,)

    def storage(self) -> str:
        """How Arrow holds a dense row."""
        size = math.prod(self.shape)
        if size * self.dtype.itemsize > _INT32_MAX:
            return "huge"
        return "opaque" if not _is_primitive(self.dtype) or not size else "tensor" if self.shape else "scalar"


def _is_primitive(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8


def field_of(name: str, column: Column) -> Field:
    if isinstance(column, Dense):
        return Field(name, "dense", column.array.dtype, column.array.shape[1:])
    if isinstance(column, Ragged):
        return Field(name, "ragged", column.dtype, column.shapes.shape[1:])
    return Field(name, column.kind)


def _arrow_field(field: Field) -> Any:
    import pyarrow as pa

    if field.dtype is None:
        kind = pa.large_string() if field.form == "text" else pa.large_binary()
        return pa.field(field.name, kind, metadata={"mdpipe.form": field.form})
    plain = _is_primitive(field.dtype) and field.dtype.kind != "b"
    element = pa.from_numpy_dtype(field.dtype) if plain else pa.uint8()
    if field.form == "ragged":
        kind = pa.struct([("shape", pa.list_(pa.int64(), field.shape[0])), ("data", pa.large_list(element))])
    elif field.storage() == "tensor":
        kind = pa.fixed_shape_tensor(element, field.shape)
    elif field.storage() == "opaque":
        kind = pa.binary(math.prod(field.shape) * field.dtype.itemsize)
    else:
        kind = element if field.storage() == "scalar" else pa.large_binary()
    metadata = {"form": field.form, "dtype": str(field.dtype), "shape": json.dumps(field.shape)}
    return pa.field(field.name, kind, metadata={f"mdpipe.{key}": text for key, text in metadata.items()})


class Schema:
    """The fields of a record batch, and where their buffers stand in its message."""

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.fields = fields
        self.wire = to_wire([tuple(field) for field in fields])
        self.storage = [field.storage() if field.form == "dense" else field.form for field in fields]
        self.last_buffer = []
        self.nodes = self.buffers = 0
        for storage in self.storage:
            nodes, buffers = _SIZES.get(storage, (1, 3))
            self.nodes += nodes
            self.buffers += buffers
            self.last_buffer.append(self.buffers - 1)
        self.buffers_at = _MESSAGE.size + 16 * self.nodes + 8
        self.message_bytes = self.buffers_at + 16 * self.buffers
        self.vectors = struct.Struct(f"<{2 * self.nodes}q4xI{2 * self.buffers}q")
        # By index: dtype, shape, a row's bytes, and where the offset of its data stands, from the body.
        self.dense = {
            index: (dtype, shape, dtype.itemsize * math.prod(shape), 16 * (last - self.buffers))
            for index, ((_, form, dtype, shape), last) in enumerate(zip(fields, self.last_buffer))
            if form == "dense"
        }

    @functools.cached_property
    def message(self) -> bytes:
        import pyarrow as pa

        return bytes(pa.schema([_arrow_field(field) for field in self.fields]).serialize().to_pybytes())


_SIZES = {"scalar": (1, 2), "opaque": (1, 2), "tensor": (2, 3), "ragged": (5, 8)}  # nodes, buffers

schema_of = functools.lru_cache(maxsize=256)(Schema)


@functools.lru_cache(maxsize=256)
def schema_from_wire(wire: bytes) -> Schema:
    return Schema(tuple(Field(*field) for field in from_wire(wire)))


class Encoded:
    """A record batch that is ready to be written."""

    def __init__(self, names: list[str], columns: list[Column]) -> None:
        self.schema = schema = schema_of(tuple([field_of(*pair) for pair in zip(names, columns)]))
        rows = len(columns[0])
        nodes: list[int] = []
        places: list[int] = []
        self._contents: list[tuple[int, Any]] = []
        at = 0
        for column, storage in zip(columns, schema.storage):
            lengths, contents = _flatten(column, storage, rows)
            for length in lengths:
                nodes += (length, 0)
            for content in contents:
                size = 0 if content is None else content.nbytes
                places += (at, size)
                if size:
                    self._contents.append((at, content))
                    at += aligned(size)
        self.body_bytes = at
        message = _MESSAGE.pack(
            0xFFFFFFFF, schema.message_bytes - 8, 16, 12, 24, 4, 6, 8, 16, 12, 4, 3, 32, at,
            10, 20, 8, 4, 16, 16, 16, rows, 12 + 16 * schema.nodes, schema.nodes,
        )  # fmt: skip
        self.header = schema.message + message + schema.vectors.pack(*nodes, schema.buffers, *places)

    def write_frame(self, memory: Memory, body: int) -> None:
        """Write what stands before and after a body at that offset."""
        view, end = memory.data, body + self.body_bytes
        view[body - len(self.header) : body] = self.header
        view[end : end + 8] = _END_MARKER

    def write_body(self, memory: Memory, body: int) -> None:
        for at, content in self._contents:
            if isinstance(content, np.ndarray):
                np.ndarray(content.shape, content.dtype, memory, body + at)[...] = content
            else:
                _write_rows(content, memory[body + at : body + at + content.nbytes])


def _flatten(column: Column, storage: str, rows: int) -> tuple[list[int], list[Any]]:
    """A column's node lengths and buffers in Arrow's order. None is an absent validity bitmap."""
    if isinstance(column, Dense):
        array = column.array
        if storage == "tensor":
            return [rows, array.size], [None, None, array]
        if storage == "huge":
            return [rows], [None, np.arange(rows + 1, dtype=np.int64) * (array.nbytes // rows), array]
        return [rows], [None, array]
    first, last = int(column.offsets[0]), int(column.offsets[-1])
    offsets = column.offsets - first
    data = column if isinstance(column.data, list) else column.data[first:last]
    if isinstance(column, Blobs):
        return [rows], [None, offsets, data]
    scale = 1 if _is_primitive(column.dtype) else column.dtype.itemsize
    lengths = [rows, rows, column.shapes.size, rows, (last - first) * scale]
    return lengths, [None, None, None, column.shapes, None, offsets * scale, None, data]


def _write_rows(column: Ragged | Blobs, target: Memory) -> None:
    starts = (column.offsets - column.offsets[0]).tolist()
    if isinstance(column, Blobs):
        view = target.data
        for start, blob in zip(starts, column.data):
            view[start : start + len(blob)] = blob
    else:
        flat = target.view(column.dtype)
        for start, array in zip(starts, column.data):
            flat[start : start + array.size].reshape(array.shape)[...] = array


def read_dense(
    index: int, memory: Memory, body: int, schema: Schema, start: int, rows: tuple[int, ...]
) -> NDArray[Any]:
    """A view of a dense column from row `start` on, with `rows` as its first axes."""
    dtype, shape, row_bytes, place = schema.dense[index]
    at = body + _OFFSET.unpack_from(memory, body + place)[0] + start * row_bytes  # type: ignore[arg-type]
    return np.ndarray(rows + shape, dtype, memory, at)


def read_column(memory: Memory, body: int, schema: Schema, index: int) -> Column:
    """A view of one ragged or blob column of the record batch whose body is at that offset."""
    view, message = memory.data, body - schema.message_bytes
    (rows,) = struct.unpack_from("<q", view, message + _ROWS_AT)
    last = message + schema.buffers_at + 16 * schema.last_buffer[index]
    at, size = struct.unpack_from("<2q", view, last)
    field = schema.fields[index]

    def integers(back: int, shape: tuple[int, ...]) -> NDArray[np.int64]:
        return np.ndarray(shape, np.int64, memory, body + struct.unpack_from("<q", view, last - 16 * back)[0])

    data = memory[body + at : body + at + size]
    if field.form != "ragged":
        return Blobs(field.form, integers(1, (rows + 1,)), data)  # type: ignore[arg-type]
    offsets = integers(2, (rows + 1,))
    if not _is_primitive(field.dtype):
        offsets = offsets // field.dtype.itemsize
    return Ragged(field.dtype, integers(4, (rows, *field.shape)), offsets, data.view(field.dtype))

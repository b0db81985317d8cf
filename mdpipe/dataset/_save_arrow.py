"""Rows as a Parquet or Arrow shard. A column's type follows from its dtype and rank, not its shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from mdpipe._readers import saved, splits

# The dtypes that both formats give back as they were.
_NATIVE = {np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")}
_NATIVE |= {np.dtype(f"M8[{unit}]") for unit in ("ms", "us", "ns")}
_DICTIONARY_ROW_BYTES = 256


def _lists(arrays: Sequence[Any]) -> Any:
    offsets = np.cumsum([0, *(array.size for array in arrays)], dtype=np.int64)
    return pa.LargeListArray.from_arrays(offsets, pa.array(np.concatenate(arrays, axis=None)))


def _arrays(arrays: Sequence[Any]) -> tuple[Any, str | None]:
    dtype, rank = arrays[0].dtype, arrays[0].ndim
    is_alike = all(array.dtype == dtype and array.ndim == rank for array in arrays)
    # Arrow would take NaT for a null.
    if not is_alike or dtype not in _NATIVE or (dtype.kind == "M" and any(np.isnat(a).any() for a in arrays)):
        return pa.array(map(saved.to_npy, arrays), pa.large_binary()), "npy"
    if rank == 0:
        return pa.array(np.array(arrays, dtype)), None
    # Parquet would widen each element of a list of uint8 to four bytes.
    is_bytes = dtype == np.uint8
    data = _lists(arrays)
    if is_bytes:
        buffers = [None, data.offsets.buffers()[1], data.values.buffers()[1]]
        data = pa.Array.from_buffers(pa.large_binary(), len(data), buffers)
    if rank == 1:
        return data, "uint8" if is_bytes else None
    shapes = _lists(np.array([array.shape for array in arrays], np.int64))  # type: ignore[arg-type]
    tensors = pa.StructArray.from_arrays([data, shapes], ["data", "shape"])
    return tensors, "uint8 tensor" if is_bytes else "tensor"


def _present(values: Sequence[Any]) -> tuple[Any, str | None]:
    """Values, none of them None, as an Arrow array; and its form, unless it reads back equal without one."""
    if all(type(value) is np.ndarray and not value.dtype.hasobject for value in values):
        return _arrays(values)
    if all(type(value) is bytes for value in values):
        return pa.array(values, pa.large_binary()), None
    if all(isinstance(value, str) for value in values):
        try:
            return pa.array([value.encode() for value in values], pa.large_binary()).view(
                pa.large_string()
            ), None
        except UnicodeEncodeError:  # a lone surrogate, which JSON can escape
            pass
    return pa.array(map(saved.to_json, values), pa.large_string()), "json"


def _column(name: str, values: Sequence[Any], first: int) -> tuple[Any, Any]:
    present = [value for value in values if value is not None]
    try:
        array, form = _present(present) if present else (pa.nulls(0), None)
    except TypeError as error:
        raise TypeError(f"column {name!r}, in rows {first} to {first + len(values) - 1}: {error}") from None
    if len(present) < len(values):
        is_null = np.array([value is None for value in values])
        array = array.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))
    metadata = form and {saved.FORM: form, saved.FORM_VERSION: str(saved.VERSION)}
    return pa.field(name, array.type, metadata=metadata), array


def _table(names: tuple[str, ...], rows: list[tuple[Any, ...]], first: int) -> tuple[Any, int]:
    """With the number of rows that make a split."""
    fields, arrays = zip(*(_column(name, values, first) for name, values in zip(names, zip(*rows))))
    table = pa.Table.from_arrays(list(arrays), schema=pa.schema(fields))
    return table, max(1, splits.SPLIT_BYTES * len(rows) // max(table.nbytes, 1))


def write_parquet(file: BinaryIO, names: tuple[str, ...], rows: list[tuple[Any, ...]], first: int) -> None:
    table, step = _table(names, rows, first)
    small = [name for name in names if table[name].nbytes < _DICTIONARY_ROW_BYTES * len(rows)]
    parquet.write_table(
        table,
        file,
        row_group_size=step,
        compression="zstd",
        use_dictionary=small,
        write_statistics=small,
        write_page_checksum=True,
    )


def write_arrow(file: BinaryIO, names: tuple[str, ...], rows: list[tuple[Any, ...]], first: int) -> None:
    table, step = _table(names, rows, first)
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=step)

"""An iterator's items as Arrow record batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mdpipe._shm.builder import as_array
from mdpipe._shm.promotion import is_masked


def record_batch(batched: bool, names: tuple[str, ...], item: tuple[Any, ...]) -> Any:
    """A batch gives a row for each of its rows, and any other item one row."""
    columns = []
    for name, value in zip(names, item):
        try:
            columns.append(_column(value) if batched else _one_row(value))
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise TypeError(
                f"column {name!r} has no Arrow form ({error!s:.200}); map it to arrays, text or dicts "
                "of those, or leave it out of columns"
            ) from None
    lengths = dict(zip(names, map(len, columns)))
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns of a record batch need one length, and this batch has {lengths}")
    return pa.RecordBatch.from_arrays(columns, list(names))


def _one_row(value: Any) -> Any:
    return _array(value.reshape(1, *value.shape)) if isinstance(value, np.ndarray) else _rows([value])


def _column(values: Any) -> Any:
    if isinstance(values, dict):
        return pa.StructArray.from_arrays([_column(each) for each in values.values()], list(values))
    if isinstance(values, list | tuple):
        return _rows(values)
    array = values if is_masked(values) else np.asarray(values)
    if not array.ndim:
        raise TypeError("it has one value for the whole batch")
    return _array(array)


def _array(array: NDArray[Any]) -> Any:
    if array.dtype.kind in "OUS":
        return _rows(array.tolist())
    nulls = np.ma.getmaskarray(array).reshape(-1) if is_masked(array) else None
    flat = pa.array(np.asarray(array, array.dtype.newbyteorder("=")).reshape(-1), mask=nulls)
    if array.ndim == 1:
        return flat
    if not (size := math.prod(array.shape[1:])):
        return pa.LargeListArray.from_arrays(np.zeros(len(array) + 1, np.int64), flat)
    kind = pa.fixed_shape_tensor(flat.type, array.shape[1:])
    return pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(flat, size))


def _rows(values: Sequence[Any]) -> Any:
    return pa.array([_nested(value) for value in values])


def _nested(value: Any) -> Any:
    """pyarrow infers types from vectors, NumPy scalars, dicts and lists, but not from other arrays."""
    if isinstance(value, dict):
        return {key: _nested(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_nested(each) for each in value]
    if isinstance(value, str | bytes) or not hasattr(value, "__array__"):
        return value
    if is_masked(value):
        return value.tolist()  # with None for what is masked
    array = np.asarray(value)
    if as_array(array) is None or array.dtype.kind in "US":
        return _nested(array.tolist())
    return [_nested(each) for each in array] if array.ndim > 1 else array if array.ndim else array[()]

"""Arrow arrays as rows' values. A value depends on its own content and type, never on its neighbours."""

from __future__ import annotations

import datetime
import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from mdpipe._shm.columns import Values

_is = pa.types
_FLAT = (_is.is_integer, _is.is_floating, _is.is_boolean, _is.is_timestamp, _is.is_date, _is.is_duration)
_STRINGS = (_is.is_string, _is.is_large_string, _is.is_binary, _is.is_large_binary)
_VIEWS = (_is.is_string_view, _is.is_binary_view)  # pyarrow can neither filter nor index these
_LISTS = (_is.is_list, _is.is_large_list, _is.is_fixed_size_list, _is.is_list_view, _is.is_large_list_view)


def _can_be_dense(kind: Any) -> bool:
    if _is.is_fixed_size_list(kind) or _is.is_dictionary(kind):
        return _can_be_dense(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _can_be_dense(kind.storage_type)
    return any(test(kind) for test in _FLAT)


def _empty_row(kind: Any) -> Any:
    """An empty list of `kind`. For lists of numbers it is an array, so that it keeps its dtype and rank."""
    shape = [0]
    while any(test(kind) for test in _LISTS):
        shape.append(kind.list_size if _is.is_fixed_size_list(kind) else 0)
        kind = kind.value_type
    return to_values(pa.array([], kind)).reshape(shape) if any(test(kind) for test in _FLAT) else []  # type: ignore[union-attr]


def _lists(array: Any) -> Values:
    """The rows that are not null."""
    items = array.flatten()
    flat = to_values(items)
    rows = len(array) - array.null_count
    if not hasattr(array, "value_lengths"):  # a list view, in pyarrow 16
        lengths = list(itertools.compress(array.sizes.to_pylist(), _validity(array)))
    elif not _is.is_fixed_size_list(array.type):
        lengths = array.value_lengths().drop_null().to_numpy().tolist()
    elif isinstance(flat, np.ndarray):
        return flat.reshape(rows, array.type.list_size, *flat.shape[1:])
    else:
        lengths = [array.type.list_size] * rows
    bounds = list(itertools.pairwise([0, *itertools.accumulate(lengths)]))
    if isinstance(flat, np.ndarray):
        return [flat[start:end] for start, end in bounds]
    if _can_be_dense(items.type):  # Some row holds a null. The others are arrays all the same.
        return [to_values(items[start:end]) for start, end in bounds]
    empty = _empty_row(items.type) if 0 in lengths else []
    return [flat[start:end] if end > start else empty.copy() for start, end in bounds]


def _structs(array: Any) -> Values:
    """The rows that are not null."""
    names, fields = [field.name for field in array.type], [to_values(field) for field in array.flatten()]
    rows = [dict(zip(names, row)) for row in zip(*fields)] if names else [{} for _ in range(len(array))]
    return list(itertools.compress(rows, _validity(array))) if array.null_count else rows


def _maps(array: Any) -> Values:
    try:
        return list(array.to_pylist())
    except ValueError:  # without pandas, pyarrow has no Python type for nanoseconds
        pairs = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
        return [row and [tuple(pair.values()) for pair in row] for row in to_values(pairs)]


def _validity(array: Any) -> list[bool]:
    valid: list[bool] = array.is_valid().to_numpy(zero_copy_only=False).tolist()
    return valid


def _times(array: Any) -> Values:
    """`datetime.time` stops at microseconds, so a finer time of day is given as the time since midnight."""
    counts = array.cast(pa.int64()).to_pylist()
    times = array.cast(pa.time64("us"), safe=False).to_pylist()
    return [np.timedelta64(count, "ns") if count and count % 1000 else t for count, t in zip(counts, times)]


def _tensors(array: Any) -> Values:
    def shaped(flat: Any) -> Any:
        if not isinstance(flat, np.ndarray):
            return flat
        # `shape` is the stored one; the permutation gives the axes as the user sees them.
        return flat.reshape(array.type.shape).transpose(
            array.type.permutation or range(len(array.type.shape))
        )

    rows = to_values(array.storage)
    if isinstance(rows, np.ndarray) and not array.type.permutation:
        return rows.reshape(len(array), *array.type.shape)
    return [shaped(row) for row in rows]


def to_values(array: Any) -> Values:
    """A copy in which numbers keep their dtype, lists of them are arrays, structs dicts, and nulls None."""
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(array)
    if isinstance(kind, pa.BaseExtensionType):
        return to_values(array.storage)
    if _is.is_dictionary(kind) and not any(test(kind.value_type) for test in _VIEWS):
        return to_values(array.dictionary_decode())
    if any(test(kind) for test in _STRINGS):
        return list(array.to_numpy(zero_copy_only=False))
    if kind == pa.time64("ns"):
        return _times(array)
    if _is.is_map(kind):
        return _maps(array)
    present: Values
    if any(test(kind) for test in _FLAT):
        present = np.array((array.drop_null() if array.null_count else array).to_numpy(zero_copy_only=False))
    elif any(test(kind) for test in _LISTS):
        present = _lists(array)
    elif _is.is_struct(kind):
        present = _structs(array)
    else:
        return list(array.to_pylist())
    if not array.null_count:
        return present
    values = iter(present)
    return [next(values) if valid else None for valid in _validity(array)]


def _before_1970(fine: Any, coarse: Any) -> Any:
    """Mend INT96 dates before 1970, given their values as read in nanoseconds and in microseconds.

    Old pyarrow wrote them with a negative time of day, which in microseconds reads 2**64 ns late.
    A real date that late, in whole microseconds, is told apart by the last three digits of its wrapped value.
    """
    ns, us = fine.astype(np.int64), coarse.astype(np.int64)
    late = (ns < 0) & (abs(us - ns // 1000 - 2**64 // 1000) <= 1) & (ns % 1000 != -(2**64) % 1000)
    return np.where(late, fine.astype(coarse.dtype), coarse)[()]


def without_wrapping(nanoseconds: Any, microseconds: Any, is_column: bool = True) -> Any:
    """Given a column read in both units, keep each timestamp in nanoseconds unless that overflowed.

    Parquet's INT96 reaches any year, and `datetime64[ns]` only those from 1678 to 2261.
    """
    fine, coarse = nanoseconds, microseconds
    if isinstance(fine, dict):
        return {key: without_wrapping(fine[key], coarse[key], False) for key in fine}
    if isinstance(fine, np.datetime64):
        coarse = np.datetime64(coarse)  # in a map, it is a datetime
    if isinstance(fine, np.ndarray | np.generic):
        if fine.dtype == coarse.dtype:
            return fine
        coarse = _before_1970(fine, coarse)
        if np.array_equal(fine.astype(coarse.dtype), coarse):
            return fine
        if not is_column:
            return coarse
    elif not isinstance(fine, list | tuple):
        wrapped = isinstance(fine, datetime.datetime) and fine.year != coarse.year  # in a map
        return coarse if wrapped else fine
    members = [without_wrapping(*pair, False) for pair in zip(fine, coarse)]
    return tuple(members) if isinstance(fine, tuple) else members

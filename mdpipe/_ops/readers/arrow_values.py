"""Arrow arrays as rows' values. A value depends on its own content and type, never on its neighbours."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from mdpipe._ops.contracts import Values

_is = pa.types
_FLAT = (_is.is_integer, _is.is_floating, _is.is_boolean, _is.is_timestamp, _is.is_date, _is.is_duration)
_STRINGS = (_is.is_string, _is.is_large_string, _is.is_binary, _is.is_large_binary)
_LISTS = (_is.is_list, _is.is_large_list, _is.is_fixed_size_list, _is.is_list_view, _is.is_large_list_view)


def _can_be_dense(kind: Any) -> bool:
    if _is.is_fixed_size_list(kind) or _is.is_dictionary(kind):
        return _can_be_dense(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _can_be_dense(kind.storage_type)
    return any(test(kind) for test in _FLAT)


def _lists(array: Any) -> Values:
    items = array.flatten()
    flat = to_values(items)
    if not _is.is_fixed_size_list(array.type):
        lengths = array.value_lengths().to_numpy().tolist()
    elif isinstance(flat, np.ndarray):
        return flat.reshape(len(array), array.type.list_size, *flat.shape[1:])
    else:
        lengths = [array.type.list_size] * len(array)
    bounds = [0, *itertools.accumulate(lengths)]
    if isinstance(flat, list) and _can_be_dense(items.type):
        # Some row holds a null. The others are arrays all the same.
        return [to_values(items[start:end]) for start, end in itertools.pairwise(bounds)]
    return [flat[start:end] for start, end in itertools.pairwise(bounds)]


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
    if _is.is_dictionary(kind):
        return to_values(array.dictionary_decode())
    if any(test(kind) for test in _STRINGS):
        return list(array.to_numpy(zero_copy_only=False))
    is_flat, is_list = any(test(kind) for test in _FLAT), any(test(kind) for test in _LISTS)
    if not (is_flat or is_list or _is.is_struct(kind)):
        return list(array.to_pylist())
    if array.null_count:
        valid = array.is_valid()
        present = iter(to_values(array.filter(valid)))
        return [next(present) if each else None for each in valid.to_numpy(zero_copy_only=False).tolist()]
    if is_flat:
        return np.array(array.to_numpy(zero_copy_only=False))
    if is_list:
        return _lists(array)
    names, fields = [field.name for field in kind], [to_values(field) for field in array.flatten()]
    return [dict(zip(names, row)) for row in zip(*fields)] if names else [{} for _ in range(len(array))]

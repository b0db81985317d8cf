"""Columns that are already in memory."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._kernels.stacking import stack
from mdpipe._readers.contract import IndexedReader
from mdpipe._readers.files import digest
from mdpipe._readers.packed import PackedStrings
from mdpipe._shm.builder import as_array
from mdpipe._shm.columns import Allocate, Values
from mdpipe._shm.promotion import is_masked, leaves, masked_rows

_FINGERPRINT_BYTES = 2**24


def _sample(array: NDArray[Any]) -> bytes:
    """All of a small array's bytes; evenly spaced elements of a large one."""
    return array.reshape(-1)[:: (array.nbytes // _FINGERPRINT_BYTES) | 1].tobytes()


def _outline(value: Any) -> Any:
    """A summary of any value, for fingerprints: it holds no address or hash that differs between runs."""
    if isinstance(value, np.ndarray):
        return value.shape, None if value.dtype.hasobject else value.flat[:16].tolist()
    if isinstance(value, dict):
        return [(_outline(key), _outline(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return len(value), [_outline(each) for each in value[:16]]
    return value if isinstance(value, int | float | str | bytes) else type(value).__name__


class _ArrayColumn:
    def __init__(self, array: NDArray[Any]) -> None:
        self.array = np.ascontiguousarray(array)

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> Values:
        if self.array.ndim == 1 and self.array.dtype.kind in "US":
            strings: list[Any] = self.array[indices].tolist()
            return strings
        out = allocate((len(indices), *self.array.shape[1:]), self.array.dtype)
        # The default mode would copy twice; the reader has checked the indices.
        return self.array.take(indices, axis=0, out=out, mode="clip")

    def identity(self) -> str:
        return digest(self.array.shape, self.array.dtype.str, _sample(self.array))


class _Masked:
    def __init__(self, array: Any) -> None:
        self._array = array
        self.sizes = np.broadcast_to(array.nbytes // len(array), len(array))

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> Values:
        return masked_rows(self._array[indices])

    def identity(self) -> str:
        data, mask = self._array.data, np.ma.getmaskarray(self._array)
        values = _Objects(list(data)) if data.dtype.hasobject else _ArrayColumn(data)
        return digest(values.identity(), _sample(mask)) if np.ma.is_masked(self._array) else values.identity()


class _Strings:
    def __init__(self, values: Sequence[Any]) -> None:
        self._is_text = isinstance(values[0], str)
        self.packed = PackedStrings(
            each.encode(errors="surrogatepass") if self._is_text else each for each in values
        )

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> Values:
        items = self.packed.take(indices)
        return [item.decode(errors="surrogatepass") for item in items] if self._is_text else items

    def identity(self) -> str:
        return digest(self._is_text, _sample(self.packed.data), _sample(self.packed.bounds))


class _Objects:
    def __init__(self, values: Sequence[Any]) -> None:
        self._values = list(values)
        self.sizes = np.array([getattr(each, "nbytes", 0) for each in values], np.int64)

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> Values:
        # The next op may edit its input.
        return [copy.deepcopy(self._values[index]) for index in indices.tolist()]

    def identity(self) -> str:
        return digest([_outline(each) for each in self._values[:: 1 + len(self._values) // 1024]])


def _row_array(row: Any) -> NDArray[Any] | None:
    """`as_array`, which here also takes a list of a framework's tensors that have one dtype."""
    array = as_array(row)
    if array is not None:
        return array
    members = leaves(row)
    dtypes = {getattr(each, "dtype", None) for each in members}
    return (
        np.asarray(row)
        if len(dtypes) == 1 and None not in dtypes and not any(map(is_masked, members))
        else None
    )


def _stacked(values: Sequence[Any], types: set[type]) -> NDArray[Any] | None:
    """The rows as one array, if that changes no row's type."""
    try:
        if types in ({int}, {float}, {bool}):
            return np.array(values, dtype=np.int64 if types == {int} else None)
        if not all(each in (list, np.ndarray) or issubclass(each, np.number | np.bool_) for each in types):
            return None
        rows: list[Any] = [_row_array(each) for each in values]
    except (OverflowError, ValueError):
        return None
    if any(row is None for row in rows):
        return None
    alike = len({(row.shape, row.dtype) for row in rows}) == 1
    return np.array(rows) if alike and rows[0].dtype.kind in "biufc" else None


def _store(values: Any) -> _ArrayColumn | _Masked | _Strings | _Objects:
    if is_masked(values):
        return _Masked(values)
    if isinstance(values, np.ndarray):
        if not values.dtype.hasobject:
            return _ArrayColumn(values)
        values = list(values)
    types = set(map(type, values))
    if types in ({str}, {bytes}):
        return _Strings(values)
    stacked = _stacked(values, types)
    return _Objects(values) if stacked is None else _ArrayColumn(stacked)


class SlicesReader(IndexedReader):
    def __init__(self, columns: dict[str, Any]) -> None:
        """Each column is an array or a list, and all have one length above 0."""
        self.columns = tuple(columns)
        self._length = len(columns[self.columns[0]])
        self._stores = [_store(values) for values in columns.values()]

    def __len__(self) -> int:
        return self._length

    def fingerprint(self) -> str:
        return digest(self.columns, self._length, *(store.identity() for store in self._stores))

    def labels(self, column: str) -> NDArray[Any]:
        if column not in self.columns:
            raise ValueError(f"class_column must be one of {list(self.columns)}, not {column!r}")
        values = self._stores[self.columns.index(column)].read(np.arange(len(self)), np.empty)
        if isinstance(values, list) and not isinstance(values[0], str | bytes):
            if any(is_masked(each) and each.mask.any() for each in values):
                raise ValueError(f"class_column {column!r} has masked values, which are in no class")
            if all(np.ndim(each) == 0 for each in values):
                values = stack(column, values)
        labels = np.asarray(values)
        if labels.ndim != 1 or labels.dtype.hasobject:
            raise ValueError(f"class_column {column!r} must hold one number or string a row")
        return labels

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < self._length:
            raise IndexError(f"a row index is outside 0 to {self._length - 1}")
        return [store.read(indices, allocate) for store in self._stores]

    def row_bytes(self, indices: NDArray[np.int64]) -> NDArray[np.int64] | None:
        if all(isinstance(store, _ArrayColumn) for store in self._stores):
            return None
        total = np.zeros(len(indices), np.int64)
        for store in self._stores:
            if isinstance(store, _ArrayColumn):
                total += store.array.nbytes // self._length
            else:
                total += store.packed.sizes(indices) if isinstance(store, _Strings) else store.sizes[indices]
        return total

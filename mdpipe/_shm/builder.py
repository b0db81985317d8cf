"""From the values that a function returns to columns. A row's type never depends on its neighbours."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._shm import objects, promotion
from mdpipe._shm.columns import Blobs, Column, Dense, Ragged, as_text, offsets_of

_NUMBERS = {int: np.dtype(np.int64), float: np.dtype(np.float64), bool: np.dtype(np.bool_)}


class RowTooLarge(ValueError):
    def __init__(self, nbytes: int, limit: int) -> None:
        super().__init__(
            f"a value of {nbytes:,} bytes is over the limit of {limit:,} a row; "
            "config.set_max_row_bytes raises it"
        )

    def __reduce__(self) -> Any:
        return ValueError, self.args


class Verbatim:
    """Marks a value that must arrive as it is, though it could stand for an array."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class _PickledValue(bytes):
    """A value that is already pickled."""


def _pack_integers(values: Sequence[Any], target: NDArray[np.int64], start: int = 0) -> bool:
    """For token ids: three times as fast as NumPy. False unless all are integers that fit."""
    try:
        struct.pack_into(f"{len(values)}q", target, 8 * start, *values)  # type: ignore[arg-type]
        with np.errstate(over="ignore"):
            return type(sum(values)) is int  # `struct` also takes tensors, and all else with `__index__`
    except Exception:
        return False


def _begins_with_int(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is int


def as_array(value: Any) -> NDArray[Any] | None:
    """The array that a value stands for, as in MindSpore, if no information is lost that way."""
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        return None if value.dtype.hasobject or not value.dtype.itemsize else np.asarray(value)
    if isinstance(value, np.generic):
        return None if isinstance(value, str | bytes) else as_array(np.asarray(value))
    if kind not in _NUMBERS and kind is not complex and kind is not list and kind is not tuple:
        return None
    if _begins_with_int(value) and _pack_integers(value, array := np.empty(len(value), np.int64)):
        return array
    leaf = value
    while type(leaf) in (list, tuple) and leaf:
        leaf = leaf[0]
    if not isinstance(leaf, int | float | complex | str | list | tuple | np.generic | np.ndarray):
        return None
    if isinstance(leaf, str):
        texts = promotion.leaves(value)
        if not all(isinstance(each, str) for each in texts) or is_sparse_text(texts):
            return None
    try:
        array = np.array(value)
    except Exception:  # ragged, or holding something else
        return None
    if array.dtype.kind == "U":
        return array if array.tolist() == value else None  # NumPy turns numbers beside text into text
    if array.dtype.kind in "OS" or (kind in (list, tuple) and _lost_something(value, leaf, array)):
        return None
    return array


def _lost_something(value: Any, first_leaf: Any, array: NDArray[Any]) -> bool:
    """Whether `array`, which NumPy made of nested lists, changed a value or dropped a mask."""
    kinds = set(map(type, value))
    if kinds == {float}:
        return False
    holds_arrays = isinstance(first_leaf, np.ndarray) or (array.ndim > 1 and not kinds <= {list, tuple})
    inexact = array.dtype.kind in "mM" or promotion.may_be_rounded(array)
    if not holds_arrays and not inexact:
        return False
    leaves = [leaf for leaf in promotion.leaves(value) if type(leaf) is not float]
    if any(map(promotion.is_masked, leaves)):
        return True
    if array.dtype.kind == "f" and inexact and isinstance(first_leaf, int) and abs(array).max() >= 2**53:
        return True  # large integers do not become floats, even where these happen to be equal
    return inexact and not all(promotion.fits(np.asarray(leaf), array.dtype) for leaf in leaves)


def is_sparse_text(texts: Sequence[str] | Sequence[bytes]) -> bool:
    """Whether a few long strings would make an array of them all far larger than the text."""
    lengths, char_bytes = list(map(len, texts)), 4 if isinstance(texts[0], str) else 1
    return promotion.mostly_padding(len(texts), char_bytes * max(lengths), char_bytes * sum(lengths))


class ColumnBuilder:
    """Takes a snapshot of each value as it comes, since a function may reuse what it returned.

    While rows are arrays of one shape and dtype they go straight into one array from `allocate`.
    """

    def __init__(
        self,
        expected: int,
        allocate: Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]],
        max_bytes: int,
        max_row_bytes: int,
    ) -> None:
        self.rows = 0
        self._expected = expected
        self._allocate = allocate
        self._max_bytes = max_bytes
        self._max_row_bytes = max_row_bytes
        self._dense: NDArray[Any] = np.empty(0)
        self._room = 0  # rows that the dense array can hold; 0 once the rows differ
        self._shape: tuple[int, ...] = ()
        self._dtype: Any = None
        self._scalar: type | None = None
        self._row_bytes = 0
        self._mixed: list[Any] = []

    def append(self, value: Any) -> int:
        """Returns the bytes added."""
        kind, row = type(value), self.rows
        if row < self._room and (
            (kind is self._scalar and (kind is not int or -(2**63) <= value < 2**63))
            or (kind is np.ndarray and value.shape == self._shape and value.dtype == self._dtype)
        ):
            self._dense[row] = value
            self.rows = row + 1
            return self._row_bytes
        array = None if kind is str or kind is bytes else as_array(value)
        if array is None:
            entry = value
            if kind not in (str, np.str_, bytes):
                entry = _PickledValue(objects.dump(value.value if kind is Verbatim else value))
            return self._append_mixed(entry, len(entry))
        self._check(array.nbytes)
        if not row:
            self._shape, self._dtype, self._row_bytes = array.shape, array.dtype, array.nbytes
            plain = kind is array.dtype.type and array.dtype.kind in "biufc"
            self._scalar = kind if plain or (kind in _NUMBERS and _NUMBERS[kind] == array.dtype) else None
            self._room = max(1, min(self._expected, self._max_bytes // max(array.nbytes, 1)))
            self._dense = self._allocate((self._room, *array.shape), array.dtype)
        if row < self._room and array.shape == self._shape and array.dtype == self._dtype:
            self._dense[row] = array
            self.rows = row + 1
            return array.nbytes
        return self._append_mixed(array if kind is list else array.copy(), array.nbytes)

    def extend(self, numbers: list[Any]) -> None:
        """Append NumPy scalars of one type, and empty the list."""
        stop = self.rows + len(numbers)
        if stop <= self._room and type(numbers[0]) is self._scalar:
            self._dense[self.rows : stop] = numbers
            self.rows = stop
        else:
            for number in numbers:
                self.append(number)
        numbers.clear()

    def _check(self, nbytes: int) -> None:
        if nbytes > self._max_row_bytes:
            raise RowTooLarge(nbytes, self._max_row_bytes)

    def _append_mixed(self, entry: Any, nbytes: int) -> int:
        self._check(nbytes)
        if self._room:
            self._mixed = list(Dense(self._dense[: self.rows]).views())
            self._room = 0
        self._mixed.append(entry)
        self.rows += 1
        return nbytes

    def finish(self, rows: int) -> Column:
        """The first `rows` values: a row that failed in another column may have left one more."""
        if self._room:
            return Dense(self._dense if rows == self._room else self._dense[:rows])
        entries = self._mixed[:rows]
        kinds = set(map(type, entries))
        if kinds == {bytes}:
            return Blobs.of("bytes", entries)
        if kinds <= {str, np.str_} and (texts := _texts(entries)) is not None:
            return texts
        if kinds == {np.ndarray} and len({(entry.dtype, entry.ndim) for entry in entries}) == 1:
            if all(entry.shape == entries[0].shape for entry in entries):
                return Dense(np.stack(entries, dtype=entries[0].dtype))
            return Ragged.of(entries)
        return Blobs.of("object", [_frame(entry) for entry in entries])


def _texts(values: Iterable[Any]) -> Blobs | None:
    try:
        return Blobs.of("text", list(map(str.encode, values)))
    except UnicodeEncodeError:  # a lone surrogate
        return None


def _frame(entry: Any) -> bytes:
    if type(entry) is _PickledValue:
        return entry
    return objects.dump(as_text(entry) if type(entry) is str else entry)


def _is_ragged(values: list[Any], max_row_bytes: int) -> bool:
    if not all(type(value) is np.ndarray and value.nbytes <= max_row_bytes for value in values):
        return False
    forms = {(value.dtype, value.ndim) for value in values}
    return len(forms) == 1 and len({v.shape for v in values}) > 1 and as_array(values[0]) is not None


def _integer_lists(values: Sequence[Any], max_row_bytes: int) -> Column | None:
    """The column that `ColumnBuilder` would make of lists of integers, in one array."""
    if not all(map(_begins_with_int, values)) or 8 * max(sizes := list(map(len, values))) > max_row_bytes:
        return None
    offsets = offsets_of(sizes)
    flat = np.empty(offsets[-1], np.int64)
    if not all(map(_pack_integers, values, repeat(flat), offsets.tolist())):
        return None
    if len(set(sizes)) == 1:
        return Dense(flat.reshape(len(sizes), -1))
    return Ragged(flat.dtype, np.array(sizes, np.int64)[:, None], offsets, flat)


def column_of(values: NDArray[Any] | Sequence[Any], max_row_bytes: int = 2**63, own: bool = False) -> Column:
    """A column from an array whose first axis is the row, or from a value a row.

    With `own`, nothing else will change the values, so they are not copied.
    """
    if own and isinstance(values, list) and _is_ragged(values, max_row_bytes):
        return Ragged.of(values)
    if isinstance(values, np.ndarray):
        if promotion.is_masked(values):
            values = promotion.masked_rows(values)
        elif values.ndim == 1 and values.dtype.kind in "US":
            values = values.tolist()
        elif values.dtype.hasobject or not values.dtype.itemsize:
            values = list(values)
        elif values.nbytes > max_row_bytes * len(values):
            raise RowTooLarge(values.nbytes // len(values), max_row_bytes)
        else:
            return Dense(np.asarray(values))
    if len(values) and (column := _integer_lists(values, max_row_bytes)) is not None:
        return column
    plain_text = set(map(type, values)) == {str} and max(map(len, values)) <= max_row_bytes
    if plain_text and (column := _texts(values)) is not None:
        return column
    builder = ColumnBuilder(len(values), np.empty, 64 << 20, max_row_bytes)
    for value in values:
        builder.append(value)
    return builder.finish(len(values))

"""Putting values of several types into one array without changing any.

NumPy's own promotion can: int64 with uint64 or with a float is float64, which rounds large integers;
the finer unit of two dates may not reach both; text takes the width of the longest; and masks are lost.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

OBJECT = np.dtype(object)
_EXACT_FLOAT = 2**53  # float64 holds every integer up to this
_ORDINARY_TEXT_BYTES = 16 << 20


def is_masked(value: Any) -> bool:
    module = sys.modules.get("numpy.ma")  # NumPy 2 loads it on first use
    return module is not None and isinstance(value, getattr(module, "MaskedArray", ()))


def masked_rows(array: Any) -> list[Any]:
    """The rows of a masked array. Those of a vector have no axes, and keep its dtype and fill value."""
    mask = np.ma.getmaskarray(array)
    return [
        np.ma.MaskedArray(array.data[row, ...], mask[row, ...], fill_value=array.fill_value)
        for row in range(len(array))
    ]


def mostly_padding(cells: int, cell_bytes: int, text_bytes: int) -> bool:
    """Whether a fixed-width array of text would be large, and over three quarters padding."""
    return cells * cell_bytes > max(_ORDINARY_TEXT_BYTES, 4 * text_bytes)


def leaves(value: Any) -> list[Any]:
    """What nested lists and tuples hold, in order."""
    found = [value]
    while not {list, tuple}.isdisjoint(map(type, found)):
        found = [leaf for each in found for leaf in (each if type(each) in (list, tuple) else (each,))]
    return found


def may_be_rounded(array: Array) -> bool:
    """Whether a float array has a NaN, or a number that another integer could have been rounded to."""
    return array.dtype.kind in "fc" and array.size > 0 and not float(abs(array).max()) < _EXACT_FLOAT


def fits(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether every value is the same in `dtype`, which is an integer type or one that NumPy promotes to."""
    if array.dtype == dtype or not array.size:
        return True
    if array.dtype.kind in "mM":
        try:
            return bool(np.array_equal(array.astype(dtype).astype(array.dtype), array, equal_nan=True))
        except OverflowError:  # an older NumPy wraps round instead
            return False
    if array.dtype.kind not in "iu":
        return True
    low, high = int(array.min()), int(array.max())
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
    # Python compares an int with a float exactly, and NumPy does not.
    return max(-low, high) <= _EXACT_FLOAT or bool(array.tolist() == array.astype(dtype).tolist())


def common_dtype(arrays: Sequence[Array]) -> np.dtype[Any]:
    """NumPy's choice if it keeps every value, else another type that does, else `object`.

    Empty arrays have no say, since an empty list has no type of its own.
    """
    arrays = [array for array in arrays if array.size] or [max(arrays, key=np.ndim)]
    dtypes = list(dict.fromkeys(array.dtype for array in arrays))
    if len(dtypes) == 1:
        return dtypes[0]
    kinds = {dtype.kind for dtype in dtypes}
    choices = [np.result_type(*dtypes)]
    if choices[0].kind in "US":
        cells, text_bytes = sum(array.size for array in arrays), sum(array.nbytes for array in arrays)
        return OBJECT if mostly_padding(cells, choices[0].itemsize, text_bytes) else choices[0]
    if choices[0].kind == "f" and kinds <= set("biu"):
        choices = [np.dtype(np.int64), np.dtype(np.uint64)]
    elif kinds in ({"M"}, {"m"}):
        choices += dtypes
    return next((each for each in choices if all(fits(array, each) for array in arrays)), OBJECT)


def for_dtype(array: Array, dtype: np.dtype[Any]) -> Array:
    """What to assign to an array of `dtype`. As objects, NumPy would make integers of some dates."""
    if dtype != OBJECT or array.dtype.kind not in "mM":
        return array
    return np.fromiter(array.flat, object, array.size).reshape(array.shape)


def keeping_masks(
    combine: Callable[[list[Array]], Array],
    arrays: Sequence[Any],
    combine_masks: Callable[[list[Array]], Array] | None = None,
) -> Array:
    """`combine(arrays)`, which is masked if any of them is."""
    if set(map(type, arrays)) == {np.ndarray} or not any(map(is_masked, arrays)):
        return combine(list(arrays))
    typed = [array for array in arrays if array is not np.ma.masked]  # that constant claims to be float64
    blank = np.zeros((), typed[0].dtype if typed else float)
    data = combine([blank if array is np.ma.masked else np.ma.getdata(array) for array in arrays])
    mask = (combine_masks or combine)([np.ma.getmaskarray(array) for array in arrays])
    fill = next((a.fill_value for a in typed if is_masked(a) and a.dtype == data.dtype), None)
    return np.ma.MaskedArray(data, mask, fill_value=fill)


def concatenate(arrays: Sequence[Array]) -> Array:
    """`np.concatenate` that keeps every value and mask."""

    def join(parts: list[Array]) -> Array:
        dtype = common_dtype(parts)
        return np.concatenate([for_dtype(part, dtype) for part in parts], dtype=dtype, casting="unsafe")

    plain = all(type(array) is np.ndarray and array.dtype == arrays[0].dtype for array in arrays)
    return np.concatenate(arrays) if plain else keeping_masks(join, arrays)


def _in_range(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether numbers lie in a numeric type's range, so that a cast does no more than round them."""
    if not array.size or array.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        return True
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool((np.isinf(array.astype(dtype)) == np.isinf(array)).all())
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low - 1 < array.min().item() and array.max().item() < high + 1)


def with_room_for(fill: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype`, or the next wider type if a pad value is outside its range."""
    value = np.asarray(fill)
    if _in_range(value, dtype):
        return dtype
    if value.dtype.kind == "f" and dtype.kind != "f":
        return np.promote_types(dtype, np.float32)
    ladder = ("f4", "f8") if dtype.kind == "f" else ("i1", "i2", "i4", "i8", "u8")
    wider = (np.dtype(each) for each in ladder if np.can_cast(dtype, each) or each[1] == "8")
    return next((each for each in wider if _in_range(value, each)), OBJECT)


def cast(value: Any, dtype: np.dtype[Any]) -> Array:
    """`np.asarray(value, dtype)` that keeps a mask, and refuses a number that would wrap or overflow."""
    dtype = np.dtype(dtype)
    if is_masked(value):
        return np.ma.MaskedArray(cast(value.filled(0), dtype), np.ma.getmaskarray(value))
    if dtype.kind in "iuf" and (array := np.asarray(value)).dtype != dtype:
        rounded = may_be_rounded(array) and isinstance(value, list | tuple)
        for part in map(np.asarray, leaves(value)) if rounded else [array]:
            if not _in_range(part, dtype):
                raise OverflowError(f"values from {part.min()} to {part.max()} do not fit in {dtype}")
    return np.asarray(value, dtype)

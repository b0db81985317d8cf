"""Transforms that copy, join, fill, compare and slice arrays."""

from __future__ import annotations

import enum
import numbers
import operator as operators
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mdpipe._kernels import Transform, arrays
from mdpipe._util.checks import check_int
from mdpipe.transforms._dtypes import check_dtype

Constant = str | bytes | float | bool
Index = int | list[int] | slice | EllipsisType | None


def _check_constant(name: str, value: Any) -> Any:
    if not isinstance(value, str | bytes | int | float | np.number | np.bool_):
        raise TypeError(f"{name} must be a number, a bool, a string or bytes, not {value!r}")
    return value


def _check_vector(name: str, value: Any) -> Any:
    if value is not None and np.ndim(value) != 1:
        raise ValueError(f"{name} must be an array of one axis, not {value!r}")
    return None if value is None else np.array(value)


def _check_index(index: Any) -> slice | list[int]:
    if index is None or index is Ellipsis or index is True:
        return slice(None)
    if isinstance(index, slice):
        index.indices(0)  # refuses a step of 0, and bounds that are no integers
        return index
    places: list[Any] = index if isinstance(index, list) else [index]
    if not places or not all(isinstance(each, numbers.Integral) for each in places):
        raise TypeError(f"each of slices must be an int, a list of ints, a slice or None, not {index!r}")
    return list(map(int, places))


class Relational(enum.IntEnum):
    """How `Mask` compares each element with its constant."""

    EQ = 0
    NE = 1
    GT = 2
    GE = 3
    LT = 4
    LE = 5


class Duplicate(Transform):
    """Give one column twice. `map` needs two `output_columns`."""

    def __init__(self) -> None:
        self._step = arrays.Duplicate()


class Concatenate(Transform):
    """Join `prepend`, the input columns and `append` into one column. All have one axis and one dtype."""

    def __init__(
        self, axis: int = 0, prepend: ArrayLike | None = None, append: ArrayLike | None = None
    ) -> None:
        check_int("axis", axis, -1, 0)
        self._step = arrays.Concatenate(_check_vector("prepend", prepend), _check_vector("append", append))


class Fill(Transform):
    """Set every element to `fill_value`, which is cast to the input's dtype."""

    def __init__(self, fill_value: Constant) -> None:
        self._step = arrays.Fill(_check_constant("fill_value", fill_value))


class Mask(Transform):
    """Compare each element with `constant`, which is cast to the input's dtype. The result has `dtype`."""

    def __init__(self, operator: Relational, constant: Constant, dtype: Any = "bool") -> None:
        # By name, so that MindSpore's own members serve too.
        if not isinstance(operator, enum.Enum) or operator.name not in Relational.__members__:
            raise TypeError(f"operator must be a member of Relational, not {operator!r}")
        if (result := check_dtype("dtype", dtype)).kind in "SU":
            raise TypeError(f"dtype must be a bool or a number type, not {dtype!r}")
        compare = getattr(operators, operator.name.lower())
        self._step = arrays.Mask(compare, _check_constant("constant", constant), result)


class Slice(Transform):
    """Take part of each axis: an index, a list of them, a `slice`, or None for all. No axis is dropped."""

    def __init__(self, *slices: Index) -> None:
        if not slices:
            raise ValueError("Slice needs an index, a list or a slice for at least one axis")
        self._step = arrays.Slice(list(map(_check_index, slices)))

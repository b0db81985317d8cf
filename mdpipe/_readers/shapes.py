"""Giving the flat values of a record file the shapes that its schema declares."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._shm.columns import Values, offsets_of

Shape = tuple[int, ...]
"""At most one size is -1, which stands for whatever fits."""


def check_shape(name: str, shape: Any) -> Shape:
    if not isinstance(shape, list | tuple) or not all(type(size) is int for size in shape):
        raise TypeError(f"the shape of column {name!r} must be a list of ints, not {shape!r:.80}")
    if len(shape) > 30 or shape.count(-1) > 1 or not all(-1 <= size < 2**31 for size in shape):
        raise ValueError(f"the shape of column {name!r} must be sizes and at most one -1, not {shape!r:.80}")
    return tuple(shape)


def fits(shape: Shape, count: int) -> bool:
    known = abs(math.prod(shape))
    return bool(known) and not count % known if -1 in shape else count == known


def fitted(name: str, shape: Shape, count: int) -> Shape:
    if not fits(shape, count):
        raise ValueError(f"column {name!r} has {count} values, which do not fit its shape {list(shape)}")
    return tuple(count // -math.prod(shape) if size < 0 else size for size in shape)


def rows_of(name: str, flat: NDArray[Any], counts: NDArray[np.int64], shape: Shape) -> Values:
    """A column from its rows' values, end to end."""
    if (counts == counts[0]).all():
        return flat.reshape(len(counts), *fitted(name, shape, int(counts[0])))
    rows = [flat[start:stop] for start, stop in pairwise(offsets_of(counts.tolist()).tolist())]
    return rows if shape == (-1,) else [row.reshape(fitted(name, shape, len(row))) for row in rows]


def sizes_of(parts: list[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, parts), np.int64, len(parts))


def floats(name: str, parts: list[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The values in these buffers, end to end, and how many each has."""
    counts, over = np.divmod(sizes_of(parts), dtype.itemsize)
    if over.any():
        raise ValueError(f"column {name!r} ends in the middle of a number")
    return np.frombuffer(b"".join(parts), dtype), counts

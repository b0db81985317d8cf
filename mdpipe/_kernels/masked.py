"""Transforms on NumPy's masked arrays. A result is masked wherever a masked value had a part in it.

No step knows about masks. The chain is run several times with the same draws, each time with another
number in the masked places, and the results are masked where they differ.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mdpipe._kernels.step import Step
from mdpipe._shm.columns import Values
from mdpipe._shm.promotion import is_masked

_RUNS = 3


def _filled(row: Any, run: int) -> Any:
    if not is_masked(row):
        return row
    if row.dtype.kind in "iu":
        fills = (0, 1, np.iinfo(row.dtype).max)
    else:  # NaN survives any weight, and 255 a cast to integers
        fills = (0, 255, np.nan if row.dtype.kind in "fc" else 1)  # type: ignore[assignment]
    return np.where(np.ma.getmaskarray(row), np.array(fills[run]).astype(row.dtype), row.data)


def _merged(results: Sequence[Any]) -> Any:
    first, *others = map(np.asarray, results)
    mask = np.zeros(first.shape, bool)
    for other in others:
        mask |= (first != other) & ((first == first) | (other == other))  # two NaNs do not differ
    return np.ma.MaskedArray(first, mask)


def run_masked(
    steps: list[Step], columns: list[Values], run: Callable[[list[Values]], Iterable[list[Any]]]
) -> list[Values]:
    """`run` gives the chain's result for plain columns, as a list of rows for each column."""
    for step in steps:
        if not step.takes_masked:
            raise TypeError(f"{step.name} cannot keep a masked array's mask; map x.filled(value) first")
    with np.errstate(invalid="ignore", over="ignore"):
        runs = [list(run([[_filled(row, n) for row in column] for column in columns])) for n in range(_RUNS)]
    merged: list[Values] = []
    for column, results in zip(columns, zip(*runs)):
        rows = [(given, each[0], _merged(each)) for given, each in zip(column, zip(*results))]
        merged.append([new if is_masked(given) or new.mask.any() else plain for given, plain, new in rows])
    return merged

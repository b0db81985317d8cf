"""Runs steps over a chunk depth first: a tile passes through all of them while it is in cache."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdpipe._kernels.masked import run_masked
from mdpipe._kernels.step import Array, Shapes, Step
from mdpipe._kernels.targets import TargetCheck
from mdpipe._seeding.draws import Draws
from mdpipe._shm.bfloat import is_numeric
from mdpipe._shm.columns import Allocate, Values
from mdpipe._shm.promotion import is_masked

TILE_BYTES = 768 * 1024


@functools.cache
def _keep_heap_warm() -> None:
    """Free one large block, never touched. glibc then stops returning smaller ones to the kernel.

    Otherwise each tile's intermediates are fresh pages, whose faults cost more than the work on them.
    """
    np.empty(8 * 2**20, np.uint8)


class Chain:
    """Consecutive built-in transforms, compiled."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self._checks = [TargetCheck(step) for step in steps]
        # Each step takes its own slice of one random stream: a stream for each would cost more than a tile.
        ends = list(itertools.accumulate((step.draws for step in steps), initial=0))
        self.draws = ends[-1]
        self._draw_slices = list(itertools.starmap(slice, itertools.pairwise(ends)))

    def prepare(self) -> None:
        """Import what the steps need, without running any."""
        for step in self.steps:
            step.prepare()

    def run(self, columns: list[Values], draws: Draws, allocate: Allocate) -> list[Values]:
        """Transform a chunk. `allocate` is asked for a final dense result, after one tile at most."""
        if not self.steps or not len(columns[0]):
            return columns
        if any(any(map(is_masked, column)) for column in columns if isinstance(column, list)):
            return run_masked(
                self.steps, columns, lambda plain: map(rows_of, self.run(plain, draws, np.empty))
            )
        _keep_heap_warm()
        drawn = draws.fork(0).uniform(self.draws) if self.draws else np.empty((len(columns[0]), 0))
        uniforms = [drawn[:, own] for own in self._draw_slices]
        columns = [stack_small(column) for column in columns]
        dense = len(columns) == 1 and self._ends_dense(columns[0])
        return _Sweep(self.steps, self._checks, uniforms, allocate if dense else None).run(columns)

    def _ends_dense(self, column: Values) -> bool:
        equal = alike = True  # alike: equal but for height and width
        if isinstance(column, list):
            if all(isinstance(row, np.ndarray | bytes) for row in column):
                forms = {(row.shape, row.dtype) for row in column if isinstance(row, np.ndarray)}
                equal = len(forms) == 1
                alike = len({(len(shape), shape[2:], dtype) for shape, dtype in forms}) <= 1
            else:
                equal = alike = False
        for step in self.steps:
            if step.shapes is Shapes.SIZED:
                equal = alike
            elif step.shapes is not Shapes.KEPT:
                equal, alike = False, alike and step.shapes is Shapes.RESIZED
        return equal


def stack_small(column: Values) -> Values:
    """A list of small, equal rows as one array: the copy costs less than a call for each row."""
    if not isinstance(column, list) or len(column) < 2:
        return column
    first = column[0]
    if type(first) in (int, float, bool) and all(type(row) is type(first) for row in column):
        stacked = np.array(column)
        return stacked if stacked.dtype == np.dtype(type(first)) else column
    if isinstance(first, np.ndarray | np.number) and first.nbytes <= TILE_BYTES // 16:
        kind, shape, dtype = type(first), first.shape, first.dtype
        if all(type(row) is kind and row.shape == shape and row.dtype == dtype for row in column):
            return np.array(column, dtype)
    return column


def rows_of(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    return [values[row, ...] for row in range(len(values))]


class _Sweep:
    """One chunk on its way through the steps. Tiles finish in the order of their rows."""

    def __init__(
        self, steps: list[Step], checks: list[TargetCheck], uniforms: list[Array], allocate: Allocate | None
    ) -> None:
        self.steps, self.checks, self.uniforms, self.allocate = steps, checks, uniforms, allocate
        self.rows = len(uniforms[0])
        self.writer = max((at for at, step in enumerate(steps) if not step.passes_through), default=0)
        self.finished: list[Sequence[Values]] = []
        self.done = 0  # rows finished
        self.slot: Array | None = None
        self.placed = 0  # rows finished that lie in the slot
        self.unchanged: Array | None = None

    def run(self, columns: list[Values]) -> list[Values]:
        if isinstance(columns[0], np.ndarray) and not any(step.draws for step in self.steps):
            self.unchanged = columns[0]
        self.push(0, columns)
        if self.slot is not None and self.placed == self.rows:
            return [self.slot]
        if len(self.finished) == 1:
            return list(self.finished[0])
        if len({len(tile) for tile in self.finished}) > 1:
            raise ValueError("the transforms gave different numbers of columns for different rows")
        return [[row for piece in pieces for row in rows_of(piece)] for pieces in zip(*self.finished)]

    def push(self, index: int, columns: Sequence[Any]) -> None:
        """Take the rows that follow the finished ones through the steps from `index` on."""
        count, last = len(columns[0]), len(self.steps) - 1
        placed = self.placed
        while index <= last:
            step = self.steps[index]
            dense = all(isinstance(column, np.ndarray) for column in columns)
            if count > 1:
                row_bytes = step.row_bytes(columns[0]) if dense else TILE_BYTES
                if count * row_bytes > TILE_BYTES:
                    size = max(1, TILE_BYTES // row_bytes)
                    for start in range(0, count, size):
                        self.push(index, [column[start : start + size] for column in columns])
                    return
            if self.checks[index].rows_left:
                self.checks[index].look([column[0] for column in columns])
            u = self.uniforms[index][self.done : self.done + count]
            allocate = self.place if index == self.writer else np.empty
            if dense:
                columns = step.run(list(columns), u, allocate)
            else:
                columns = step.run_row([column[0] for column in columns], u, allocate)
            index += 1
        result = columns[0]
        numeric = isinstance(result, np.ndarray) and is_numeric(result.dtype)
        if self.allocate and numeric and self.placed == placed and result is not self.unchanged:
            columns = [self.place(result.shape, result.dtype)]
            columns[0][...] = result
        self.finished.append(columns)
        self.done += count

    def place(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Room for the tile that is about to finish."""
        if self.slot is None and self.allocate is not None and not self.done:
            self.slot = self.allocate((self.rows, *shape[1:]), np.dtype(dtype))
        if self.slot is None or self.slot.shape[1:] != shape[1:] or self.slot.dtype != dtype:
            return np.empty(shape, dtype)
        self.placed += shape[0]
        return self.slot[self.done : self.done + shape[0]]

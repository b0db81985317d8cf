"""Steps for any array, and the step that picks a chain for each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._kernels.chain import Chain, rows_of, stack_small
from mdpipe._kernels.step import Array, Shapes, Step, Uniforms
from mdpipe._seeding.draws import Draws
from mdpipe._shm.columns import Allocate, Values
from mdpipe._shm.promotion import fits, with_room_for


@dataclass
class OneHot(Step):
    classes: int
    smoothing: float
    takes_masked = False

    def row_bytes(self, x: Array) -> int:
        return super().row_bytes(x) * self.classes

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if x.dtype.kind not in "iu":
            raise TypeError(f"OneHot needs integer labels, not {x.dtype}")
        wrong = (x < 0) | (x >= self.classes)
        if wrong.any():
            raise ValueError(f"OneHot needs labels from 0 to {self.classes - 1}, not {x[wrong][0]}")
        shape = [size for size in x.shape[1:] if size != 1]
        out = allocate((len(x), *shape, self.classes), np.dtype(np.float64) if self.smoothing else x.dtype)
        rest = self.smoothing / self.classes
        out.fill(rest)
        out.reshape(-1, self.classes)[np.arange(x.size), x.ravel()] = 1 - self.smoothing + rest
        return out


@dataclass
class PadEnd(Step):
    shape: tuple[int | None, ...]
    value: Any

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if x.ndim - 1 != len(self.shape):
            raise ValueError(f"PadEnd to {list(self.shape)} needs as many axes, not shape {x.shape[1:]}")
        shape = (len(x), *(old if new is None else new for old, new in zip(x.shape[1:], self.shape)))
        text = x.dtype.kind in "SU"
        if not text:
            self.check_numeric(x)
        if self.value is not None and text != isinstance(self.value, str | bytes):
            raise TypeError(f"PadEnd cannot pad {x.dtype} values with {self.value!r}")
        fill = np.zeros((), x.dtype) if self.value is None else np.array(self.value)
        fill = fill.astype(x.dtype.kind if text else with_room_for(fill, x.dtype))
        if not text and (fill.dtype.hasobject or not fits(x, fill.dtype)):
            raise ValueError(
                f"PadEnd finds no type that holds both these {x.dtype} values and {self.value!r}"
            )
        out = np.empty(shape, np.result_type(x, fill)) if text else allocate(shape, fill.dtype)
        out[...] = fill
        kept = tuple(slice(min(old, new)) for old, new in zip(x.shape, shape))
        out[kept] = x[kept]
        return out


class Branches(Step):
    """`pick` turns draws into the chains that each row runs: (rows, stages), with -1 for none."""

    shapes = Shapes.ANY

    def __init__(self, chains: list[Chain], pick: Callable[[Uniforms], Array], draws: int) -> None:
        self.chains, self.pick, self.draws = chains, pick, draws + 1

    def prepare(self) -> None:
        for chain in self.chains:
            chain.prepare()

    def run_row(self, values: list[Any], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        return self._route([[value] for value in values], u)

    def run(self, columns: list[Array], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        return self._route(columns, u)

    def _route(self, columns: Sequence[Values], u: Uniforms) -> list[Values]:
        draws = Draws((u[:, 0] * 2**53).astype(np.uint64))
        rows = [list(rows_of(column)) for column in columns]
        for stage in self.pick(u[:, 1:]).T:
            for number in sorted(set(stage.tolist()) - {-1}):
                chain, (chosen,) = self.chains[number], (stage == number).nonzero()
                inputs: list[Values] = [[column[row] for row in chosen] for column in rows]
                for column, result in zip(rows, chain.run(inputs, draws[chosen].fork(number), np.empty)):
                    for row, value in zip(chosen, rows_of(result)):
                        column[row] = value
        return [stack_small(column) for column in rows]

"""Steps that copy, join, fill, compare and slice arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._kernels.step import Array, Shapes, Step, Uniforms
from mdpipe._shm.columns import Allocate, Values


def _is_text(x: Array) -> bool:
    return x.dtype.kind in "SU"


def _as_type_of(step: Step, value: Any, x: Array) -> Array:
    """A constant in the input's type, as MindSpore has it. Text keeps its own length."""
    constant = np.array(value)
    if not _is_text(x):
        step.check_numeric(x)
    if _is_text(x) != _is_text(constant):
        raise TypeError(f"{step.name} cannot use {value!r} with {x.dtype} values")
    return constant.astype(x.dtype.kind if _is_text(x) else x.dtype)


class Duplicate(Step):
    shapes = Shapes.ANY
    takes_masked = False

    def run(self, columns: list[Array], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        self.check_columns(len(columns))
        return [columns[0], columns[0].copy()]  # the trainer may change either

    def run_row(self, values: list[Any], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        self.check_columns(len(values))
        return [values, copy.deepcopy(values)]


@dataclass(eq=False)
class Concatenate(Step):
    before: Array | None
    after: Array | None
    shapes = Shapes.ANY
    takes_masked = False

    def run(self, columns: list[Array], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        if wrong := [column.shape[1:] for column in columns if column.ndim != 2]:
            raise ValueError(f"Concatenate needs arrays of one axis, not shape {wrong[0]}")
        ends = [
            [] if end is None else [np.tile(end, (len(columns[0]), 1))] for end in (self.before, self.after)
        ]
        parts = [*ends[0], *columns, *ends[1]]
        if len(kinds := {part.dtype.kind if _is_text(part) else part.dtype.name for part in parts}) > 1:
            raise TypeError(f"Concatenate needs arrays of one dtype, not {sorted(kinds)}; use TypeCast")
        return [np.concatenate(parts, axis=1)]


@dataclass
class Fill(Step):
    value: Any

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        value = _as_type_of(self, self.value, x)
        out: Array = (np.empty if _is_text(x) else allocate)(x.shape, value.dtype)
        out[...] = value
        return out


@dataclass
class Mask(Step):
    compare: Callable[[Array, Array], Array]
    constant: Any
    dtype: np.dtype[Any]

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        return self.compare(x, _as_type_of(self, self.constant, x)).astype(self.dtype, copy=False)


@dataclass
class Slice(Step):
    axes: Sequence[slice | list[int]]
    shapes = Shapes.ANY

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        shape = x.shape[1:]
        if len(self.axes) > len(shape):
            raise ValueError(f"Slice was given {len(self.axes)} axes, and the value has shape {shape}")
        for axis, chosen in enumerate(self.axes):
            if isinstance(chosen, list) and not -shape[axis] <= min(chosen) <= max(chosen) < shape[axis]:
                raise ValueError(f"Slice cannot take {chosen} from axis {axis} of shape {shape}")
            x = x[(slice(None),) * (axis + 1) + (chosen,)]  # an axis at a time, so that lists do not pair up
        return x

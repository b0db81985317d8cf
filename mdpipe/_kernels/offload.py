"""The trailing steps of a map, left to the device: what the host still does, and what the device must."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mdpipe._kernels.step import Array, Step, Uniforms
from mdpipe._kernels.tone import ChannelsFirst, Pointwise, Tone, ToTensor, as_line
from mdpipe._kernels.transform import Operation, Transform, is_builtin
from mdpipe._shm.columns import Allocate


class Finish(NamedTuple):
    """Move the channels first, multiply and add in float32, and cast."""

    scale: tuple[float, ...]  # for each channel, or one for all
    shift: tuple[float, ...]
    dtype: str | None  # None: only the layout changes
    transposes: bool
    adds_channel: bool  # to an (H, W) image
    batch_axes: int

    def has_channels(self, ndim: int) -> bool:
        return ndim - self.batch_axes > 2

    def factors(self, ndim: int) -> Array:
        """The scale and the shift, shaped for an array of `ndim` axes after its channels have moved."""
        axes = (-1, 1, 1) if self.transposes else (-1,)
        shape = axes if self.has_channels(ndim) else ()
        return np.array(np.broadcast_arrays(self.scale, self.shift), np.float32).reshape(2, *shape)


class _Checked(Step):
    """It changes nothing, but refuses the rows that its parts would, so that bad rows stay the same."""

    passes_through = True

    def __init__(self, parts: list[Pointwise]) -> None:
        self._parts = parts
        self._passed: set[tuple[Any, ...]] = set()

    def row_bytes(self, x: Array) -> int:
        return 0

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if (form := (x.dtype, x.ndim, x.shape[-1] if x.ndim > 3 else 0, not x.size)) not in self._passed:
            row = x[:1]
            for part in self._parts:
                row = np.asarray(part.apply(row, u, np.empty))
            self._passed.add(form)
        return x


def _step_of(operation: Operation) -> Any:
    single = isinstance(operation, Transform) and is_builtin(operation) and not operation._members
    return operation._compile() if single else None  # type: ignore[attr-defined]


def count_trailing(operations: Sequence[Operation]) -> int:
    """How many of the last operations a `Finish` can stand for."""
    steps = list(map(_step_of, operations))
    first = max((at + 1 for at, step in enumerate(steps) if not isinstance(step, Pointwise)), default=0)
    for at in range(first, len(steps)):
        lengths = {np.size((step.affine() or (1,))[0]) for step in steps[at:]}
        if len(lengths - {1}) < 2 and Tone(steps[at:]).finds_channels and as_line(steps[at:]):
            return len(steps) - at
    return 0


def leave(operations: Sequence[Operation], batch_axes: int) -> tuple[list[Operation], Finish]:
    """For operations that `count_trailing` counted: stand-ins with the same descriptions, and the rest."""
    parts: list[Pointwise] = list(map(_step_of, operations))
    stand_ins: list[Any] = list(map(copy.copy, operations))
    for at, stand_in in enumerate(stand_ins):
        stand_in._step = _Checked([] if at else parts)
    line = as_line(parts)
    assert line is not None
    types = [getattr(part, "dtype", "float32") for part in parts if not isinstance(part, ChannelsFirst)]
    return stand_ins, Finish(
        tuple(line[0].tolist()),
        tuple(line[1].tolist()),
        str(types[-1]) if types else None,
        any(part.transposes for part in parts),
        any(isinstance(part, ToTensor) for part in parts),
        batch_axes,
    )

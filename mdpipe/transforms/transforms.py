"""Transforms for any column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from mdpipe._kernels import Transform, compile_chain, general, tone
from mdpipe._kernels.annotated import Roles
from mdpipe._kernels.step import Array, Step, Uniforms
from mdpipe._kernels.transform import Operation, call_in_order, give_roles
from mdpipe._seeding.draws import eager_draws
from mdpipe._util.checks import check_callable, check_int, check_number
from mdpipe.transforms._arrays import Concatenate, Duplicate, Fill, Mask, Relational, Slice
from mdpipe.transforms._dtypes import check_dtype

__all__ = [
    "Compose",
    "Concatenate",
    "Duplicate",
    "Fill",
    "Mask",
    "OneHot",
    "PadEnd",
    "RandomApply",
    "RandomChoice",
    "RandomOrder",
    "Relational",
    "Slice",
    "TypeCast",
]


def _check_members(transforms: Sequence[Operation]) -> tuple[Operation, ...]:
    if not isinstance(transforms, list | tuple):
        raise TypeError(f"transforms must be a list of transforms or functions, not {transforms!r}")
    if not transforms:
        raise ValueError("transforms must not be empty")
    for place, member in enumerate(transforms):
        check_callable(f"transforms[{place}]", member)
    return tuple(transforms)


class TypeCast(Transform):
    """Convert to `data_type`: a NumPy dtype, its name, or a MindSpore dtype. Floats are truncated."""

    def __init__(self, data_type: Any) -> None:
        self._step = tone.Cast(check_dtype("data_type", data_type))


class OneHot(Transform):
    """Turn integer labels into one-hot vectors of the same dtype, or float64 ones when smoothed."""

    def __init__(self, num_classes: int, smoothing_rate: float = 0.0) -> None:
        self._step = general.OneHot(
            check_int("num_classes", num_classes, 1), check_number("smoothing_rate", smoothing_rate, 0, 1)
        )


class PadEnd(Transform):
    """Pad or cut each axis at its end to `pad_shape`; None keeps an axis. Pads with 0 or "" by default."""

    def __init__(self, pad_shape: Sequence[int | None], pad_value: float | str | bytes | None = None) -> None:
        if not isinstance(pad_shape, list | tuple):
            raise TypeError(f"pad_shape must be a list of sizes, not {pad_shape!r}")
        if not isinstance(pad_value, int | float | str | bytes | np.number | None):
            raise TypeError(f"pad_value must be a number, a string or bytes, not {pad_value!r}")
        shape = tuple(None if size is None else check_int("pad_shape", size, 1) for size in pad_shape)
        self._step = general.PadEnd(shape, pad_value)


class Compose(Transform):
    """Apply transforms or functions in order."""

    _is_sequence = True

    def __init__(self, transforms: Sequence[Operation]) -> None:
        self._members = _check_members(transforms)


class _Branching(Transform):
    _branches: list[tuple[Operation, ...]]
    _draws = 1

    def __init__(self, transforms: Sequence[Operation]) -> None:
        self._members = _check_members(transforms)
        self._branches = [(member,) for member in self._members]

    def _pick(self, u: Uniforms) -> Array:
        """The branches that each row takes, in order; -1 is none."""
        raise NotImplementedError

    def _with_roles(self, roles: Roles) -> Transform:
        bound: Any = super()._with_roles(roles)
        bound._branches = [give_roles(each, roles) for each in self._branches]
        return cast(Transform, bound)

    def _compile(self) -> Step:
        return general.Branches([compile_chain(each) for each in self._branches], self._pick, self._draws)

    def _call_members(self, columns: tuple[Any, ...]) -> tuple[Any, ...]:
        for number in self._pick(eager_draws().uniform(self._draws))[0]:
            if number >= 0:
                columns = call_in_order(self._branches[number], columns)
        return columns


class RandomApply(_Branching):
    """Apply all the transforms with probability `prob`, and otherwise none."""

    def __init__(self, transforms: Sequence[Operation], prob: float = 0.5) -> None:
        super().__init__(transforms)
        self._branches = [self._members]
        self._prob = check_number("prob", prob, 0, 1)

    def _pick(self, u: Uniforms) -> Array:
        return np.where(u < self._prob, 0, -1)


class RandomChoice(_Branching):
    """Apply one of the transforms, each as likely as the others."""

    def _pick(self, u: Uniforms) -> Array:
        return (u * len(self._members)).astype(np.intp)


class RandomOrder(_Branching):
    """Apply all the transforms, in a random order."""

    def __init__(self, transforms: Sequence[Operation]) -> None:
        super().__init__(transforms)
        self._draws = len(self._members)

    def _pick(self, u: Uniforms) -> Array:
        return u.argsort(axis=1, kind="stable")

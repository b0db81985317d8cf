"""`map(roles=...)`: steps that change a row's images, and take its other columns along."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from mdpipe._kernels import annotated
from mdpipe._kernels.annotated import BOX_FORMATS, Role, Roles
from mdpipe._kernels.chain import rows_of
from mdpipe._kernels.decode import Decode, DecodeCrop, ToPil
from mdpipe._kernels.fusion import fuse
from mdpipe._kernels.general import Branches
from mdpipe._kernels.levels import NormalizePad
from mdpipe._kernels.libraries import is_pil
from mdpipe._kernels.patches import CutOut, Erase
from mdpipe._kernels.policies import Policy
from mdpipe._kernels.resize import Resize
from mdpipe._kernels.step import Array, GeometricStep, ImageStep, Shapes, Step, Uniforms, like_pil
from mdpipe._kernels.tone import Pointwise
from mdpipe._shm.columns import Allocate, Values
from mdpipe._util.checks import check_choice, check_int

# Any other step might move or mix pixels in a way that the annotations cannot follow.
_KNOWN = ImageStep | Pointwise | NormalizePad | CutOut | Erase | Decode | DecodeCrop | ToPil


def check_roles(given: Any, columns: Sequence[str] | None) -> Roles:
    if not isinstance(given, Mapping):
        raise TypeError(f"roles must be a dict from column names to roles, not {given!r}")
    if columns is None:
        raise ValueError("roles needs input_columns: the image, and each column that goes with it")
    if unknown := [name for name in given if name not in columns]:
        raise ValueError(f"roles names {unknown}, which input_columns does not have: {list(columns)}")
    roles = tuple(_check_role(name, given.get(name, "image")) for name in columns)
    kinds = [role.kind for role in roles]
    if "image" not in kinds:
        raise ValueError("roles leaves no image among input_columns, and boxes move by the image's size")
    if sum(kind in BOX_FORMATS for kind in kinds) > 1 and {"label", "masks", "keypoints"} & set(kinds):
        raise ValueError(
            "with several columns of boxes, roles cannot tell whose the labels, masks or keypoints are: "
            "join the boxes into one column, or put each box's label after its four numbers"
        )
    return roles


def _check_role(column: str, value: Any) -> Role:
    name = f"the role of {column!r}"
    if isinstance(value, list | tuple) and len(value) == 2:
        kind = check_choice(f"{name}, since it has a fill value,", value[0], ("mask", "masks"))
        return Role(column, kind, check_int(f"the fill value of {column!r}", value[1], -(2**31)))
    return Role(column, check_choice(name, value, annotated.KINDS))


def check_step(step: Step, name: str) -> None:
    if not isinstance(step, _KNOWN):
        raise ValueError(f"{name} cannot take boxes and masks along: give it a map of its own, without roles")


def with_roles(steps: list[Step], roles: Roles) -> list[Step]:
    """The same steps, with the same draws, for rows that have these roles."""
    apart: list[Step] = []
    for step in steps:
        if isinstance(step, DecodeCrop):  # the annotations need the size of the whole image
            decode = Decode(False)
            decode.name = step.crop.name = step.name
            apart += [decode, step.crop]
        else:
            apart.append(step)
    result: list[Step] = [_Check(roles)]
    for alone, run in groupby(apart, lambda s: isinstance(s, GeometricStep | Policy | Branches | Decode)):
        for step in run if alone else fuse(list(run)):
            if isinstance(step, GeometricStep | Policy):
                result.append(_Move(roles, step))
            elif isinstance(step, Decode):
                result.append(_Decode(roles, step))
            else:  # the chains of a branch have the roles already
                result.append(step if isinstance(step, Branches) else _OnImages(roles, step))
    return result


def _size(image: Any) -> tuple[int, ...]:
    if is_pil(image):
        return image.height, image.width
    shape: tuple[int, ...] = np.shape(image)
    return shape if len(shape) < 3 else shape[-3:-1]


class _RowStep(Step):
    """Takes one row at a time, since each has its own number of boxes."""

    shapes = Shapes.ANY

    def __init__(self, roles: Roles) -> None:
        self.roles = roles

    def row_bytes(self, x: Array) -> int:
        return 2**40

    def run(self, columns: list[Array], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        return self.run_row([column[0, ...] for column in columns], u, allocate)

    def run_row(self, values: list[Any], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        return [[value] for value in self.change(values, u)]

    def change(self, values: list[Any], u: Uniforms) -> list[Any]:
        raise NotImplementedError


class _Check(_RowStep):
    """Gives coordinates one form, whether or not a later step moves them."""

    def change(self, values: list[Any], u: Uniforms) -> list[Any]:
        if len(values) != len(self.roles):
            columns = [role.column for role in self.roles]
            raise ValueError(
                f"with roles, a function must return a value for each of {columns}, and not {len(values)}"
            )
        for number, role in enumerate(self.roles):
            if role.kind in BOX_FORMATS and values[number] is not None:
                values[number] = annotated.as_boxes(values[number], role)
            elif role.kind == "keypoints" and values[number] is not None:
                values[number] = annotated.as_keypoints(values[number], role)
        return values


class _OnImages(_RowStep):
    def __init__(self, roles: Roles, step: Step) -> None:
        super().__init__(roles)
        self.step, self.name, self.draws, self.takes_masked = step, step.name, step.draws, step.takes_masked

    def prepare(self) -> None:
        self.step.prepare()

    def change(self, values: list[Any], u: Uniforms) -> list[Any]:
        return [
            rows_of(self.step.run_row([value], u, np.empty)[0])[0] if role.kind == "image" else value
            for role, value in zip(self.roles, values)
        ]


class _Decode(_OnImages):
    def change(self, values: list[Any], u: Uniforms) -> list[Any]:
        return [
            annotated.decode_mask(value, role) if role.kind == "mask" else value
            for role, value in zip(self.roles, super().change(values, u))
        ]


class _Move(_OnImages):
    step: GeometricStep | Policy

    def change(self, values: list[Any], u: Uniforms) -> list[Any]:
        first, *others = (n for n, role in enumerate(self.roles) if role.kind == "image")
        size = _size(values[first])
        for number in others:
            if _size(values[number]) != size:
                raise ValueError(
                    f'column "{self.roles[number].column}" is taken for a second image, but its size is '
                    f"{_size(values[number])} and the first's is {size}; does it need an entry in roles?"
                )
        values = super().change(values, u)
        (height, width), (rows, columns) = size, _size(values[first])
        maps, kept = self.step.maps(height, width, u), None
        present = [(n, role) for n, role in enumerate(self.roles) if values[n] is not None]
        for number, role in present:
            value = values[number]
            if role.kind in BOX_FORMATS:
                boxes, kept = annotated.move_boxes(value, role.kind, maps, (rows, columns))
                values[number] = boxes[kept]
            elif role.kind == "keypoints":
                # As in torchvision, a point names a pixel when it is flipped, and is just scaled by a resize.
                origin = 0 if isinstance(self.step, Resize) else 0.5
                values[number] = annotated.move_keypoints(value, maps, (rows, columns), origin)
            elif role.kind in ("mask", "masks"):
                values[number] = self._move_mask(value, role, u, size, (rows, columns))
        for number, role in present:
            if kept is not None and annotated.is_per_box(values[number], role):
                values[number] = annotated.keep(values[number], role, kept)
        return values

    def _move_mask(
        self, value: Any, role: Role, u: Uniforms, size: tuple[int, ...], new_size: tuple[int, ...]
    ) -> Any:
        x, stacked = np.asarray(value), role.kind == "masks"
        if stacked and not x.size:
            return np.empty((0, *new_size), x.dtype)
        fits = x.shape[1:] == size if stacked else x.ndim in (2, 3) and x.shape[:2] == size
        if not fits or x.dtype.kind not in "biuf":
            hint = '; a stack of masks, (N, H, W), has the role "masks"' * (x.shape[1:] == size)
            raise ValueError(
                f"{role} must be numbers of shape {'(N, H, W)' if stacked else '(H, W) or (H, W, C)'} for an "
                f"image of size {size}, not {x.dtype} of shape {x.shape}{hint}"
            )
        if role.fill and np.array(role.fill).astype(x.dtype) != role.fill:
            raise ValueError(f"{role} is {x.dtype}, which cannot hold its fill value {role.fill}")
        planes = x[..., None] if stacked else x.reshape(1, *size, -1)
        moved = self.step.move_masks(planes, u, role.fill)
        moved = moved[..., 0] if stacked else moved.reshape(*new_size, *x.shape[2:])
        return like_pil(moved, value) if is_pil(value) else moved

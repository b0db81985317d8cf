"""Steps that move pixels and change none: pads, crops and flips."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mdpipe._kernels import native
from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.step import Array, GeometricStep, Shapes, Uniforms
from mdpipe._shm.columns import Allocate

Sides = tuple[int, int, int, int]  # left, top, right, bottom
Colour = tuple[int, ...]


def fill_for(colour: Colour, channels: int) -> Colour:
    """An RGB fill for any number of channels: one grey serves all, else further channels get zero."""
    return colour[:1] * channels if len(set(colour)) == 1 else (*colour, *[0] * channels)[:channels]


def pad(x: Array, sides: Sides, mode: str, colour: Colour, allocate: Allocate = np.empty) -> Array:
    if not any(sides):
        return x
    left, top, right, bottom = sides
    if mode != "constant":
        any_mode: Any = mode
        padded: Array = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)), any_mode)
        return padded
    count, height, width, channels = x.shape
    out = allocate((count, top + height + bottom, left + width + right, channels), x.dtype)
    if len(set(colour)) == 1:
        out.fill(np.array(colour[0]).astype(x.dtype))
    else:
        out.reshape(-1, out.shape[2] * channels)[...] = np.tile(fill_for(colour, channels), out.shape[2])
    out[:, top : top + height, left : left + width] = x
    return out


def _shift(right: int, down: int) -> list[Array]:
    return [np.array([[1.0, 0, right], [0, 1, down]])]


class _NumpyStep(GeometricStep):
    def prepare(self) -> None:
        """It needs no OpenCV."""


@dataclass
class Pad(_NumpyStep):
    sides: Sides
    mode: str
    colour: Colour

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        return pad(x, self.sides, self.mode, self.colour, allocate)

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        return _shift(*self.sides[:2])

    def move_masks(self, x: Array, u: Uniforms, fill: int) -> Array:
        return pad(x, self.sides, self.mode, (fill,))


@dataclass
class Crop(_NumpyStep):
    corner: tuple[int, int]
    size: tuple[int, int]
    shapes = Shapes.SIZED

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        (top, left), (height, width) = self.corner, self.size
        if top + height > x.shape[1] or left + width > x.shape[2]:
            raise ValueError(f"Crop of {self.size} at {self.corner} leaves an image of size {x.shape[1:3]}")
        return x[:, top : top + height, left : left + width]

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        return _shift(-self.corner[1], -self.corner[0])


@dataclass
class CenterCrop(_NumpyStep):
    size: tuple[int, int]
    colour: Colour = (0,)
    shapes = Shapes.SIZED

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        height, width = self.size
        down, across = max(0, height - x.shape[1]), max(0, width - x.shape[2])
        x = pad(x, (across - across // 2, down - down // 2, across // 2, down // 2), "constant", self.colour)
        top, left = (x.shape[1] - height) // 2, (x.shape[2] - width) // 2
        return x[:, top : top + height, left : left + width]

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        return _shift(-((width - self.size[1]) // 2), -((height - self.size[0]) // 2))

    def move_masks(self, x: Array, u: Uniforms, fill: int) -> Array:
        return replace(self, colour=(fill,)).images(x, u, np.empty)


@dataclass
class RandomCrop(_NumpyStep):
    size: tuple[int, int]
    sides: Sides
    pad_if_needed: bool
    mode: str
    colour: Colour
    draws = 2
    shapes = Shapes.SIZED
    paired = True

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        height, width = self.size
        left, top, right, bottom = self.sides
        places = top + x.shape[1] + bottom - height + 1, left + x.shape[2] + right - width + 1
        if min(places) > 0 and self.mode == "constant" and native.crops(x):
            out = allocate((len(x), height, width, x.shape[3]), x.dtype)
            tops, lefts = (u * places).astype(np.intp).T
            native.crop(x, tops - top, lefts - left, False, fill_for(self.colour, x.shape[3]), out)
            return out
        x = pad(x, self.sides, self.mode, self.colour)
        if self.pad_if_needed:
            down, across = max(0, height - x.shape[1]), max(0, width - x.shape[2])
            x = pad(x, (across, down, across, down), self.mode, self.colour)
        count, rows, columns, channels = x.shape
        if rows < height or columns < width:
            raise ValueError(
                f"RandomCrop of {self.size} is larger than the image, {(rows, columns)} with its padding; "
                "pad_if_needed=True allows that"
            )
        tops, lefts = (u * (rows - height + 1, columns - width + 1)).astype(np.intp).T
        if count == 1:
            return x[:, tops[0] : tops[0] + height, lefts[0] : lefts[0] + width]
        # One gather, in which a line of the crop is a single item.
        x = np.ascontiguousarray(x)
        line = np.dtype((np.void, width * channels * x.itemsize))
        shape = (count, rows - height + 1, columns - width + 1, height)
        windows: Array = np.ndarray(shape, line, x, strides=(*x.strides[:3], x.strides[1]))
        crops: Array = windows[np.arange(count), tops, lefts]
        return crops.view(x.dtype).reshape(count, height, width, channels)

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        left, top, right, bottom = self.sides
        shifts = []
        for before, padded, size, drawn in zip(
            (top, left), (top + height + bottom, left + width + right), self.size, u[0].tolist()
        ):
            more = max(0, size - padded)  # by pad_if_needed, on both sides
            shifts.append(before + more - int(drawn * (padded + 2 * more - size + 1)))
        return _shift(*shifts[::-1])

    def move_masks(self, x: Array, u: Uniforms, fill: int) -> Array:
        return replace(self, colour=(fill,)).images(x, u.repeat(len(x), axis=0), np.empty)


def mirror(x: Array) -> Array:
    """Left to right, as a new array."""
    if x.dtype.char not in "BbHhifd" or x.shape[3] > 4 or not x.dtype.isnative:
        return x[:, :, ::-1].copy()
    flipped: Array = opencv().flip(x.reshape(-1, *x.shape[2:]), 1)
    return flipped.reshape(x.shape)


@dataclass
class Flip(GeometricStep):
    horizontal: bool

    def prepare(self) -> None:
        if self.horizontal:
            opencv()

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        return mirror(x) if self.horizontal else x[:, ::-1]

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        matrix = [[-1, 0, width], [0, 1, 0]] if self.horizontal else [[1, 0, 0], [0, -1, height]]
        return [np.array(matrix, np.float64)]


@dataclass
class RandomFlip(Flip):
    prob: float
    draws = 1
    paired = True

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if len(x) == 1:
            return super().images(x, u, allocate) if u[0, 0] < self.prob else x
        (chosen,) = (u[:, 0] < self.prob).nonzero()
        if not len(chosen):
            return x
        out = allocate(x.shape, x.dtype)
        if self.horizontal and native.crops(x):
            native.crop(x, 0, 0, u[:, 0] < self.prob, (0,) * x.shape[3], out)
            return out
        out[...] = x
        out[chosen] = super().images(x.take(chosen, axis=0), u, np.empty)
        return out

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        return super().maps(height, width, u) if u[0, 0] < self.prob else _shift(0, 0)

    def move_masks(self, x: Array, u: Uniforms, fill: int) -> Array:
        return super().images(x, u, np.empty) if u[0, 0] < self.prob else x

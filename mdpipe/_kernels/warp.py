"""Rotations and other affine maps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mdpipe._kernels.crops import Colour, fill_for
from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.resize import OPENCV_FILTERS, store
from mdpipe._kernels.step import U8, Array, GeometricStep, Shapes, Uniforms, between
from mdpipe._shm.columns import Allocate

Range = tuple[float, float]
Point = tuple[float, float]  # x, y


def inverse_map(
    centre: Point, degrees: float = 0, shift: Point = (0, 0), scale: float = 1, shear: Point = (0, 0)
) -> Array:
    """From output to input, for a shear, a clockwise turn and a zoom about `centre`, then a shift."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.tan(math.radians(shear[0])), math.tan(math.radians(shear[1]))
    scale = max(scale, 1e-6)
    c, d = (down * cos - sin) / scale, (down * sin + cos) / scale
    a, b = cos / scale + across * c, sin / scale + across * d
    x, y = centre[0] + shift[0], centre[1] + shift[1]
    return np.array([[a, b, centre[0] - a * x - b * y], [c, d, centre[1] - c * x - d * y]])


def forward_map(inverse: Array) -> Array:
    """From input to output, in coordinates that count from the corner of the first pixel, not its centre."""
    linear = np.linalg.inv(inverse[:, :2])
    return np.column_stack([linear, 0.5 - linear @ (inverse[:, 2] + 0.5)])


def warp_into(image: Array, out: Array, inverse: Array, method: str, colour: Colour) -> Array:
    """Both are (H, W, C), of one dtype."""
    cv2, fill = opencv(), fill_for(colour, image.shape[2])
    if image.shape[2] <= 4 and image.dtype.char in "BHhfd" and image.dtype.isnative:
        if method == "NEAREST":  # ties go up, in every version of OpenCV
            inverse = inverse + np.array([0, 0, 1e-4])
        flags = OPENCV_FILTERS["BILINEAR" if method == "AREA" else method] | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(image, inverse, out.shape[1::-1], out, flags, cv2.BORDER_CONSTANT, fill)
        return out
    plane = np.empty((*out.shape[:2], 1))
    for channel, value in enumerate(fill):
        warp_into(image[..., channel, None].astype(np.float64), plane, inverse, method, (value,))
        store(plane[..., 0], out[..., channel])
    return out


def warp_masks(x: Array, size: tuple[int, int], inverse: Array, fill: int) -> Array:
    """(n, H, W, C) of any dtype, by the nearest pixel."""
    count, height, width, channels = x.shape
    if x.dtype.char in "?B":
        out = np.empty((count, *size, channels), x.dtype)
        for plane, target in zip(x.view(U8), out.view(U8)):
            warp_into(plane, target, inverse, "NEAREST", (fill,))
        return out
    # OpenCV cannot warp wide integers, so it warps each pixel's number.
    exact = np.float32 if height * width <= 2**24 else np.float64
    numbers = np.arange(height * width).astype(exact).reshape(height, width, 1)
    sources = warp_into(numbers, np.empty((*size, 1), exact), inverse, "NEAREST", (-1,))[..., 0]
    out = x.reshape(count, -1, channels).take(sources.astype(np.intp), axis=1)
    out[:, sources < 0] = fill
    return out


class _Warp(GeometricStep):
    method: str
    colour: Colour

    def plan(self, height: int, width: int, drawn: list[float]) -> tuple[Array, tuple[int, int]]:
        """The map from output to input, and the output's height and width."""
        raise NotImplementedError

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        count, height, width, channels = x.shape
        plans = [self.plan(height, width, drawn) for drawn in u.tolist()]
        out = allocate((count, *plans[0][1], channels), x.dtype)
        for image, target, (inverse, _) in zip(x, out, plans):
            warp_into(image, target, inverse, self.method, self.colour)
        return out

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        return [forward_map(self.plan(height, width, u[0].tolist())[0])]

    def move_masks(self, x: Array, u: Uniforms, fill: int) -> Array:
        inverse, size = self.plan(x.shape[1], x.shape[2], u[0].tolist())
        return warp_masks(x, size, inverse, fill)


@dataclass
class Affine(_Warp):
    degrees: Range
    shifts: tuple[Range, Range]
    scale: Range
    shears: tuple[Range, Range]
    method: str
    colour: Colour
    draws: int = 6  # or none, to take the start of each range

    def plan(self, height: int, width: int, drawn: list[float]) -> tuple[Array, tuple[int, int]]:
        ranges = (self.degrees, *self.shifts, self.scale, *self.shears)
        degrees, right, down, scale, shear_x, shear_y = map(between, drawn or [0] * 6, ranges)
        middle, shift = ((width - 1) / 2, (height - 1) / 2), (right * width, down * height)
        return inverse_map(middle, degrees, shift, scale, (shear_x, shear_y)), (height, width)


@dataclass
class Rotation(_Warp):
    degrees: Range
    method: str
    expand: bool
    centre: Point | None
    colour: Colour
    draws: int = 1  # or none, to take the start of the range

    def __post_init__(self) -> None:
        self.shapes = Shapes.RESIZED if self.expand else Shapes.KEPT

    def row_bytes(self, x: Array) -> int:
        return 2**40 if self.expand else super().row_bytes(x)  # each row has a size of its own

    def plan(self, height: int, width: int, drawn: list[float]) -> tuple[Array, tuple[int, int]]:
        angle = between(drawn[0] if drawn else 0, self.degrees)
        centre, shift = self.centre or ((width - 1) / 2, (height - 1) / 2), (0.0, 0.0)
        if self.expand:
            cos, sin = abs(math.cos(math.radians(angle))), abs(math.sin(math.radians(angle)))
            rows, columns = height * cos + width * sin, width * cos + height * sin
            shift = (columns - width) / 2, (rows - height) / 2
            height, width = round(rows), round(columns)
        return inverse_map(centre, -angle, shift), (height, width)

"""Rotations and other affine maps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mdpipe._kernels.crops import Colour, fill_for
from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.resize import OPENCV_FILTERS, store
from mdpipe._kernels.step import Array, GeometricStep, Shapes, Uniforms, between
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


def middle(image: Array) -> Point:
    return (image.shape[1] - 1) / 2, (image.shape[0] - 1) / 2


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


@dataclass
class Affine(GeometricStep):
    degrees: Range
    shifts: tuple[Range, Range]
    scale: Range
    shears: tuple[Range, Range]
    method: str
    colour: Colour
    draws = 6

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        out = allocate(x.shape, x.dtype)
        ranges = (self.degrees, *self.shifts, self.scale, *self.shears)
        for image, target, drawn in zip(x, out, u.tolist()):
            degrees, right, down, scale, shear_x, shear_y = map(between, drawn, ranges)
            shift = right * image.shape[1], down * image.shape[0]
            inverse = inverse_map(middle(image), degrees, shift, scale, (shear_x, shear_y))
            warp_into(image, target, inverse, self.method, self.colour)
        return out


@dataclass
class Rotation(GeometricStep):
    degrees: Range
    method: str
    expand: bool
    centre: Point | None
    colour: Colour
    draws = 1

    def __post_init__(self) -> None:
        self.shapes = Shapes.RESIZED if self.expand else Shapes.KEPT

    def row_bytes(self, x: Array) -> int:
        return 2**40 if self.expand else super().row_bytes(x)  # each row has a size of its own

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        angles = between(u[:, 0], self.degrees).tolist()
        count, height, width, channels = x.shape
        centre, shift = self.centre or middle(x[0]), (0.0, 0.0)
        if self.expand:
            cos, sin = abs(math.cos(math.radians(angles[0]))), abs(math.sin(math.radians(angles[0])))
            rows, columns = height * cos + width * sin, width * cos + height * sin
            shift = (columns - width) / 2, (rows - height) / 2
            height, width = round(rows), round(columns)
        out = allocate((count, height, width, channels), x.dtype)
        for image, target, angle in zip(x, out, angles):
            warp_into(image, target, inverse_map(centre, -angle, shift), self.method, self.colour)
        return out

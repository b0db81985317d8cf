"""Resizing, of a whole image or of a random part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mdpipe._kernels import native
from mdpipe._kernels.libraries import is_pil, opencv, pillow
from mdpipe._kernels.step import U8, Array, GeometricStep, Shapes, Uniforms, between, generator
from mdpipe._shm.columns import Allocate, Values

# By the name of the member of `Inter`. The values are fixed in both libraries' interfaces.
OPENCV_FILTERS = {"NEAREST": 0, "BILINEAR": 1, "BICUBIC": 2, "AREA": 3}
PILLOW_FILTERS = {"NEAREST": 0, "ANTIALIAS": 1, "BILINEAR": 2, "BICUBIC": 3, "PILCUBIC": 3, "AREA": 4}

_ATTEMPTS_DRAWN = 10  # later attempts, rarely needed, use a generator


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, image: Array) -> Array:
        return image[self.top : self.top + self.height, self.left : self.left + self.width]


def resize_into(image: Array, out: Array, method: str) -> None:
    """Both are (H, W, C), of one dtype."""
    height, width, channels = out.shape
    if method == "BILINEAR" and channels <= 4 and native.resize(image[None], out[None]):
        return
    if method not in OPENCV_FILTERS:
        for channel in range(channels):
            plane = image[..., channel]
            source = pillow().fromarray(np.ascontiguousarray(plane, U8 if plane.dtype == U8 else np.float32))
            store(np.asarray(source.resize((width, height), PILLOW_FILTERS[method])), out[..., channel])
    elif channels > 4:
        for start in range(0, channels, 4):
            part = np.empty_like(out[..., start : start + 4], order="C")
            resize_into(np.ascontiguousarray(image[..., start : start + 4]), part, method)
            out[..., start : start + 4] = part
    elif image.dtype.char in "BHhfd" and image.dtype.isnative:
        opencv().resize(image, (width, height), out, 0, 0, OPENCV_FILTERS[method])
    elif method == "NEAREST":  # masks of any type, exactly
        tops, lefts = (
            np.minimum((np.arange(new) * (1 / (new / old))).astype(np.intp), old - 1)
            for new, old in zip(out.shape[:2], image.shape)
        )
        out[...] = image[tops[:, None], lefts]
    else:
        wide = np.empty(out.shape)
        resize_into(image.astype(np.float64), wide, method)
        store(wide, out)


def store(values: Array, out: Array) -> None:
    if values.dtype.kind == "f" and out.dtype.kind != "f":
        limits = (0, 1) if out.dtype.kind == "b" else (np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
        values = np.rint(values).clip(*limits)
    out[...] = values


@dataclass
class Resize(GeometricStep):
    size: int | tuple[int, int]
    method: str

    def __post_init__(self) -> None:
        self.shapes = Shapes.KEPT if isinstance(self.size, int) else Shapes.SIZED

    def prepare(self) -> None:
        opencv() if self.method in OPENCV_FILTERS else pillow()

    def target(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        if height < width:
            return self.size, self.size * width // height
        return self.size * height // width, self.size

    def row_bytes(self, x: Array) -> int:
        pixels = self.size**2 if isinstance(self.size, int) else self.size[0] * self.size[1]
        return max(super().row_bytes(x), pixels * x.itemsize * (x.shape[-1] if x.ndim > 3 else 1))

    def box(self, height: int, width: int, u: Uniforms) -> Box:
        return Box(0, 0, height, width)

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        count, height, width, channels = x.shape
        out = allocate((count, *self.target(height, width), channels), x.dtype)
        if not self.draws and self.method == "BILINEAR" and channels <= 4 and native.resize(x, out):
            return out
        for row in range(count):
            image = self.box(height, width, u[row]).cut(x[row]) if self.draws else x[row]
            resize_into(image, out[row], self.method)
        return out

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        box, (rows, columns) = self.box(height, width, u[0]), self.target(height, width)
        across, down = columns / box.width, rows / box.height
        return [np.array([[across, 0, -across * box.left], [0, down, -down * box.top]])]

    def move_masks(self, x: Array, u: Uniforms, fill: int) -> Array:
        height, width = x.shape[1:3]
        box, (rows, columns) = self.box(height, width, u[0]), self.target(height, width)
        # The pixel under each new pixel's centre. OpenCV's nearest is half a pixel off the blended image.
        tops = box.top + np.arange(1, 2 * rows, 2) * box.height // (2 * rows)
        lefts = box.left + np.arange(1, 2 * columns, 2) * box.width // (2 * columns)
        return x.take(tops, axis=1).take(lefts, axis=2)

    def run_pil(self, values: list[Any], u: Uniforms) -> Sequence[Values]:
        """Pillow's filters antialias, and scripts that pass PIL images count on it."""
        self.check_columns(len(values))
        results: list[Values] = []
        for value in values:
            if not is_pil(value):
                results.append(self.apply(np.asarray(value)[None], u, np.empty))
                continue
            top, left, height, width = self.box(value.height, value.width, u[0])
            part = value.crop((left, top, left + width, top + height))
            results.append([part.resize(self.target(height, width)[::-1], PILLOW_FILTERS[self.method])])
        return results


@dataclass
class ResizedCrop(Resize):
    scale: tuple[float, float]
    ratio: tuple[float, float]
    attempts: int
    draws = 3 + 2 * _ATTEMPTS_DRAWN
    paired = True

    def box(self, height: int, width: int, u: Uniforms) -> Box:
        down, across, seed, *drawn = u.tolist()
        logs = math.log(self.ratio[0]), math.log(self.ratio[1])
        for attempt in range(self.attempts):
            if not drawn:
                drawn = generator(seed + attempt).random(2 * _ATTEMPTS_DRAWN).tolist()
            area = height * width * between(drawn.pop(), self.scale)
            ratio = math.exp(between(drawn.pop(), logs))
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return Box(
                    int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns
                )
        rows = max(1, min(height, round(width / self.ratio[0])))
        columns = max(1, min(width, round(height * self.ratio[1])))
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)

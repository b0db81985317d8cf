"""Changes of colour and sharpness. The functions take one (H, W, C) image and give a new one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.resize import store
from mdpipe._kernels.step import F32, U8, Array, ImageStep, Uniforms, between
from mdpipe._kernels.warp import Range
from mdpipe._shm.columns import Allocate, Values

_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], F32) / 13


def grey(image: Array) -> Array:
    result: Array = opencv().cvtColor(image, opencv().COLOR_RGB2GRAY)
    return result


def _blend(image: Array, other: Array, factor: float, shift: float = 0, share: float | None = None) -> Array:
    result: Array = opencv().addWeighted(image, factor, other, 1 - factor if share is None else share, shift)
    return result


def brightness(image: Array, factor: float) -> Array:
    return _blend(image, image, factor, share=0)


def contrast(image: Array, factor: float) -> Array:
    mean = opencv().mean(grey(image))[0]
    return _blend(image, image, factor, (1 - factor) * (int(mean + 0.5) if image.dtype == U8 else mean), 0)


def saturation(image: Array, factor: float) -> Array:
    return _blend(image, opencv().cvtColor(grey(image), opencv().COLOR_GRAY2RGB), factor)


def hue(image: Array, turns: float) -> Array:
    cv2 = opencv()
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    if image.dtype == U8:
        hsv[..., 0] += np.uint8(int(turns * 255) % 256)
    else:
        hsv[..., 0] = (hsv[..., 0] + turns * 360) % 360
    result: Array = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)
    return result


def sharpness(image: Array, factor: float) -> Array:
    smooth = opencv().filter2D(image, -1, _SMOOTH)
    smooth[0], smooth[-1], smooth[:, 0], smooth[:, -1] = image[0], image[-1], image[:, 0], image[:, -1]
    return _blend(image, smooth, factor)


class _RgbStep(ImageStep):
    def check_rgb(self, x: Array, *dtypes: np.dtype[Any]) -> None:
        if x.shape[3] != 3:
            raise ValueError(f"{self.name} needs an RGB image, (H, W, 3), not shape {x.shape[1:]}")
        if x.dtype not in dtypes:
            raise TypeError(f"{self.name} needs {' or '.join(map(str, dtypes))} pixels, not {x.dtype}")


@dataclass
class ColourJitter(_RgbStep):
    ranges: tuple[Range, Range, Range, Range]
    draws = 8  # four factors, and their order

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_rgb(x, U8, F32, np.dtype(np.float64))
        out = allocate(x.shape, x.dtype)
        changes = ((brightness, 1), (contrast, 1), (saturation, 1), (hue, 0))
        for row, (drawn, order) in enumerate(zip(u.tolist(), u[:, 4:].argsort(kind="stable").tolist())):
            image = np.ascontiguousarray(x[row], U8 if x.dtype == U8 else F32)
            for number in order:
                (change, neutral), amount = changes[number], between(drawn[number], self.ranges[number])
                if amount != neutral:
                    image = change(image, amount)
            out[row] = image
        return out


class EachImage(ImageStep):
    """Changes one image at a time, and keeps its shape and dtype."""

    channels: tuple[int, ...] = (1, 3)
    dtypes: tuple[np.dtype[Any], ...] = (U8,)

    def change(self, image: Array, drawn: list[float]) -> Array:
        """`image` is contiguous, and (H, W) if it has one channel."""
        raise NotImplementedError

    def run_pil(self, values: list[Any], u: Uniforms) -> Sequence[Values]:
        if getattr(values[0], "mode", None) == "P":
            raise ValueError(f"{self.name} cannot change a palette image: convert it to RGB first")
        return super().run_pil(values, u)

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if x.shape[3] not in self.channels:
            counts = " or ".join(map(str, self.channels))
            raise ValueError(f"{self.name} needs (H, W, C) with {counts} channels, not shape {x.shape[1:]}")
        if x.dtype not in self.dtypes:
            raise TypeError(f"{self.name} needs {' or '.join(map(str, self.dtypes))} pixels, not {x.dtype}")
        given = np.ascontiguousarray(x[..., 0] if x.shape[3] == 1 else x)
        if len(x) == 1:
            return self.change(given[0], u[0].tolist()).reshape(x.shape)
        out = allocate(x.shape, x.dtype)
        for image, target, drawn in zip(given, out, u.tolist()):
            target[...] = self.change(image, drawn).reshape(target.shape)
        return out


@dataclass
class Adjust(EachImage):
    """One of this module's functions, by an amount from a range."""

    function: Callable[[Array, float], Array]
    amounts: Range
    channels: tuple[int, ...] = (3,)
    dtypes = (U8, F32, np.dtype(np.float64))

    def __post_init__(self) -> None:
        self.draws = int(self.amounts[0] != self.amounts[1])

    def change(self, image: Array, drawn: list[float]) -> Array:
        amount = between(drawn[0], self.amounts) if drawn else self.amounts[0]
        if image.dtype == np.float64:  # OpenCV converts colours in float32 at most
            return self.function(image.astype(F32), amount).astype(np.float64)
        return self.function(image, amount)


@dataclass
class Grayscale(_RgbStep):
    channels: int

    def run_pil(self, values: list[Any], u: Uniforms) -> list[list[Any]]:
        self.check_columns(len(values))
        return [[values[0].convert("L").convert("L" if self.channels == 1 else "RGB")]]

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if x.shape[3] == 1:
            return x.repeat(self.channels, axis=3)
        self.check_rgb(x, U8, np.dtype(np.uint16), F32)
        out = allocate((*x.shape[:3], self.channels), x.dtype)
        for image, target in zip(x, out):
            opencv().merge([grey(image)] * self.channels, target)
        return out


@dataclass
class Blur(ImageStep):
    kernel: tuple[int, int]  # width, height
    sigma: tuple[float, float]

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        out = allocate(x.shape, x.dtype)
        blur, (across, down) = opencv().GaussianBlur, self.sigma
        for image, target in zip(x, out):
            if x.dtype.char in "BHhfd" and x.dtype.isnative and x.shape[3] <= 4:
                blur(image, self.kernel, across, target, down)
                continue
            for channel in range(x.shape[3]):
                plane = image[..., channel].astype(np.float64)
                store(blur(plane, self.kernel, across, None, down), target[..., channel])
        return out

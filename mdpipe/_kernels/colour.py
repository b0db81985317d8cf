"""Changes of colour and sharpness. The functions take one (H, W, C) image and give a new one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._kernels.crops import Colour
from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.resize import store
from mdpipe._kernels.step import F32, U8, Array, ImageStep, Uniforms, between
from mdpipe._kernels.warp import Range, inverse_map, middle, warp_into
from mdpipe._shm.columns import Allocate

_LEVELS = np.arange(256, dtype=np.float64)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], F32) / 13


def grey(image: Array) -> Array:
    result: Array = opencv().cvtColor(image, opencv().COLOR_RGB2GRAY)
    return result


def _look_up(image: Array, levels: Array) -> Array:
    """`levels` is (256,), or (1, 256, C) for a table a channel."""
    result: Array = opencv().LUT(image, np.rint(levels).clip(0, 255).astype(U8))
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
    smooth = image.copy()
    smooth[1:-1, 1:-1] = opencv().filter2D(image, -1, _SMOOTH)[1:-1, 1:-1]
    return _blend(image, smooth, factor)


def stretch(image: Array) -> Array:
    """Each channel over the full range."""
    tables = []
    for plane in opencv().split(image):
        low, high = opencv().minMaxLoc(plane)[:2]
        tables.append((_LEVELS - low) * (255 / (high - low)) if high > low else _LEVELS)
    return _look_up(image, np.stack(tables, axis=-1)[None])


def equalize(image: Array) -> Array:
    result: Array = opencv().merge([opencv().equalizeHist(plane) for plane in opencv().split(image)])
    return result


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


@dataclass
class RandAugment(_RgbStep):
    count: int
    strength: float  # from 0 to 1
    method: str
    colour: Colour

    def __post_init__(self) -> None:
        self.draws = 2 * self.count

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_rgb(x, U8)
        out = allocate(x.shape, U8)
        for row, drawn in enumerate(u.tolist()):
            image = np.ascontiguousarray(x[row])
            for choice, sign in zip(drawn[::2], drawn[1::2]):
                image = self._change(image, int(choice * 14), self.strength if sign < 0.5 else -self.strength)
            out[row] = image
        return out

    def _change(self, image: Array, number: int, amount: float) -> Array:
        if number < 5:
            height, width = image.shape[:2]
            slant, reach = float(np.degrees(np.arctan(0.3 * amount))), 150 / 331 * amount
            moves: list[dict[str, Any]] = [
                {"shear": (slant, 0)},
                {"shear": (0, slant)},
                {"shift": (int(reach * width), 0)},
                {"shift": (0, int(reach * height))},
                {"degrees": 30 * amount},
            ]
            inverse = inverse_map(middle(image), **moves[number])
            return warp_into(image, np.empty_like(image), inverse, self.method, self.colour)
        if number < 9:
            return (brightness, saturation, contrast, sharpness)[number - 5](image, 1 + 0.9 * amount)
        if number == 9:  # posterize
            return image & np.uint8(255 << round(4 * self.strength) & 255)
        if number == 10:  # solarize
            threshold = round(255 * (1 - self.strength), 6)
            return _look_up(image, np.where(threshold <= _LEVELS, 255 - _LEVELS, _LEVELS))
        return stretch(image) if number == 11 else equalize(image) if number == 12 else image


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

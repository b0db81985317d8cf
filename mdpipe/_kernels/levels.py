"""Changes that replace each level of a channel by another, mostly through a table of 256."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mdpipe._kernels.colour import EachImage
from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.step import F32, U8, Array, Step, Uniforms
from mdpipe._kernels.tone import Normalize
from mdpipe._shm.columns import Allocate, Values

_LEVELS = np.arange(256, dtype=np.float64)
_BYTES = np.arange(256, dtype=U8)


def _look_up(image: Array, table: Array) -> Array:
    """`table` is (256,), or (1, 256, C) for one a channel."""
    result: Array = opencv().LUT(image, table)
    return result


def _merged(planes: list[Array]) -> Array:
    result: Array = opencv().merge(planes)
    return result


def _stretched(plane: Array, low: float, high: float) -> Array:
    return plane if high <= low else _look_up(plane, _stretched_bytes(low, high))


@lru_cache(maxsize=4096)
def _stretched_bytes(low: float, high: float) -> Array:
    table: Array = np.rint((_LEVELS - low) * (255 / (high - low))).clip(0, 255).astype(U8)
    return table


def stretch(image: Array) -> Array:
    """Each channel over the full range."""
    return _merged([_stretched(plane, *opencv().minMaxLoc(plane)[:2]) for plane in opencv().split(image)])


def equalize(image: Array) -> Array:
    return _merged([opencv().equalizeHist(plane) for plane in opencv().split(image)])


def invert(image: Array) -> Array:
    return ~image if image.dtype == U8 else 255 - image


def posterize(image: Array, bits: float) -> Array:
    return image & np.uint8(255 << 8 - int(bits) & 255)


def solarize(image: Array, low: float, high: float = 255) -> Array:
    """Invert the levels from `low` to `high`."""
    if image.dtype == U8:
        return _look_up(image, _solarized_bytes(low, high))
    return np.where((image >= low) & (image <= high), invert(image), image)


@lru_cache(maxsize=1024)
def _solarized_bytes(low: float, high: float) -> Array:
    return np.where((low <= _LEVELS) & (high >= _LEVELS), ~_BYTES, _BYTES)


def _whole_number(u: float, bounds: tuple[float, float]) -> float:
    return bounds[0] + int(u * (bounds[1] - bounds[0] + 1))


@dataclass
class AutoContrast(EachImage):
    cutoff: float  # per cent of the pixels, at each end
    ignored: tuple[int, ...]

    def change(self, image: Array, drawn: list[float]) -> Array:
        if not self.cutoff and not self.ignored:
            return stretch(image)
        return _merged([_stretched(plane, *self._ends(plane)) for plane in opencv().split(image)])

    def _ends(self, plane: Array) -> tuple[int, int]:
        counts = opencv().calcHist([plane], [0], None, [256], [0, 256]).ravel()
        for level in self.ignored:
            counts[level] = 0
        below = counts.cumsum(dtype=np.float64)
        cut = below[-1] * self.cutoff // 100
        return int(below.searchsorted(cut, "right")), int(below.searchsorted(below[-1] - cut))


class Equalize(EachImage):
    def change(self, image: Array, drawn: list[float]) -> Array:
        return equalize(image)

    def run_pil(self, values: list[Any], u: Uniforms) -> Sequence[Values]:
        """Pillow's table differs from OpenCV's by many levels."""
        self.check_columns(len(values))
        return [[importlib.import_module("PIL.ImageOps").equalize(values[0])]]


class Invert(EachImage):
    dtypes = (U8, F32, np.dtype(np.float64))

    def change(self, image: Array, drawn: list[float]) -> Array:
        return invert(image)


@dataclass
class Posterize(EachImage):
    bits: tuple[int, int]
    channels = (1, 2, 3, 4)

    def __post_init__(self) -> None:
        self.draws = int(self.bits[0] != self.bits[1])

    def change(self, image: Array, drawn: list[float]) -> Array:
        return posterize(image, _whole_number(drawn[0], self.bits) if drawn else self.bits[0])


@dataclass
class Solarize(EachImage):
    """With two draws, the range is a random part of `levels`. A range of one level is open above."""

    levels: tuple[float, float]
    draws: int = 0
    dtypes = (U8, F32, np.dtype(np.float64))

    def change(self, image: Array, drawn: list[float]) -> Array:
        low, high = sorted(_whole_number(u, self.levels) for u in drawn) if drawn else self.levels
        return solarize(image, low, high if high > low else np.inf)


class NormalizePad(Step):
    """`normalize`, and then one more channel, of zeros."""

    def __init__(self, normalize: Normalize, dtype: np.dtype[Any]) -> None:
        self.normalize, self.dtype = normalize, dtype
        normalize.name = "NormalizePad"

    def prepare(self) -> None:
        opencv()

    def row_bytes(self, x: Array) -> int:
        return 4 * super().row_bytes(x)

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_image(x)
        last = self.normalize.channels_last
        if x.ndim == 3:
            x = x[..., None] if last else x[:, None]
        shape = list(x.shape)
        shape[-1 if last else -3] += 1
        out = allocate(tuple(shape), self.dtype)
        if last and x.shape[-1] == 3 and x.dtype == U8 and len(self.normalize.mean) in (1, 3):
            cv2, table = opencv(), self._table
            wide = cv2.cvtColor(x.reshape(-1, *x.shape[-2:]), cv2.COLOR_RGB2RGBA)
            cv2.LUT(wide, table, dst=out.view(table.dtype).reshape(wide.shape))
            return out
        values = self.normalize.apply(x, u, np.empty)
        if last:
            for channel in range(x.shape[-1]):  # NumPy is slow over a short inner axis
                out[..., channel] = values[..., channel]
            out[..., -1] = 0
        else:
            out[..., :-1, :, :], out[..., -1, :, :] = values, 0
        return out

    @cached_property
    def _table(self) -> Array:
        """(1, 256, 4). Half floats are looked up as integers, which every OpenCV can do."""
        table = np.zeros((1, 256, 4), self.dtype)
        ramp = _BYTES.repeat(3).reshape(1, 1, 256, 3)
        table[..., :3] = self.normalize.apply(ramp, np.empty((1, 0)), np.empty)[0]
        return table if self.dtype == F32 else table.view(np.int16)

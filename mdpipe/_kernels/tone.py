"""Steps that change each value on its own, or only the layout, and their fusion into one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mdpipe._kernels import native
from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.step import F32, U8, Array, Step, Uniforms
from mdpipe._shm.bfloat import is_bfloat16
from mdpipe._shm.columns import Allocate

# From this many pixels a call for each plane pays, and arithmetic is faster than a table.
LARGE_PLANE = 96 * 96


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype == np.float16 or is_bfloat16(dtype)


def _planes(x: Array) -> Array:
    return x.swapaxes(-1, -2).swapaxes(-2, -3)


class Pointwise(Step):
    starts_tone: ClassVar[bool] = True
    transposes: ClassVar[bool] = False

    def suits(self, channels_first: bool) -> bool:
        """Whether the step finds the channels where they are."""
        return not (self.transposes and channels_first)

    def affine(self) -> tuple[Any, Any] | None:
        """(scale, shift), if the step is x * scale + shift, rounded to float32 or to a 16-bit float."""
        return 1.0, 0.0


@dataclass
class Cast(Pointwise):
    dtype: np.dtype[Any]
    starts_tone = False  # labels must not pay for importing OpenCV

    def row_bytes(self, x: Array) -> int:
        return 0 if x.dtype == self.dtype else super().row_bytes(x)

    def affine(self) -> tuple[Any, Any] | None:
        return (1.0, 0.0) if self.dtype == F32 or is_half(self.dtype) else None

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if x.dtype == self.dtype:
            return x
        if x.dtype.kind not in "SU":
            self.check_numeric(x)
        if self.dtype.kind in "SU":
            return x.astype(self.dtype)
        out = allocate(x.shape, self.dtype)
        if (x.dtype.kind == "f" or is_bfloat16(x.dtype)) and self.dtype.kind in "iu":
            # A float outside the type's range converts differently in SIMD and in scalar code.
            with np.errstate(invalid="ignore", over="ignore"):
                x = np.where(x >= 2.0**63, x - 2.0**64, x).astype(np.int64) if self.dtype == "u8" else x
                x = x.astype(np.int64)
        np.copyto(out, x, casting="unsafe")
        return out


@dataclass
class Rescale(Pointwise):
    scale: float
    shift: float

    def affine(self) -> tuple[Any, Any]:
        return self.scale, self.shift

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_numeric(x)
        out = allocate(x.shape, F32)
        np.multiply(x, np.float32(self.scale), out=out, dtype=F32, casting="unsafe")
        if self.shift:
            out += np.float32(self.shift)
        return out


@dataclass
class Normalize(Pointwise):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels_last: bool

    def suits(self, channels_first: bool) -> bool:
        return self.channels_last != channels_first

    def affine(self) -> tuple[Any, Any]:
        return 1 / np.array(self.std), -np.array(self.mean) / np.array(self.std)

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_image(x)
        channels = 1 if x.ndim == 3 else x.shape[-1 if self.channels_last else -3]
        if len(self.mean) not in (1, channels):
            raise ValueError(
                f"Normalize has {len(self.mean)} means for {channels} channels: the image has shape "
                f"{x.shape[1:]} and is_hwc is {self.channels_last}"
            )
        mean, std = np.array(self.mean, F32), np.array(self.std, F32)
        out = allocate(x.shape, F32)
        target = out
        if len(mean) > 1 and self.channels_last:
            # NumPy is slow over an inner axis of three: work on whole lines of pixels.
            mean, std = np.tile(mean, x.shape[-2]), np.tile(std, x.shape[-2])
            x, target = x.reshape(-1, len(mean)), out.reshape(-1, len(mean))
        elif len(mean) > 1:
            mean, std = mean[:, None, None], std[:, None, None]
        np.subtract(x, mean, out=target, dtype=F32, casting="unsafe")
        target /= std
        return out


class ChannelsFirst(Pointwise):
    transposes = True

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_image(x)
        return x if x.ndim == 3 else _planes(x)


@dataclass
class ToTensor(Pointwise):
    dtype: np.dtype[Any]
    transposes = True

    def affine(self) -> tuple[Any, Any] | None:
        return (1 / 255, 0.0) if self.dtype == F32 or is_half(self.dtype) else None

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_image(x)
        planes = x[:, None] if x.ndim == 3 else _planes(x)
        exact = np.float64 if self.dtype == np.float64 else np.float32
        out = allocate(planes.shape, self.dtype)
        np.divide(planes, exact(255), out=out, dtype=exact, casting="unsafe")
        return out


def as_line(parts: Sequence[Pointwise]) -> tuple[Array, Array] | None:
    """The scale and shift, for one channel or each, if the parts are x * scale + shift with one rounding."""
    scale, shift = np.ones(1), np.zeros(1)
    for part in parts:
        if (found := part.affine()) is None:
            return None
        scale, shift = scale * found[0], shift * found[0] + found[1]
    typed = [part for part in parts if not isinstance(part, ChannelsFirst)]
    return None if any(is_half(getattr(part, "dtype", F32)) for part in typed[:-1]) else (scale, shift)


def _ramp(channels: int) -> Array:
    return np.arange(256, dtype=U8).repeat(channels).reshape(1, 256, 1, channels)


def _for_opencv(values: Array) -> Array:
    """Its tables take no 16-bit floats, and only copy bits."""
    return values.view(np.int16) if is_half(values.dtype) else values


class Tone(Step):
    """Pointwise steps as one pass. On bytes they are a table of 256 values for each channel."""

    def __init__(self, parts: list[Pointwise]) -> None:
        self.parts = parts
        self.name = parts[0].name
        self.transposes = any(part.transposes for part in parts)
        # Whether each part finds the channels on the axis where it expects them, as one table needs.
        self.finds_channels = all(
            part.suits(any(p.transposes for p in parts[:i])) for i, part in enumerate(parts)
        )
        self._tables: dict[int, Array | None] = {}
        self._factors: dict[int, Array | None] = {}
        self._affine: dict[int, list[tuple[float, float]] | None] = {}

    def accepts(self, step: Pointwise) -> bool:
        return self.finds_channels and step.suits(self.transposes)

    def prepare(self) -> None:
        opencv()

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        table = self.table(x.shape[-1]) if x.dtype == U8 and x.ndim >= 4 and x.size else None
        if table is None:
            return self._one_by_one(x, u, allocate)
        height, width, channels = x.shape[-3:]
        out = allocate((*x.shape[:-3], channels, height, width) if self.transposes else x.shape, table.dtype)
        factors = self._native_factors(channels)
        if factors is not None and native.tone(x, factors, self.transposes, out):
            return out
        target = _for_opencv(out)
        if self.transposes:
            self.to_planes(
                x.reshape(-1, height, width, channels), target.reshape(-1, channels, height * width)
            )
        else:
            lines, entries = (-1, width, channels), np.ascontiguousarray(_for_opencv(table).T[None])
            opencv().LUT(x.reshape(lines), entries, dst=target.reshape(lines))
        return out

    def _native_factors(self, channels: int) -> Array | None:
        """A 16-bit result may round the other way than the table, by far more than a float32 does."""
        if channels not in self._factors:
            table, line, factors = self._tables[channels], as_line(self.parts), None
            if table is not None and line is not None and (table.dtype == F32 or is_half(table.dtype)):
                factors = np.array([np.broadcast_to(each, channels) for each in line], F32)
                found = np.empty_like(table)
                served = table.dtype != F32 and native.tone(_ramp(channels), factors, True, found)
                if served and not np.array_equal(found, table):
                    factors = None
            self._factors[channels] = factors
        return self._factors[channels]

    def to_planes(self, x: Array, out: Array) -> None:
        """From (n, H, W, C) bytes to (n, C, H * W)."""
        cv2 = opencv()
        count, channels, pixels = out.shape
        table = self._tables[channels]
        assert table is not None
        # SIMD code and its scalar tail may round differently, so one call takes several rows only
        # when no row has a tail.
        group = count if pixels % 256 == 0 else 1
        affine = self.affine(channels) if pixels % 256 == 0 or pixels >= LARGE_PLANE else None
        planes = [plane.reshape(count, pixels) for plane in cv2.split(x.reshape(-1, *x.shape[2:]))]
        for channel, plane in enumerate(planes):
            if affine is None:
                cv2.LUT(plane, _for_opencv(table[channel]), dst=out[:, channel])
                continue
            scale, shift = affine[channel]
            for row in range(0, count, group):
                source, target = plane[row : row + group], out[row : row + group, channel]
                cv2.addWeighted(source, scale, source, 0, shift, dst=target, dtype=cv2.CV_32F)

    def table(self, channels: int) -> Array | None:
        """Shape (channels, 256), made by the parts themselves; None if they cannot be a table."""
        if channels not in self._tables:
            table = None
            if self.finds_channels and channels <= 4:
                try:
                    result = self._one_by_one(_ramp(channels), np.empty((1, 0)), np.empty)
                except ValueError:  # raised again for the real image, with its shape
                    return None
                if result.dtype.char in "Bbhifd" or is_half(result.dtype):
                    table = result.reshape(channels, 256) if self.transposes else result.reshape(256, -1).T
                    table = np.ascontiguousarray(table)
            self._tables[channels] = table
        return self._tables[channels]

    def affine(self, channels: int) -> list[tuple[float, float]] | None:
        """(scale, shift) for each channel, if the table is x * scale + shift in float32."""
        if channels not in self._affine:
            table, line, result = self.table(channels), as_line(self.parts), None
            if table is not None and table.dtype == F32 and line is not None:
                result = list(zip(*(np.broadcast_to(each, channels).tolist() for each in line)))
            self._affine[channels] = result
        return self._affine[channels]

    def _one_by_one(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        for left, part in zip(range(len(self.parts) - 1, -1, -1), self.parts):
            x = np.asarray(part.apply(x, u, np.empty if left else allocate))
        return x

"""Steps that change each value on its own, or only the layout, and their fusion into one pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.step import F32, U8, Array, Step, Uniforms
from mdpipe._shm.columns import Allocate

# From this many pixels a call for each plane pays, and arithmetic is faster than a table.
LARGE_PLANE = 96 * 96


def _planes(x: Array) -> Array:
    return x.swapaxes(-1, -2).swapaxes(-2, -3)


class Pointwise(Step):
    starts_tone: ClassVar[bool] = True
    transposes: ClassVar[bool] = False

    def suits(self, channels_first: bool) -> bool:
        """Whether the step finds the channels where they are."""
        return not (self.transposes and channels_first)

    def affine(self) -> tuple[Any, Any] | None:
        """(scale, shift), if the step is x * scale + shift to float32 precision."""
        return 1.0, 0.0


@dataclass
class Cast(Pointwise):
    dtype: np.dtype[Any]
    starts_tone = False  # labels must not pay for importing OpenCV

    def row_bytes(self, x: Array) -> int:
        return 0 if x.dtype == self.dtype else super().row_bytes(x)

    def affine(self) -> tuple[Any, Any] | None:
        return (1.0, 0.0) if self.dtype == F32 else None

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if x.dtype == self.dtype:
            return x
        if x.dtype.kind not in "SU":
            self.check_numeric(x)
        if self.dtype.kind in "SU":
            return x.astype(self.dtype)
        out = allocate(x.shape, self.dtype)
        if x.dtype.kind == "f" and self.dtype.kind in "iu":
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
        return (1 / 255, 0.0) if self.dtype == F32 else None

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_image(x)
        planes = x[:, None] if x.ndim == 3 else _planes(x)
        exact = np.float64 if self.dtype == np.float64 else np.float32
        out = allocate(planes.shape, self.dtype)
        np.divide(planes, exact(255), out=out, dtype=exact, casting="unsafe")
        return out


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
        if not self.transposes:
            out = allocate(x.shape, table.dtype)
            lines = (-1, width, channels)
            opencv().LUT(x.reshape(lines), np.ascontiguousarray(table.T[None]), dst=out.reshape(lines))
            return out
        out = allocate((*x.shape[:-3], channels, height, width), table.dtype)
        self.to_planes(x.reshape(-1, height, width, channels), out.reshape(-1, channels, height * width))
        return out

    def to_planes(self, x: Array, out: Array) -> None:
        """From (n, H, W, C) bytes to (n, C, H * W)."""
        cv2 = opencv()
        count, channels, pixels = out.shape
        # SIMD code and its scalar tail may round differently, so one call takes several rows only
        # when no row has a tail.
        group = count if pixels % 256 == 0 else 1
        affine = self.affine(channels) if pixels % 256 == 0 or pixels >= LARGE_PLANE else None
        planes = [plane.reshape(count, pixels) for plane in cv2.split(x.reshape(-1, *x.shape[2:]))]
        for channel, plane in enumerate(planes):
            if affine is None:
                cv2.LUT(plane, self._tables[channels][channel], dst=out[:, channel])  # type: ignore[index]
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
                ramp = np.arange(256, dtype=U8).repeat(channels).reshape(1, 256, 1, channels)
                try:
                    result = self._one_by_one(ramp, np.empty((1, 0)), np.empty)
                except ValueError:  # raised again for the real image, with its shape
                    return None
                if result.dtype.char in "Bbhifd":
                    table = result.reshape(channels, 256) if self.transposes else result.reshape(256, -1).T
                    table = np.ascontiguousarray(table)
            self._tables[channels] = table
        return self._tables[channels]

    def affine(self, channels: int) -> list[tuple[float, float]] | None:
        """(scale, shift) for each channel, if the table is x * scale + shift in float32."""
        if channels not in self._affine:
            table, maps = self.table(channels), [part.affine() for part in self.parts]
            result = None
            if table is not None and table.dtype == F32 and all(each is not None for each in maps):
                scale, shift = np.ones(channels), np.zeros(channels)
                for factor, offset in filter(None, maps):
                    scale, shift = scale * factor, shift * factor + offset
                result = list(zip(scale.tolist(), shift.tolist()))
            self._affine[channels] = result
        return self._affine[channels]

    def _one_by_one(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        for left, part in zip(range(len(self.parts) - 1, -1, -1), self.parts):
            x = np.asarray(part.apply(x, u, np.empty if left else allocate))
        return x

"""Image files as RGB pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mdpipe._kernels import formats, image_cache, jpeg, turbojpeg
from mdpipe._kernels.libraries import is_pil, opencv, pillow
from mdpipe._kernels.resize import Box, Resize, ResizedCrop, resize_into
from mdpipe._kernels.step import U8, Array, Shapes, Step, Uniforms
from mdpipe._shm.columns import Allocate, Values


def prepare_decode() -> None:
    """Import what `decode_image` needs."""
    opencv()
    jpeg.library()


def decode_image(data: Any) -> Array:
    """An image file's bytes, or a 1-D uint8 array of them, as RGB uint8 of shape (H, W, 3)."""
    encoded, cache = _encoded(data), image_cache.running.cache
    return _decode(encoded) if cache is None else cache.fetch(encoded, "", lambda: _decode(encoded))


def _decode(encoded: memoryview) -> Array:
    if encoded[:3] == jpeg.SIGNATURE:
        return jpeg.Jpeg(encoded).decode()
    return formats.decode(encoded)


def _encoded(data: Any) -> memoryview:
    if isinstance(data, np.ndarray) and data.dtype.kind in "SO" and data.size == 1:
        data = data.tobytes() if data.dtype.kind == "S" else data.item()
    if isinstance(data, np.ndarray):
        if data.ndim != 1 or data.dtype != U8:
            hint = "; is it decoded already?" if data.ndim > 1 else ""
            raise ValueError(f"Decode needs a file's bytes, not {data.dtype} of shape {data.shape}{hint}")
        data = np.ascontiguousarray(data).data
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"Decode needs a file's bytes, not {type(data).__name__}")
    if not len(data):
        raise ValueError("the image data is empty")
    return memoryview(data)


class _FromFile(Step):
    def prepare(self) -> None:
        prepare_decode()

    def row_bytes(self, x: Array) -> int:
        return 2**40  # one file at a time

    def run(self, columns: list[Array], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        return self.run_row([column[0, ...] for column in columns], u, allocate)

    def run_row(self, values: list[Any], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        self.check_columns(len(values))
        return [self.read(_encoded(values[0]), u[0], allocate)]

    def read(self, data: memoryview, u: Uniforms, allocate: Allocate) -> Values:
        raise NotImplementedError


@dataclass
class Decode(_FromFile):
    to_pil: bool
    shapes = Shapes.RESIZED

    def prepare(self) -> None:
        super().prepare()
        if self.to_pil:
            pillow()

    def read(self, data: memoryview, u: Uniforms, allocate: Allocate) -> Values:
        pixels = decode_image(data)
        return [pillow().fromarray(pixels)] if self.to_pil else pixels[None]


@dataclass
class DecodeShrink(_FromFile):
    """Decode, and do the Resize that follows if it shrinks the image, so that less need be cached.

    That Resize stays in the chain: it then has nothing left to change.
    """

    resize: Resize
    shapes = Shapes.RESIZED

    def read(self, data: memoryview, u: Uniforms, allocate: Allocate) -> Values:
        def shrunk() -> Array:
            pixels = _decode(data)
            height, width = self.resize.target(pixels.shape[0], pixels.shape[1])
            if height * width >= pixels.shape[0] * pixels.shape[1]:
                return pixels
            smaller: Array = self.resize.apply(pixels[None], u[None], np.empty)[0]
            return smaller

        cache = image_cache.running.cache
        return (shrunk() if cache is None else cache.fetch(data, repr(self.resize), shrunk))[None]


@dataclass
class DecodeCrop(_FromFile):
    """Decode, then `crop`, decoding as little outside the crop as can be."""

    crop: ResizedCrop
    reduced: bool = False
    draws = ResizedCrop.draws
    shapes = Shapes.SIZED

    def prepare(self) -> None:
        super().prepare()
        self.crop.prepare()
        turbojpeg.library()

    def read(self, data: memoryview, u: Uniforms, allocate: Allocate) -> Values:
        out = allocate((1, *self.crop.target(1, 1), 3), U8)
        if data[:3] == jpeg.SIGNATURE:
            part = self._jpeg_part(jpeg.Jpeg(data), u, out.shape[1], out.shape[2])
        else:
            image = _decode(data) if self.reduced else decode_image(data)
            part = self.crop.box(image.shape[0], image.shape[1], u).cut(image)
        resize_into(part, out[0], self.crop.method)
        return out

    def _jpeg_part(self, file: jpeg.Jpeg, u: Uniforms, height: int, width: int) -> Array:
        box = self.crop.box(file.height, file.width, u)
        if not self.reduced and (cache := image_cache.running.cache) is not None:
            area = slice(box.top, box.top + box.height), slice(box.left, box.left + box.width)
            quicker = partial(file.decode_part, box) if turbojpeg.library() else None
            return cache.fetch_part(file.data, 3 * file.height * file.width, area, file.decode, quicker)
        spare = min(box.height // height, box.width // width)
        if not self.reduced or spare < 2:
            return file.decode_part(box)
        image = file.decode(shrink=8 if spare >= 8 else 4 if spare >= 4 else 2)
        down, across = image.shape[0] / file.height, image.shape[1] / file.width
        sides = max(1, round(box.height * down)), max(1, round(box.width * across))
        return Box(int(box.top * down), int(box.left * across), *sides).cut(image)


class ToPil(Step):
    takes_masked = False

    def prepare(self) -> None:
        pillow()

    def run_row(self, values: list[Any], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        if len(values) == 1 and is_pil(values[0]):
            return [values]
        return super().run_row(values, u, allocate)

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Values:
        self.check_image(x)
        if x.shape[3:] == (1,):
            x = x[..., 0]
        if x.ndim > 4 or (x.ndim == 4 and x.shape[3] > 4):
            raise ValueError(
                f"ToPIL needs (H, W) or (H, W, C) with up to 4 channels, not shape {x.shape[1:]}"
            )
        if x.ndim == 4 and x.dtype != U8:
            raise TypeError(f"ToPIL needs uint8 for an image with several channels, not {x.dtype}")
        return [pillow().fromarray(image.copy()) for image in x]  # Pillow would share the memory

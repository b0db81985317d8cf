"""Steps that blank a patch of an image, or mix the images of a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mdpipe._kernels.step import F32, Array, Step, Uniforms, between, generator
from mdpipe._kernels.warp import Range
from mdpipe._shm.columns import Allocate, Values


@dataclass
class CutOut(Step):
    length: int
    patches: int
    channels_last: bool

    def __post_init__(self) -> None:
        self.draws = 2 * self.patches

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_image(x)
        last = self.channels_last and x.ndim > 3
        size = x.shape[-3:-1] if last else x.shape[-2:]
        if self.length > min(size):
            raise ValueError(
                f"CutOut of length {self.length} is larger than the image: it has shape {x.shape[1:]} "
                f"and is_hwc is {self.channels_last}"
            )
        out = allocate(x.shape, x.dtype)
        out[...] = x
        # A patch may hang over any edge, so that every pixel is as likely to be blanked.
        ends = (u.reshape(len(u), -1, 2) * np.add(size, self.length + 1)).astype(np.intp)
        for image, corners in zip(np.moveaxis(out, -1, -3) if last else out, ends.tolist()):
            for bottom, right in corners:
                image[..., max(0, bottom - self.length) : bottom, max(0, right - self.length) : right] = 0
        return out


@dataclass
class Erase(Step):
    prob: float
    scale: Range
    ratio: Range
    value: tuple[int, ...] | None  # None is noise
    attempts: int
    draws = 6  # whether, where, a seed, and the first attempt

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_image(x)
        if x.ndim < 4 or (self.value and len(self.value) not in (1, x.shape[-3])):
            raise ValueError(
                f"RandomErasing needs (C, H, W) with a channel for each value, not {x.shape[1:]}"
            )
        out = allocate(x.shape, x.dtype)
        out[...] = x
        for row in np.flatnonzero(u[:, 0] < self.prob):
            self._erase(out[row], *u[row, 1:].tolist())
        return out

    def _erase(self, image: Array, down: float, across: float, seed: float, *drawn: float) -> None:
        height, width = image.shape[-2:]
        for attempt in range(self.attempts):
            share, shape = generator(seed + attempt).random(2).tolist() if attempt else drawn
            ratio = between(shape, self.ratio)
            columns = round(math.sqrt(height * width * between(share, self.scale) * ratio))
            rows = round(columns / ratio)
            if rows < height and columns < width:
                top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
                patch = image[..., top : top + rows, left : left + columns]
                if self.value is None:
                    noise = generator(seed).standard_normal(patch.shape)
                    patch[...] = noise if patch.dtype.kind == "f" else noise.astype(np.int64)
                else:
                    patch[...] = np.array(self.value)[:, None, None]
                return


class _BatchMix(Step):
    """Takes images (B, ...) and their one-hot labels, (B, classes) or (B, L, classes)."""

    draws = 1

    def mix(self, images: Array, out: Array, partners: Array, rng: np.random.Generator) -> Array:
        """Fill `out`, and return the share that each image keeps of itself."""
        raise NotImplementedError

    def run(self, columns: list[Array], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        if len(columns) != 2:
            raise ValueError(f"{self.name} takes two columns, images and labels, not {len(columns)}")
        images, labels = columns
        self.check_numeric(images)
        self.check_numeric(labels)
        if images.ndim != 5:
            raise ValueError(
                f"{self.name} needs a batch of images, not shape {images.shape[1:]}; batch first"
            )
        if labels.ndim not in (3, 4) or labels.shape[1] != images.shape[1]:
            raise ValueError(
                f"{self.name} needs one-hot labels for {images.shape[1]} images, not shape {labels.shape[1:]}"
            )
        mixed, labels = np.empty(images.shape, images.dtype), labels.astype(F32)
        for batch, out, targets, seed in zip(images, mixed, labels, u[:, 0]):
            rng = generator(seed)
            partners = rng.permutation(len(batch))
            kept = self.mix(batch, out, partners, rng).astype(F32).reshape(-1, *[1] * (targets.ndim - 1))
            targets[...] = kept * targets + (1 - kept) * targets[partners]
        return [mixed, labels]


@dataclass
class MixUp(_BatchMix):
    alpha: float

    def mix(self, images: Array, out: Array, partners: Array, rng: np.random.Generator) -> Array:
        kept = rng.beta(self.alpha, self.alpha)
        exact = np.result_type(images.dtype, F32)
        for image, partner, target in zip(images, partners, out):
            blend = np.multiply(image, kept, dtype=exact)
            blend += np.multiply(images[partner], 1 - kept, dtype=exact)
            target[...] = blend if out.dtype.kind == "f" else np.rint(blend, out=blend)
        return np.full(len(images), kept)


@dataclass
class CutMix(_BatchMix):
    channels_last: bool
    alpha: float
    prob: float

    def mix(self, images: Array, out: Array, partners: Array, rng: np.random.Generator) -> Array:
        out[...] = images
        if self.channels_last:
            images, out = np.moveaxis(images, 3, 1), np.moveaxis(out, 3, 1)
        count, channels, height, width = images.shape
        if channels > 4 and min(height, width) <= 4:
            raise ValueError(f"CutMixBatch found {channels} channels; is image_batch_format right?")
        size = np.array([height, width])
        halves = (np.sqrt(1 - rng.beta(self.alpha, self.alpha, (count, 1))) * size).astype(np.intp) // 2
        halves[rng.random(count) >= self.prob] = 0
        centres = rng.integers(0, size, (count, 2), endpoint=True)
        starts, ends = (centres - halves).clip(0, size), (centres + halves).clip(0, size)
        for target, partner, (top, left), (bottom, right) in zip(out, partners, starts, ends):
            target[:, top:bottom, left:right] = images[partner, :, top:bottom, left:right]
        kept: Array = 1 - (ends - starts).prod(axis=1) / (height * width)
        return kept

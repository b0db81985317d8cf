"""What a transform compiles to: a step that works on a tile, a few rows of one shape."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mdpipe._kernels.libraries import is_pil, opencv, pillow
from mdpipe._shm.bfloat import is_numeric
from mdpipe._shm.columns import Allocate, Values

Array = NDArray[Any]
Uniforms = NDArray[np.float64]
"""Shape (rows, step.draws), in [0, 1): all the randomness that a step may use."""

U8, F32 = np.dtype(np.uint8), np.dtype(np.float32)
_ROLES = "; to move masks or boxes with an image, give map their roles"


class Shapes(enum.Enum):
    """What a step does to the agreement between the shapes of rows."""

    KEPT = enum.auto()  # equal shapes stay equal
    SIZED = enum.auto()  # images that differ only in height and width become equal
    RESIZED = enum.auto()  # height and width may differ afterwards
    ANY = enum.auto()


class Step:
    """A row's result must not depend on the other rows of its tile, nor on how many there are.

    Inputs are never written to. A step that calls `allocate` returns the array it was given.
    """

    name = ""  # the transform, for messages
    draws = 0
    shapes = Shapes.KEPT
    paired: ClassVar[bool] = False  # takes several columns, and gives each the same draws
    keeps_pil: ClassVar[bool] = False
    passes_through: ClassVar[bool] = False  # returns its input, so the step before may write into the slot
    geometric: ClassVar[bool] = False  # moves pixels, so it must not be given boxes or blend a mask's classes
    takes_masked = True  # NumPy's masked arrays

    def prepare(self) -> None:
        """Import what the step needs."""

    def row_bytes(self, x: Array) -> int:
        """Roughly the memory that one row touches, from which the size of a tile follows."""
        return x.nbytes // len(x)

    def run(self, columns: list[Array], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        if len(columns) == 1:
            return [self.apply(columns[0], u, allocate)]
        self.check_columns(len(columns))
        return [self.apply(column, u, np.empty) for column in columns]

    def check_columns(self, count: int) -> None:
        if count > 1 and not self.paired:
            raise ValueError(f"{self.name} takes one column, not {count}" + _ROLES * self.geometric)

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Values:
        raise NotImplementedError

    def run_row(self, values: list[Any], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        """One row that came in a list, and so may be any object."""
        if any(map(is_pil, values)):
            return self.run_pil(values, u)
        return self.run([np.asarray(value)[None] for value in values], u, allocate)

    def run_pil(self, values: list[Any], u: Uniforms) -> Sequence[Values]:
        """One row, in which at least one column is a PIL image."""
        results = self.run([np.asarray(value)[None] for value in values], u, np.empty)
        if not self.keeps_pil:
            return results
        return [
            [like_pil(result[0], value)] if is_pil(value) else result
            for value, result in zip(values, results)
        ]

    def check_numeric(self, x: Array) -> None:
        if not is_numeric(x.dtype, "biuf"):
            found = {"S": "bytes", "U": "text"}.get(x.dtype.kind, str(x.dtype))
            if x.dtype.kind == "O" and x.size:
                found = type(x.flat[0]).__name__
            raise TypeError(f"{self.name} needs numbers, not {found}")

    def check_image(self, x: Array) -> None:
        if x.ndim < 3:
            hint = "; is Decode missing?" if x.dtype == U8 or x.dtype.kind == "S" else ""
            raise ValueError(
                f"{self.name} needs an image, (H, W) or (H, W, C), not shape {x.shape[1:]}{hint}"
            )
        self.check_numeric(x)
        if not x.size:
            raise ValueError(f"{self.name} got an empty image, of shape {x.shape[1:]}")


class ImageStep(Step):
    """Takes (H, W), (H, W, C) or (..., H, W, C) rows. The frames of a row share its draws."""

    keeps_pil = True

    def prepare(self) -> None:
        opencv()

    def images(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        """From (n, H, W, C) to (n, H', W', C')."""
        raise NotImplementedError

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        self.check_image(x)
        if x.ndim == 4:
            return self.images(x, u, allocate)
        if x.ndim == 3:
            result = self.images(x[..., None], u, np.empty)
            return result[..., 0] if result.shape[3] == 1 else result
        frames = x.reshape(-1, *x.shape[-3:])
        result = self.images(frames, u.repeat(len(frames) // len(x), axis=0), np.empty)
        return result.reshape(*x.shape[:-3], *result.shape[1:])


class GeometricStep(ImageStep):
    """The two methods serve `roles`. They take one row's draws, and are called once its image has passed."""

    geometric = True

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        """The (2, 3) matrices that take a point (x, y, 1) to its new place, in the order of their use.

        Coordinates are continuous: the first pixel reaches from 0 to 1.
        """
        raise NotImplementedError

    def move_masks(self, x: Array, u: Uniforms, fill: int) -> Array:
        """Move (n, H, W, C) planes as the image moves, blending nothing. New pixels get `fill`."""
        return self.images(x, u.repeat(len(x), axis=0), np.empty)


def like_pil(pixels: Array, original: Any) -> Any:
    """A PIL image of these pixels, in the original's mode if the channels allow it."""
    pixels = np.ascontiguousarray(pixels)
    if original.mode in ("CMYK", "YCbCr", "HSV", "LAB") and pixels.shape[2:] == (len(original.getbands()),):
        return pillow().frombytes(original.mode, pixels.shape[1::-1], pixels.tobytes())
    image = pillow().fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if original.mode == "P" and image.mode == "L":
        image.putpalette(original.getpalette())
    return image


def between(u: Any, bounds: tuple[float, float]) -> Any:
    return bounds[0] + u * (bounds[1] - bounds[0])


def generator(u: float) -> np.random.Generator:
    """A full generator from one draw, for steps that need many or an unknown number."""
    return np.random.default_rng(int(u * 2**53))

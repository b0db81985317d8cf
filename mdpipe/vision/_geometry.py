"""Transforms that move pixels."""

from __future__ import annotations

from collections.abc import Sequence

from mdpipe._ops.kernels import Transform, resize, window
from mdpipe._plan.checks import check_bool, check_int, check_number
from mdpipe.vision import _checks as checks
from mdpipe.vision.utils import Border, Inter

Size = int | Sequence[int]
Fill = int | Sequence[int]


class Resize(Transform):
    """Resize to (height, width), or so that the short side has the given length.

    Arrays are sampled at half-pixel centres without antialiasing, and keep their dtype.
    """

    def __init__(self, size: Size, interpolation: Inter = Inter.LINEAR) -> None:
        pair = checks.check_size("size", size)
        method = checks.check_option("interpolation", interpolation, Inter).name
        self._step = resize.Resize(pair if isinstance(size, list | tuple) else pair[0], method)


class RandomResizedCrop(Transform):
    """Crop a random part and resize it to `size`.

    `scale` bounds the part's share of the area, `ratio` its width over its height. If nothing fits in
    `max_attempts` tries, the centre is taken. Straight after `Decode`, only that part of a JPEG is decoded.
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Inter = Inter.BILINEAR,
        max_attempts: int = 10,
    ) -> None:
        self._step = resize.ResizedCrop(
            checks.check_size("size", size),
            checks.check_option("interpolation", interpolation, Inter).name,
            checks.check_scale(scale),
            checks.check_ratio(ratio),
            check_int("max_attempts", max_attempts, 1),
        )


class Crop(Transform):
    """Cut out `size` with its top left corner at `coordinates`, (y, x)."""

    def __init__(self, coordinates: Sequence[int], size: Size) -> None:
        corner = checks.check_pair("coordinates", coordinates, 0)
        self._step = window.Crop(corner, checks.check_size("size", size))


class CenterCrop(Transform):
    """Cut out the centre. An image smaller than `size` is padded with zeros."""

    def __init__(self, size: Size) -> None:
        self._step = window.CenterCrop(checks.check_size("size", size))


class Pad(Transform):
    """Pad all sides alike, by (left and right, top and bottom), or by (left, top, right, bottom)."""

    def __init__(self, padding: Size, fill_value: Fill = 0, padding_mode: Border = Border.CONSTANT) -> None:
        self._step = window.Pad(
            checks.check_padding(padding),
            checks.check_option("padding_mode", padding_mode, Border).value,
            checks.check_colour("fill_value", fill_value),
        )


class RandomCrop(Transform):
    """Pad as `Pad` does, then cut out `size` at a random place."""

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill_value: Fill = 0,
        padding_mode: Border = Border.CONSTANT,
    ) -> None:
        self._step = window.RandomCrop(
            checks.check_size("size", size),
            checks.check_padding(0 if padding is None else padding),
            check_bool("pad_if_needed", pad_if_needed),
            checks.check_option("padding_mode", padding_mode, Border).value,
            checks.check_colour("fill_value", fill_value),
        )


class HorizontalFlip(Transform):
    """Mirror left to right."""

    def __init__(self) -> None:
        self._step = window.Flip(True)


class VerticalFlip(Transform):
    """Mirror top to bottom."""

    def __init__(self) -> None:
        self._step = window.Flip(False)


class RandomHorizontalFlip(Transform):
    """Mirror left to right with probability `prob`."""

    def __init__(self, prob: float = 0.5) -> None:
        self._step = window.RandomFlip(True, check_number("prob", prob, 0, 1))


class RandomVerticalFlip(Transform):
    """Mirror top to bottom with probability `prob`."""

    def __init__(self, prob: float = 0.5) -> None:
        self._step = window.RandomFlip(False, check_number("prob", prob, 0, 1))

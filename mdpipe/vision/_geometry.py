"""Transforms that move pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mdpipe._kernels import Transform, crops, decode, resize, warp
from mdpipe._util.checks import check_bool, check_int, check_number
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
    `max_attempts` tries, the centre is taken. Straight after `Decode`, a JPEG is decoded
    only as far down as the part.
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Inter = Inter.BILINEAR,
        max_attempts: int = 10,
    ) -> None:
        self._step = _resized_crop(size, scale, ratio, interpolation, max_attempts)


class Crop(Transform):
    """Cut out `size` with its top left corner at `coordinates`, (y, x)."""

    def __init__(self, coordinates: Sequence[int], size: Size) -> None:
        corner = checks.check_pair("coordinates", coordinates, 0)
        self._step = crops.Crop(corner, checks.check_size("size", size))


class CenterCrop(Transform):
    """Cut out the centre. An image smaller than `size` is padded with zeros."""

    def __init__(self, size: Size) -> None:
        self._step = crops.CenterCrop(checks.check_size("size", size))


class Pad(Transform):
    """Pad all sides alike, by (left and right, top and bottom), or by (left, top, right, bottom)."""

    def __init__(self, padding: Size, fill_value: Fill = 0, padding_mode: Border = Border.CONSTANT) -> None:
        self._step = crops.Pad(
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
        self._step = crops.RandomCrop(
            checks.check_size("size", size),
            checks.check_padding(0 if padding is None else padding),
            check_bool("pad_if_needed", pad_if_needed),
            checks.check_option("padding_mode", padding_mode, Border).value,
            checks.check_colour("fill_value", fill_value),
        )


class HorizontalFlip(Transform):
    """Mirror left to right."""

    def __init__(self) -> None:
        self._step = crops.Flip(True)


class VerticalFlip(Transform):
    """Mirror top to bottom."""

    def __init__(self) -> None:
        self._step = crops.Flip(False)


class RandomHorizontalFlip(Transform):
    """Mirror left to right with probability `prob`."""

    def __init__(self, prob: float = 0.5) -> None:
        self._step = crops.RandomFlip(True, check_number("prob", prob, 0, 1))


class RandomVerticalFlip(Transform):
    """Mirror top to bottom with probability `prob`."""

    def __init__(self, prob: float = 0.5) -> None:
        self._step = crops.RandomFlip(False, check_number("prob", prob, 0, 1))


class RandomCropDecodeResize(Transform):
    """`Decode`, then `RandomResizedCrop`, decoding a JPEG only as far down as the crop.

    With `reduced=True`, a crop at least twice `size` is decoded at a half, a quarter or an eighth of its
    size. That is faster on large photographs, and changes the pixels.
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Inter = Inter.BILINEAR,
        max_attempts: int = 10,
        *,
        reduced: bool = False,
    ) -> None:
        crop = _resized_crop(size, scale, ratio, interpolation, max_attempts)
        self._step = decode.DecodeCrop(crop, check_bool("reduced", reduced))


class RandomRotation(Transform):
    """Turn anticlockwise by an angle from (min, max), or from (-degrees, degrees).

    `center` is (x, y), the middle by default. `expand` enlarges the output to hold the whole image.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        resample: Inter = Inter.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill_value: Fill = 0,
    ) -> None:
        low, high = checks.check_degrees(degrees)
        angles = (-180, 180) if high - low >= 360 else (low, high)
        self._step = _rotation(angles, resample, expand, center, fill_value, draws=1)


class Rotate(Transform):
    """Turn anticlockwise. `center` is (x, y), the middle by default. `expand` keeps the whole image."""

    def __init__(
        self,
        degrees: float,
        resample: Inter = Inter.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill_value: Fill = 0,
    ) -> None:
        angle = check_number("degrees", degrees, -checks.FLOAT32_MAX, checks.FLOAT32_MAX) % 360
        self._step = _rotation((angle, angle), resample, expand, center, fill_value, draws=0)


class Affine(Transform):
    """Shear, turn clockwise, zoom and shift, about the middle.

    `translate` is (x, y), in shares of the width and height. `shear` is (x, y) in degrees, or x alone.
    """

    def __init__(
        self,
        degrees: float,
        translate: Sequence[float],
        scale: float,
        shear: float | Sequence[float],
        resample: Inter = Inter.NEAREST,
        fill_value: Fill = 0,
    ) -> None:
        angle, zoom = check_number("degrees", degrees, -180, 180), checks.check_positive("scale", scale)
        self._step = warp.Affine(
            (angle, angle),
            _two_points("translate", translate, 1),
            (zoom, zoom),
            _two_points("shear", shear if isinstance(shear, list | tuple) else (shear, 0), 180),
            checks.check_warp_filter("resample", resample),
            checks.check_colour("fill_value", fill_value),
            draws=0,
        )


class RandomAffine(Transform):
    """Shear, turn clockwise, zoom and shift by random amounts, about the middle.

    `translate` is (x min, x max) or (x min, x max, y min, y max), in shares of the width and height.
    `shear` is the same in degrees, or one number for (-shear, shear) along x. `scale` is (min, max).
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        resample: Inter = Inter.NEAREST,
        fill_value: Fill = 0,
    ) -> None:
        if isinstance(shear, int | float):
            shear = (-checks.check_positive("shear", shear), shear)
        self._step = warp.Affine(
            checks.check_degrees(degrees),
            _two_ranges("translate", translate, 1),
            (1, 1) if scale is None else checks.check_scale(scale),
            _two_ranges("shear", shear, checks.FLOAT32_MAX),
            checks.check_warp_filter("resample", resample),
            checks.check_colour("fill_value", fill_value),
        )


def _rotation(
    angles: warp.Range, resample: Inter, expand: bool, center: Sequence[float] | None, fill: Fill, draws: int
) -> warp.Rotation:
    point = None
    if center is not None:
        (x, _), (y, _) = _two_points("center", center, checks.MAX_SIZE)
        point = x, y
    method, colour = checks.check_warp_filter("resample", resample), checks.check_colour("fill_value", fill)
    return warp.Rotation(angles, method, check_bool("expand", expand), point, colour, draws)


def _two_points(name: str, value: Any, limit: float) -> tuple[warp.Range, warp.Range]:
    """(x, y), each as a range of one value."""
    x, y = (check_number(name, each, -limit, limit) for each in checks.check_items(name, value, 2))
    return (x, x), (y, y)


def _two_ranges(name: str, value: Sequence[float] | None, limit: float) -> tuple[warp.Range, warp.Range]:
    ends = (*(() if value is None else checks.check_items(name, value, 2, 4)), 0, 0, 0, 0)
    across, down = (checks.check_range(name, pair, -limit, limit) for pair in (ends[:2], ends[2:4]))
    return across, down


def _resized_crop(
    size: Size, scale: Sequence[float], ratio: Sequence[float], interpolation: Inter, max_attempts: int
) -> resize.ResizedCrop:
    return resize.ResizedCrop(
        checks.check_size("size", size),
        checks.check_option("interpolation", interpolation, Inter).name,
        checks.check_scale(scale),
        checks.check_ratio(ratio),
        check_int("max_attempts", max_attempts, 1),
    )

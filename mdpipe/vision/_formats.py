"""Transforms that change how an image is stored: its encoding, scale, layout or type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mdpipe._kernels import Transform, decode, tone
from mdpipe._util.checks import check_bool, check_number
from mdpipe.transforms._dtypes import check_dtype
from mdpipe.transforms.transforms import TypeCast
from mdpipe.vision import _checks as checks


class Rescale(Transform):
    """Compute `image * rescale + shift`, as float32."""

    def __init__(self, rescale: float, shift: float) -> None:
        limits = -checks.FLOAT32_MAX, checks.FLOAT32_MAX
        self._step = tone.Rescale(
            check_number("rescale", rescale, *limits), check_number("shift", shift, *limits)
        )


class Normalize(Transform):
    """Compute `(image - mean) / std` for each channel, as float32. One value serves all channels."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], is_hwc: bool = True) -> None:
        means, stds = _per_channel("mean", mean), _per_channel("std", std)
        if len(means) != len(stds) or not means:
            raise ValueError(f"mean and std need a value for each channel, not {len(means)} and {len(stds)}")
        checks.check_positive("std", min(stds))
        self._step = tone.Normalize(means, stds, check_bool("is_hwc", is_hwc))


def _per_channel(name: str, values: Any) -> tuple[float, ...]:
    if not isinstance(values, list | tuple | np.ndarray):
        raise TypeError(f"{name} must be a list with a number for each channel, not {values!r}")
    return tuple(check_number(name, value, 0, 255) for value in values)


class HWC2CHW(Transform):
    """Move the channels before height and width. An (H, W) image stays as it is."""

    def __init__(self) -> None:
        self._step = tone.ChannelsFirst()


class ToTensor(Transform):
    """Divide by 255 and move the channels first: (C, H, W), in [0, 1]."""

    def __init__(self, output_type: Any = np.float32) -> None:
        dtype = check_dtype("output_type", output_type)
        if dtype.kind in "SU":
            raise TypeError(f"output_type must be a numeric dtype, not {output_type!r}")
        self._step = tone.ToTensor(dtype)


class ToType(TypeCast):
    """The same as `transforms.TypeCast`."""


class Decode(Transform):
    """Turn an image file's bytes into RGB uint8 of shape (H, W, 3), or into a PIL image.

    Alpha is dropped, EXIF orientation is ignored (but for TIFF), and over 2**28 pixels are refused.
    """

    def __init__(self, to_pil: bool = False) -> None:
        self._step = decode.Decode(check_bool("to_pil", to_pil))


class ToPIL(Transform):
    """Turn an (H, W) or (H, W, C) array into a PIL image. Needs Pillow."""

    def __init__(self) -> None:
        self._step = decode.ToPil()

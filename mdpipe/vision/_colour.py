"""Transforms that make one change to an image's colours."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mdpipe._kernels import Transform, colour, levels, tone
from mdpipe._util.checks import check_choice, check_int, check_number
from mdpipe.vision import _checks as checks
from mdpipe.vision._formats import Normalize

_ANY_CHANNELS = (1, 2, 3, 4)


def _fixed(name: str, value: float, low: float = 0, high: float = checks.MAX_SIZE) -> tuple[float, float]:
    amount = check_number(name, value, low, high)
    return amount, amount


def _degrees(value: Sequence[float]) -> tuple[float, float]:
    if isinstance(value, list | tuple) and len(value) != 2:
        raise ValueError(f"degrees must be (min, max), not {value!r}")
    return checks.check_range("degrees", value)


def _whole_range(name: str, value: Sequence[int], low: int, high: int) -> tuple[int, int]:
    checks.check_range(name, value, low, high)
    return checks.check_pair(name, value, low)


class AdjustBrightness(Transform):
    """Multiply by a factor: 0 gives black, and 1 changes nothing."""

    def __init__(self, brightness_factor: float) -> None:
        self._step = colour.Adjust(colour.brightness, _fixed("brightness_factor", brightness_factor), (1, 3))


class AdjustContrast(Transform):
    """Scale the distance from the image's mean grey: 0 gives that grey, and 1 changes nothing."""

    def __init__(self, contrast_factor: float) -> None:
        self._step = colour.Adjust(colour.contrast, _fixed("contrast_factor", contrast_factor))


class AdjustSaturation(Transform):
    """Scale each pixel's distance from its grey: 0 gives a grey image, and 1 changes nothing."""

    def __init__(self, saturation_factor: float) -> None:
        self._step = colour.Adjust(colour.saturation, _fixed("saturation_factor", saturation_factor))


class AdjustSharpness(Transform):
    """Scale the distance from a smoothed image: 0 blurs, 1 changes nothing, and 2 sharpens."""

    def __init__(self, sharpness_factor: float) -> None:
        self._step = colour.Adjust(
            colour.sharpness, _fixed("sharpness_factor", sharpness_factor), _ANY_CHANNELS
        )


class AdjustHue(Transform):
    """Turn the hue by up to half a turn, from -0.5 to 0.5."""

    def __init__(self, hue_factor: float) -> None:
        self._step = colour.Adjust(colour.hue, _fixed("hue_factor", hue_factor, -0.5, 0.5))


class RandomColor(Transform):
    """`AdjustSaturation` by a factor from `degrees`, (min, max)."""

    def __init__(self, degrees: Sequence[float] = (0.1, 1.9)) -> None:
        self._step = colour.Adjust(colour.saturation, _degrees(degrees))


class RandomSharpness(Transform):
    """`AdjustSharpness` by a factor from `degrees`, (min, max)."""

    def __init__(self, degrees: Sequence[float] = (0.1, 1.9)) -> None:
        self._step = colour.Adjust(colour.sharpness, _degrees(degrees), _ANY_CHANNELS)


class AutoContrast(Transform):
    """Stretch each channel over 0 to 255.

    Its range is found without the levels in `ignore`, and without `cutoff` per cent of pixels at each end.
    """

    def __init__(self, cutoff: float = 0.0, ignore: int | Sequence[int] | None = None) -> None:
        if check_number("cutoff", cutoff, 0, 50) == 50:
            raise ValueError("cutoff must be below 50")
        ignored = () if ignore is None else ignore if isinstance(ignore, list | tuple) else (ignore,)
        self._step = levels.AutoContrast(
            float(cutoff), tuple(check_int("ignore", level, 0, 255) for level in ignored)
        )


class Equalize(Transform):
    """Flatten each channel's histogram."""

    def __init__(self) -> None:
        self._step = levels.Equalize()


class Invert(Transform):
    """Compute `255 - image`."""

    def __init__(self) -> None:
        self._step = levels.Invert()


class Posterize(Transform):
    """Keep the highest `bits` bits of each level."""

    def __init__(self, bits: int) -> None:
        kept = check_int("bits", bits, 0, 8)
        self._step = levels.Posterize((kept, kept))


class RandomPosterize(Transform):
    """`Posterize` to a number of bits from (min, max), both included."""

    def __init__(self, bits: int | Sequence[int] = (8, 8)) -> None:
        pair = bits if isinstance(bits, list | tuple) else (bits, bits)
        self._step = levels.Posterize(_whole_range("bits", pair, 1, 8))


class Solarize(Transform):
    """Invert the levels within (min, max), or from one number upward."""

    def __init__(self, threshold: float | Sequence[float]) -> None:
        pair = threshold if isinstance(threshold, list | tuple) else (threshold, threshold)
        self._step = levels.Solarize(checks.check_range("threshold", pair, 0, 255))


class RandomSolarize(Transform):
    """`Solarize` between two levels that are drawn from `threshold`, (min, max)."""

    def __init__(self, threshold: Sequence[int] = (0, 255)) -> None:
        if isinstance(threshold, list | tuple) and len(threshold) != 2:
            raise ValueError(f"threshold must be (min, max), not {threshold!r}")
        self._step = levels.Solarize(_whole_range("threshold", threshold, 0, 255), draws=2)


class NormalizePad(Transform):
    """`Normalize`, and add a channel of zeros. `dtype` is "float32" or "float16"."""

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], dtype: str = "float32", is_hwc: bool = True
    ) -> None:
        normalize = Normalize(mean, std, is_hwc)._step
        assert isinstance(normalize, tone.Normalize)
        self._step = levels.NormalizePad(
            normalize, np.dtype(check_choice("dtype", dtype, ["float32", "float16"]))
        )

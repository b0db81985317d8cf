"""Transforms that change colours, blank patches or mix images."""

from __future__ import annotations

from collections.abc import Sequence

from mdpipe._kernels import Transform, colour, patches
from mdpipe._util.checks import check_bool, check_choice, check_int, check_number
from mdpipe.vision import _checks as checks
from mdpipe.vision.utils import ImageBatchFormat

Amount = float | Sequence[float]


class RandomColorAdjust(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is (min, max), or one number for that far either side of no change. Hue is in turns, up to 0.5.
    """

    def __init__(
        self,
        brightness: Amount = (1, 1),
        contrast: Amount = (1, 1),
        saturation: Amount = (1, 1),
        hue: Amount = (0, 0),
    ) -> None:
        if not isinstance(hue, list | tuple):
            reach = check_number("hue", hue, 0, 0.5)
            hue = (-reach, reach)
        self._step = colour.ColourJitter(
            (
                _factors("brightness", brightness),
                _factors("contrast", contrast),
                _factors("saturation", saturation),
                checks.check_range("hue", hue, -0.5, 0.5),
            )
        )


def _factors(name: str, value: Amount) -> tuple[float, float]:
    if isinstance(value, list | tuple):
        return checks.check_range(name, value)
    reach = check_number(name, value, 0, checks.MAX_SIZE - 1)
    return max(0, 1 - reach), 1 + reach


class Grayscale(Transform):
    """Convert RGB to grey, as one channel or as three equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        if check_int("num_output_channels", num_output_channels, 1, 3) == 2:
            raise ValueError("num_output_channels must be 1 or 3, not 2")
        self._step = colour.Grayscale(int(num_output_channels))


class GaussianBlur(Transform):
    """Blur with a kernel of odd (width, height). `sigma` is (x, y); by default it follows the kernel."""

    def __init__(self, kernel_size: int | Sequence[int], sigma: Amount | None = None) -> None:
        kernel = checks.check_size("kernel_size", kernel_size)
        if not all(side % 2 for side in kernel):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}")
        given = sigma if isinstance(sigma, list | tuple) else (0 if sigma is None else sigma,) * 2
        across, down = (
            check_number("sigma", value, 0, checks.MAX_SIZE)
            for value in checks.check_items("sigma", given, 2)
        )
        widths = kernel if given is sigma else (kernel[0], kernel[0])  # one sigma serves both axes
        self._step = colour.Blur(kernel, (across or 0.15 * widths[0] + 0.35, down or 0.15 * widths[1] + 0.35))


class CutOut(Transform):
    """Set random squares to zero. They may hang over the edge."""

    def __init__(self, length: int, num_patches: int = 1, is_hwc: bool = True) -> None:
        self._step = patches.CutOut(
            check_int("length", length, 1, checks.MAX_SIZE),
            check_int("num_patches", num_patches, 1, checks.MAX_REPEATS),
            check_bool("is_hwc", is_hwc),
        )


class RandomErasing(Transform):
    """With probability `prob`, fill a random rectangle of a (C, H, W) image.

    `value` is a number, three for the channels, or "random" for normal noise. The input is never changed,
    whatever `inplace` says.
    """

    def __init__(
        self,
        prob: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: int | str | Sequence[int] = 0,
        inplace: bool = False,
        max_attempts: int = 10,
    ) -> None:
        check_bool("inplace", inplace)
        fill = None
        if isinstance(value, str):
            check_choice("value", value, ["random"])
        elif isinstance(value, list | tuple):
            if len(value) != 3:
                raise ValueError(f"value must be one number or three, not {value!r}")
            fill = checks.check_colour("value", value)
        else:
            fill = (check_int("value", value, 0, 255),)
        self._step = patches.Erase(
            check_number("prob", prob, 0, 1),
            checks.check_scale(scale),
            checks.check_ratio(ratio),
            fill,
            check_int("max_attempts", max_attempts, 1, checks.MAX_SIZE),
        )


class MixUpBatch(Transform):
    """Blend each image of a batch with another, and their one-hot labels alike.

    Use it after `batch`, on two columns. One weight for the batch is drawn from Beta(alpha, alpha).
    """

    def __init__(self, alpha: float = 1.0) -> None:
        self._step = patches.MixUp(checks.check_positive("alpha", alpha))


class CutMixBatch(Transform):
    """Paste a patch of another image of the batch into each, with probability `prob`.

    Use it after `batch`, on two columns. The one-hot labels are mixed by area.
    """

    def __init__(self, image_batch_format: ImageBatchFormat, alpha: float = 1.0, prob: float = 1.0) -> None:
        layout = checks.check_option("image_batch_format", image_batch_format, ImageBatchFormat)
        self._step = patches.CutMix(
            layout is ImageBatchFormat.NHWC,
            checks.check_positive("alpha", alpha),
            check_number("prob", prob, 0, 1),
        )

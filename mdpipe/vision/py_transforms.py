"""The transforms under the name that MindSpore 1.x gave to those for PIL images.

Four differ from their namesakes in `mdpipe.vision`: `Decode` gives a PIL image, and `Normalize`,
`NormalizePad` and `Cutout` take (C, H, W), as `ToTensor` gives it.
"""

from __future__ import annotations

from collections.abc import Sequence

from mdpipe.vision import transforms as _vision
from mdpipe.vision.transforms import *  # noqa: F403

__all__ = [*_vision.__all__, "Cutout"]


class Decode(_vision.Decode):  # type: ignore[no-redef]
    """Turn an image file's bytes into an RGB PIL image."""

    _home = "vision.py_transforms"

    def __init__(self) -> None:
        super().__init__(to_pil=True)


class Normalize(_vision.Normalize):  # type: ignore[no-redef]
    """Compute `(image - mean) / std` for each channel of a (C, H, W) image."""

    _home = "vision.py_transforms"

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(mean, std, is_hwc=False)


class NormalizePad(_vision.NormalizePad):  # type: ignore[no-redef]
    """`Normalize` a (C, H, W) image, and add a channel of zeros."""

    _home = "vision.py_transforms"

    def __init__(self, mean: Sequence[float], std: Sequence[float], dtype: str = "float32") -> None:
        super().__init__(mean, std, dtype, is_hwc=False)


class Cutout(_vision.CutOut):
    """Set random squares of a (C, H, W) image to zero."""

    _home = "vision.py_transforms"

    def __init__(self, length: int, num_patches: int = 1) -> None:
        super().__init__(length, num_patches, is_hwc=False)

"""Image files as RGB pixels."""

from __future__ import annotations

from typing import Any

import numpy as np

from mdpipe._ops.kernels.libraries import opencv
from mdpipe._ops.kernels.step import U8, Array


def prepare_decode() -> None:
    """Import what `decode_image` needs."""
    opencv()


def decode_image(data: Any) -> Array:
    """The bytes of an image file as RGB uint8, (H, W, 3)."""
    cv2, encoded = opencv(), np.frombuffer(data, U8)
    image = cv2.imdecode(encoded, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION) if len(encoded) else None
    if image is None:
        raise ValueError("the data is not an image")
    pixels: Array = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    return pixels

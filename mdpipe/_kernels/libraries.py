"""OpenCV and Pillow, imported on first use."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


@functools.cache
def opencv() -> Any:
    """The `cv2` module. Its loader edits the environment, which child processes would inherit."""
    before = dict(os.environ)
    try:
        return importlib.import_module("cv2")
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: old for name, old in before.items() if os.environ.get(name) != old})


def pillow() -> Any:
    """The `PIL.Image` module."""
    try:
        return importlib.import_module("PIL.Image")
    except ImportError as error:
        raise ImportError(
            "PIL images, Inter.ANTIALIAS and Inter.PILCUBIC need Pillow: pip install pillow"
        ) from error


def is_pil(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def decode_with_opencv(data: bytes | memoryview, kind: str, any_depth: bool = False) -> NDArray[Any]:
    """RGB pixels, of 8 bits unless `any_depth`. A failure is an exception, and not also a line on stderr."""
    cv2 = opencv()
    log = getattr(cv2.utils, "logging", cv2)  # it moved between versions
    level = log.getLogLevel()
    log.setLogLevel(0)
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_ANYDEPTH if any_depth else 0)
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        image = None
    finally:
        if level:  # another thread may have been in here, and must not be left silent
            log.setLogLevel(level)
    if image is None:
        raise ValueError(f"the {kind} data is truncated, damaged, or of a kind that OpenCV cannot read")
    pixels: NDArray[Any] = image[..., ::-1] if any_depth else cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image)
    return pixels

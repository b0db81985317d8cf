"""OpenCV and Pillow, imported on first use."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any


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

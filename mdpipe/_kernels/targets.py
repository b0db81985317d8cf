"""Warnings for geometric transforms that are given what looks like a segmentation mask, or boxes.

Without `roles`, the transforms treat every column as pixels. These checks only warn.
"""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any

import numpy as np

from mdpipe._kernels.crops import Flip
from mdpipe._kernels.libraries import is_pil
from mdpipe._kernels.resize import Resize
from mdpipe._kernels.step import Array, Step

_ROWS_CHECKED = 16
_BLANK_ROWS_CHECKED = 1024  # a mask of one class shows nothing, and some data sets have many
_LINES_SAMPLED = 64
_MOST_COORDINATES = 6  # a box, with its class and score
_MOST_REPEATS = 20  # of one warning in a process, for a function that makes its transform anew for each row

_warned: Counter[str] = Counter()


def _has_classes(x: Array, beside_image: bool) -> bool | None:
    """Whether pixels look like class numbers: few values, or large flat regions. None if all are equal."""
    one_channel = x.ndim == 2 or x.shape[-1] == 1
    if not beside_image and not (one_channel and x.dtype.kind in "biu"):
        return False
    planes = x[..., None] if x.ndim == 2 else x[(0,) * (x.ndim - 3)]
    lines = planes[:: max(1, len(planes) // _LINES_SAMPLED)]
    if (lines == lines[0, 0]).all():
        return None
    count = len(np.unique(lines))
    # A small grey picture, such as a digit, can have a dozen values too.
    most, pixels_a_class = (32, 4) if beside_image or x.dtype.kind != "u" else (4, 200)
    if count <= most and lines.size >= pixels_a_class * count:
        return True
    inside = lines[:, 1:] != 0
    return x.dtype.kind in "iu" and bool(
        (inside & (lines[:, 1:] == lines[:, :-1])).sum() > 0.9 * inside.sum() > 100
    )


def _size(x: Array) -> tuple[int, ...]:
    return x.shape if x.ndim < 3 else x.shape[-3:-1]


class TargetCheck:
    """Looks at the first rows that one step gets, and gives each warning once."""

    def __init__(self, step: Step) -> None:
        self.rows_left = _ROWS_CHECKED if step.geometric else 0
        self._blank_rows = 0
        self._step = step
        self._said: set[str] = set()

    def look(self, row: list[Any]) -> None:
        """`row` has a value for each column."""
        step, blank = self._step, False
        arrays = [np.asarray(value) for value in row]
        for number, (value, x) in enumerate(zip(row, arrays)):
            if x.dtype.kind not in "biuf":
                continue
            which = f"its input column {number + 1}" if len(row) > 1 else "its input"
            if self._is_coordinates(x, arrays[0] if number else None):
                self._warn(
                    f"{step.name} treats {which} as an image, but it does not have the shape of "
                    f"{'the first' if number else 'one'}. Boxes and points are not moved with their image: "
                    'give map the image and them, with roles={"boxes": "xyxy"} or the like'
                )
            elif x.ndim > 1 and x.size and (problem := self._harm_to_mask(value, len(row))):
                found = _has_classes(x, beside_image=number > 0)
                blank = blank or found is None
                if found:
                    self._warn(f"{step.name}: {which} looks like a mask of classes. If so, {problem}")
        self._blank_rows += blank
        if not blank or self._blank_rows > _BLANK_ROWS_CHECKED:
            self.rows_left = max(0, self.rows_left - 1)

    def _is_coordinates(self, x: Array, image: Array | None) -> bool:
        narrow = 0 < x.ndim < 3 and x.shape[-1] <= _MOST_COORDINATES
        if image is None:
            return narrow and x.shape[-1] in (2, 4, 5) and x.dtype.kind in "if"
        if _size(x) == _size(image) or image.ndim < 2:
            return False
        if narrow or x.ndim < 2 or not isinstance(self._step, Flip):
            return True
        # A flip suits two sizes of one picture.
        (height, width), (image_height, image_width) = _size(x), _size(image)
        return abs(height * image_width - width * image_height) > 0.1 * width * image_height

    def _harm_to_mask(self, value: Any, columns: int) -> str | None:
        step = self._step
        blends = getattr(step, "method", "NEAREST") != "NEAREST"
        if isinstance(step, Resize) and is_pil(value) and value.mode in ("P", "1"):
            blends = False  # Pillow resizes these by the nearest pixel
        problems = []
        if blends:
            problems.append(
                "interpolation will make up classes at its edges: pass Inter.NEAREST or, to keep the image "
                'smooth, give map both columns and roles={"mask": "mask"}'
            )
        if step.draws and columns == 1:
            cure = "name both in one map's input_columns" + ("" if step.paired else ", with roles")
            problems.append(f"it gets other random draws than its image: {cure}")
        return ". Also, ".join(problems) or None

    def _warn(self, message: str) -> None:
        if message not in self._said and _warned[message] < _MOST_REPEATS:
            _warned[message] += 1
            logging.getLogger("mdpipe").warning("%s", message)
        self._said.add(message)

"""Checks of the arguments that image transforms share."""

from __future__ import annotations

import enum
import numbers
from typing import Any, TypeVar

from mdpipe._util.checks import check_int, check_number
from mdpipe.vision.utils import Inter

MAX_SIZE = 2**24
MAX_REPEATS = 4096  # each takes draws that are made for a whole chunk at once
FLOAT32_MAX = 3.4028234663852886e38

_Option = TypeVar("_Option", bound=enum.Enum)


def check_option(name: str, value: Any, kind: type[_Option]) -> _Option:
    """A member of `kind`, or of MindSpore's enum of the same name."""
    if isinstance(value, enum.Enum) and type(value).__name__ == kind.__name__:
        return kind(value.value)
    raise TypeError(f"{name} must be a member of vision.{kind.__name__}, not {value!r}")


def check_items(name: str, value: Any, *lengths: int) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or len(value) not in lengths:
        raise TypeError(
            f"{name} must be a sequence of {' or '.join(map(str, lengths))} numbers, not {value!r}"
        )
    return tuple(value)


def check_pair(name: str, value: Any, low: int = 1) -> tuple[int, int]:
    first, second = (check_int(name, each, low, MAX_SIZE) for each in check_items(name, value, 2))
    return first, second


def check_size(name: str, value: Any) -> tuple[int, int]:
    """One int for a square, or two."""
    return check_pair(name, value if isinstance(value, list | tuple) else (value, value))


def check_range(name: str, value: Any, low: float = 0, high: float = MAX_SIZE) -> tuple[float, float]:
    first, second = (check_number(name, each, low, high) for each in check_items(name, value, 2))
    if first > second:
        raise ValueError(f"{name} must be (min, max), not {value!r}")
    return first, second


def check_positive(name: str, value: Any) -> float:
    if check_number(name, value, 0, FLOAT32_MAX) == 0:
        raise ValueError(f"{name} must be above 0")
    return float(value)


def check_scale(value: Any) -> tuple[float, float]:
    low, high = check_range("scale", value)
    return low, check_positive("the upper end of scale", high)


def check_ratio(value: Any) -> tuple[float, float]:
    low, high = check_range("ratio", value)
    return check_positive("ratio", low), high


def check_degrees(value: Any) -> tuple[float, float]:
    if isinstance(value, numbers.Real):
        limit = check_number("degrees", value, 0, FLOAT32_MAX)
        return -limit, limit
    return check_range("degrees", value, -FLOAT32_MAX, FLOAT32_MAX)


def check_padding(value: Any) -> tuple[int, int, int, int]:
    """(left, top, right, bottom), from one, two or four ints."""
    sides = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(sides) not in (2, 4):
        raise ValueError(f"padding must be one, two or four ints, not {value!r}")
    left, top, right, bottom = (check_int("padding", side) for side in (sides * 2)[:4])
    return left, top, right, bottom


def check_colour(name: str, value: Any) -> tuple[int, ...]:
    parts = check_items(name, value, 3) if isinstance(value, list | tuple) else (value,) * 3
    return tuple(check_int(name, part, 0, 255) for part in parts)


def check_warp_filter(name: str, value: Any) -> str:
    method = check_option(name, value, Inter).name
    if method in ("ANTIALIAS", "PILCUBIC"):
        raise ValueError(f"{name} must be Inter.NEAREST, BILINEAR, BICUBIC or AREA, not Inter.{method}")
    return method

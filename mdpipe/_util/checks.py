"""Checks of arguments: a wrong type is a TypeError, a value out of range a ValueError."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Collection
from typing import Any

from mdpipe._util.recorded import Recorded

INT32_MAX = 2**31 - 1


def check_int(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int from {low} to {high}, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number from {low} to {high}, not {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return float(value)


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def check_callable(name: str, value: Any, awaited: bool = False) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")
    if isinstance(value, type) and issubclass(value, Recorded):
        raise TypeError(f"{name} is the class {value.__name__}; add parentheses, as in {value.__name__}(...)")
    if is_async(value) and not awaited:
        raise TypeError(
            f"{name} cannot be an async def; only a map's functions, __getitem__ and worker_init can"
        )


def check_names(name: str, value: Any) -> tuple[str, ...]:
    """One column name, or a list of distinct ones."""
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise TypeError(f"{name} must be a column name or a list of them, not {value!r}")
    if not names or not all(names):
        raise ValueError(f"{name} must not be empty or hold an empty name")
    if len(set(names)) != len(names):
        raise ValueError(f"{name} names a column twice: {list(names)}")
    return tuple(names)

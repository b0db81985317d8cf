"""Looking inside modules and functions without running any of their code."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any


def namespace(value: object) -> dict[str, Any]:
    """Not `vars`, which makes a lazy module load."""
    scope: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return scope


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of every function and class that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def cell_values(function: types.FunctionType) -> dict[int, Any]:
    """The variables of a closure, by their place in it."""
    values = {}
    for number, cell in enumerate(function.__closure__ or ()):
        try:
            values[number] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    return values


def spec_from_later_finders(finder: Any, name: str, path: Any, target: Any) -> ModuleSpec | None:
    """What the finders after this one give. Asking earlier ones would loop if they pass on to others too."""
    finders = sys.meta_path
    later = finders[finders.index(finder) + 1 :] if finder in finders else finders
    specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)

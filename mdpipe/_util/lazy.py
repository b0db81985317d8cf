"""Public names that load on first use, so that a process imports only what its pipeline needs."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def exports(
    scope: dict[str, Any], homes: dict[str, str], modules: tuple[str, ...] = ()
) -> Callable[[str], Any]:
    """A package's `__getattr__`. `homes` gives the names of each of its modules, between spaces.

    `modules` are public themselves.
    """
    package = scope["__name__"]
    home_of = {name: home for home, names in homes.items() for name in names.split()}
    home_of |= dict(zip(modules, modules))
    scope["__all__"] = sorted(home_of)
    scope["__dir__"] = lambda: scope["__all__"]

    def load(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{home_of[name]}")
        scope[name] = module if name == home_of[name] else getattr(module, name)
        return scope[name]

    return load

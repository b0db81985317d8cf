"""Finding the objects that a user's function or dataset holds, in the same order in every process."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, islice
from typing import Any

import numpy as np

from mdpipe._util.introspect import cell_values, namespace, nested_code

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 256  # of one container: a long one is data
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
_SKIPPED_PACKAGES = sys.stdlib_module_names | {"mdpipe", "numpy", "torch"}  # large, with global generators
_SLICE_ITEMS, _SLICE_DEPTH, _SLICE_OBJECTS = 1024, 12, 1 << 20


def _names(function: types.FunctionType) -> list[str]:
    return [name for code in nested_code(function.__code__) for name in code.co_names]


def _captured(function: types.FunctionType) -> list[Any]:
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [*cell_values(function).values(), *defaults]


def _is_library(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(top), "__file__", None) or ""
    return top == "mdpipe" or top in sys.stdlib_module_names or "-packages" in path


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        names = [] if value.__module__ != "__main__" and _is_library(value.__module__) else _names(value)
        found = [value.__globals__[name] for name in names if name in value.__globals__]
        modules = [m for m in found if isinstance(m, types.ModuleType) and not _is_library(m.__name__)]
        return [*_captured(value), *found, *(vars(module).get(name) for module in modules for name in names)]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if type(value) in (dict, list, tuple):
        items = value.values() if isinstance(value, dict) else value
        return items if len(value) <= _MAX_ITEMS else ()
    if isinstance(value, type):
        own = [
            cls for cls in value.__mro__ if cls.__module__ == "__main__" or not _is_library(cls.__module__)
        ]
        return [member for cls in own for member in vars(cls).values()]
    if isinstance(value, types.ModuleType):
        return ()
    members = list(value.values()) if isinstance(value, dict) and len(value) <= _MAX_ITEMS else []
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) or "__dict__" in vars(cls) else ():
            if name == "__dict__" or isinstance(slot, types.MemberDescriptorType):
                try:
                    member = slot.__get__(value)
                except (AttributeError, TypeError):
                    continue
                members += list(member.values()) if name == "__dict__" else [member]
    return [*members, type(value)]


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """The nearest objects that some callables hold, outside libraries' code and long containers.

    A generator's place in this order is part of its seed, so saved states depend on the order and limits.
    """
    queue, seen = deque(roots), dict[int, Any]()
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if id(value) not in seen and not issubclass(type(value), (*_ATOMS, np.ndarray)):
            seen[id(value)] = value
            yield value
            queue.extend(_children(value))


def _is_skipped(module: Any) -> bool:
    return type(module) is str and module.partition(".")[0] in _SKIPPED_PACKAGES


def _module_globals(module: Any) -> dict[str, Any]:
    scope = namespace(module)
    return {} if _is_skipped(scope.get("__name__")) else scope


def _function_members(function: types.FunctionType) -> list[Any]:
    scope = function.__globals__
    names = [] if _is_skipped(scope.get("__name__")) else list(dict.fromkeys(_names(function)))
    found, modules = [scope[name] for name in names if name in scope], set()
    captured = _captured(function)
    for values in (captured, found):
        for value in values:  # `found` grows, which follows `package.module.name`
            if issubclass(type(value), types.ModuleType) and id(value) not in modules:
                modules.add(id(value))
                inner = _module_globals(value)
                found += [inner[name] for name in names if name in inner]
    return [*captured, *found, *vars(function).values()]


class _Search:
    """A breadth-first search for instances of some classes, with no limit on its size."""

    def __init__(self, wanted: tuple[type, ...]) -> None:
        self._wanted = wanted
        self._openers: dict[int, Callable[[Any], Iterable[Any]] | None] = {}

    def run(self, root: Any) -> Iterator[Any]:
        queue, seen, openers = deque([root]), dict[int, Any](), self._openers
        while queue:
            value = queue.popleft()
            kind = type(value)
            if id(kind) not in openers:
                openers[id(kind)] = self._opener(kind)
            if (opener := openers[id(kind)]) is None or id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(kind, self._wanted):
                yield value
            else:
                queue.extend(opener(value))

    def _opener(self, kind: type) -> Callable[[Any], Iterable[Any]] | None:
        """How to list what an object of this class holds, without running any of the class's code."""
        if issubclass(kind, _ATOMS):
            return None
        if kind is types.FunctionType:
            return _function_members
        if kind is types.MethodType or kind is types.BuiltinMethodType:
            return lambda method: [method.__self__, getattr(method, "__func__", None)]
        if issubclass(kind, types.ModuleType):
            return self._module_members
        if issubclass(kind, type):
            return lambda cls: [
                member for base in cls.__mro__ if not _is_skipped(vars(base).get("__module__", "builtins"))
                for member in vars(base).values()
            ]  # fmt: skip
        if issubclass(kind, np.ndarray):
            return lambda array: self._items(np.asarray(array).ravel()) if array.dtype.kind == "O" else ()
        base: Any = next((each for each in (dict, list, tuple, deque) if issubclass(kind, each)), None)
        slots = [
            (name, slot)
            for cls in kind.__mro__
            for name, slot in vars(cls).items()
            if type(slot) is types.MemberDescriptorType
            or (name == "__dict__" and type(slot) is types.GetSetDescriptorType)
        ]

        def members(value: Any) -> Iterator[Any]:
            if base is not None:
                yield from self._items(dict.values(value) if base is dict else list(base.__iter__(value)))
            for name, slot in slots:
                try:
                    member = slot.__get__(value)
                except (AttributeError, TypeError):
                    continue
                yield from list(member.values()) if name == "__dict__" else [member]
            yield kind

        return members

    def _module_members(self, module: Any) -> list[Any]:
        scope = _module_globals(module)
        if scope.get("__name__") == "__main__":  # a worker has another main module than the trainer
            return []
        return [value for value in list(scope.values()) if issubclass(type(value), self._wanted)]

    def _items(self, items: Any) -> Iterator[Any]:
        if len(items) <= _MAX_ITEMS:
            yield from items
            return
        rest = iter(items)
        while part := list(islice(rest, _SLICE_ITEMS)):
            yield from self._without_data(part)

    def _without_data(self, items: list[Any]) -> list[Any]:
        """The items that must be searched one by one, or just their classes if they hold nothing but data.

        Checking a slice of records in bulk is ten times as fast as searching each.
        """
        level, classes = items, dict[int, type]()
        for _ in range(_SLICE_DEPTH):
            kinds = set(map(type, level))
            if len(level) > _SLICE_OBJECTS or any(issubclass(k, (*self._wanted, *_CODE)) for k in kinds):
                break
            if metaclasses := {kind for kind in kinds if issubclass(kind, type)}:
                found = list(compress(level, map(metaclasses.__contains__, map(type, level))))
                classes.update(zip(map(id, found), found))
                level = list(compress(level, map((kinds - metaclasses).__contains__, map(type, level))))
            if not (level := gc.get_referents(*level)):
                return sorted(classes.values(), key=lambda cls: cls.__qualname__)
        return items


def instances_within(root: Any, wanted: tuple[type, ...]) -> list[Any]:
    """The instances that `root` holds at any depth, or that its code names, also in installed packages."""
    return list(_Search(wanted).run(root))

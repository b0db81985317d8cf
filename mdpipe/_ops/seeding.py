"""Seeding every generator that a user's function might draw from, before each call."""

from __future__ import annotations

import dis
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mdpipe._ops.draws import combine

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 256  # of one container: a long one is data
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
_PURE_MODULES = {"math", "numpy", "operator", "time"}
_PURE_BUILTINS = set(
    "abs all any bool bytes dict divmod enumerate float int isinstance len list max min ord pow range "  # noqa: SIM905
    "reversed round set sorted str sum tuple zip".split()
)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _names(function: types.FunctionType) -> list[str]:
    return [name for code in _codes(function.__code__) for name in code.co_names]


def _captured(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()


def _is_library(module: str | None) -> bool:
    """Libraries keep their generators on instances, so their code is not searched."""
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
    """The objects that some callables hold, nearest first, in an order that is the same in every process."""
    queue, seen = deque(roots), dict[int, Any]()
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if id(value) not in seen and not issubclass(type(value), (*_ATOMS, np.ndarray)):
            seen[id(value)] = value
            yield value
            queue.extend(_children(value))


def _is_inert(value: Any, seen: set[int]) -> bool:
    """True only if using the value surely draws from no generator, given arguments that are plain data."""
    if isinstance(value, (*_ATOMS, np.ufunc)) or id(value) in seen:
        return True
    seen.add(id(value))
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    if isinstance(value, types.ModuleType):
        return value.__name__ in _PURE_MODULES
    if type(value) in (tuple, list):
        return len(value) <= _MAX_ITEMS and all(_is_inert(item, seen) for item in value)
    if isinstance(value, type | types.BuiltinFunctionType):
        return (value.__module__ or "") == "math" or (isinstance(value, type) and issubclass(value, _ATOMS))
    if not isinstance(value, types.FunctionType):
        members = {**vars(type(value)), **getattr(value, "__dict__", {})}
        plain = type(value).__bases__ == (object,) and not _is_library(type(value).__module__)
        skipped = ("__init__", "__dict__", "__weakref__", "__annotations__", "__slotnames__")
        return plain and all(
            _is_inert(member, seen) for name, member in members.items() if name not in skipped
        )
    if any("rand" in name or name.startswith("__") for name in _names(value)):
        return False
    for step in (step for code in _codes(value.__code__) for step in dis.get_instructions(code)):
        if step.opname in ("IMPORT_NAME", "STORE_GLOBAL", "LOAD_NAME"):
            return False
        if step.opname == "LOAD_GLOBAL":
            scope = value.__globals__
            if not (
                _is_inert(scope[step.argval], seen) if step.argval in scope else step.argval in _PURE_BUILTINS
            ):
                return False
    return all(_is_inert(item, seen) for item in _captured(value))


def _seed_bits(bits: np.random.BitGenerator, key: int) -> None:
    bits.state = type(bits)(key).state


class Seeder:
    """Seeding costs about 8 µs a row, so it is left out for functions that provably never draw."""

    def __init__(self, functions: Iterable[Any]) -> None:
        functions = list(functions)
        self.inert = all(_is_inert(function, set()) for function in functions)
        shared = (random._inst, np.random.mtrand._rand)
        torch = sys.modules.get("torch")
        kinds = (
            random.Random,
            np.random.Generator,
            np.random.RandomState,
            *([torch.Generator] if torch else []),
        )
        self._held = [
            value
            for value in reachable(functions)
            if issubclass(type(value), kinds) and not any(value is each for each in shared)
        ]

    def seed(self, key: int) -> None:
        random.seed(key)
        np.random.seed(key >> 32)
        if (torch := sys.modules.get("torch")) is not None:
            torch.default_generator.manual_seed(combine(key))
        if self._held:
            self.seed_held(key)

    def seed_held(self, key: int) -> None:
        for number, held in enumerate(self._held):
            own = combine(key, number)
            if isinstance(held, random.Random):
                held.seed(own)
            elif isinstance(held, np.random.Generator):
                _seed_bits(held.bit_generator, own)
            elif isinstance(held, np.random.RandomState):
                held.seed(own >> 32)
            else:
                held.manual_seed(own)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """For running ops in the trainer's own process."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch is not None:
            torch.set_rng_state(states[2])

"""A hash of functions and of all that they hold, which is the same in every process.

The user's code counts by its bytecode, and by the globals, closures and classes that it names. An installed
library counts by its files. Any other object counts by what pickle would save of it. Where in doubt, the hash
changes: that costs some recomputing, and the other mistake would cost wrong rows.
"""

from __future__ import annotations

import copyreg
import dis
import functools
import hashlib
import importlib
import importlib.util
import logging
import marshal
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from mdpipe._util.introspect import cell_values, namespace, nested_code

_ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_PIECE_BYTES = 16 << 20
# Their state changes no row: locks and loggers have none that matters, and drawing is refused.
_STATELESS = (
    *(type(threading.Lock()), type(threading.RLock()), logging.Logger, logging.Handler),
    *(random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
)
# What Python and its decorators put in a class or a module by themselves, some of it only on first use.
_BOOKKEEPING = frozenset(
    """__module__ __qualname__ __doc__ __dict__ __weakref__ __slotnames__ __firstlineno__
    __static_attributes__ __annotations__ __annotate__ __annotate_func__ __annotations_cache__ __orig_bases__
    __parameters__ __type_params__ __abstractmethods__ _abc_impl __dataclass_fields__ __dataclass_params__
    __slots__ __builtins__ __cached__ __file__ __loader__ __spec__ __path__ __package__ __warningregistry__
    """.split()  # noqa: SIM905
)
_LOOKS_UP_BY_NAME = frozenset({"getattr", "globals", "vars", "eval", "exec", "__dict__"})

Describers = Mapping[type, Callable[[Any], Any]]


class CannotFingerprint(Exception):
    """Its text names the object."""


def _origin(module: str) -> str | None:
    """Its file. A package that is not imported yet is not imported for this."""
    if (loaded := sys.modules.get(module)) is not None:
        scope = namespace(loaded)
        path = scope.get("__file__") or next(iter(scope.get("__path__") or ()), None)
        return path if isinstance(path, str) else None
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return None
    return None if spec is None else spec.origin or next(iter(spec.submodule_search_locations or ()), None)


def _is_library(module: Any) -> bool:
    if not isinstance(module, str) or module == "__main__":
        return False
    top, path = module.partition(".")[0], _origin(module) or ""
    if top in sys.stdlib_module_names:  # the user's own module may have such a name
        return not os.path.isabs(path) or path.startswith(os.path.dirname(os.__file__))
    return top == "mdpipe" or "-packages" in (path or _origin(top) or "")


def _stamp(path: str | None) -> tuple[int, int] | None:
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def library_version(module: str) -> Any:
    """Installing another version rewrites the package's first file."""
    top = module.partition(".")[0]
    return None if top in sys.stdlib_module_names else _stamp(_origin(top))


def _imports(code: types.CodeType, package: str | None) -> Iterable[str]:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            name = importlib.util.resolve_name("." * steps[at - 2].argval + step.argval, package)
            yield from (name, *(f"{name}.{member}" for member in steps[at - 1].argval or ()))


class Fingerprinter:
    """`describers` say what counts of some classes' instances. `on_text` sees the strings that it meets."""

    def __init__(self, describers: Describers, on_text: Callable[[Iterable[str]], None]) -> None:
        self._describers = describers
        self._on_text = on_text
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._depths: dict[int, int] = {}  # of the objects that are being hashed

    def of(self, value: Any) -> bytes:
        try:
            return self._hash((sys.version, value))
        except RecursionError:
            raise CannotFingerprint("objects that are nested too deeply") from None

    def _hash(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _ATOMS:
            if kind is str:
                self._on_text([value])
            return hashlib.sha256(marshal.dumps(value, 2)).digest()
        if (known := self._known.get(id(value))) is not None:
            return known[1]
        if id(value) in self._depths:
            return (len(self._depths) - self._depths[id(value)]).to_bytes(32, "little")
        self._depths[id(value)] = len(self._depths)
        try:
            found = hashlib.sha256()
            for part in self._parts(value, kind):
                found.update(len(part).to_bytes(8, "little"))
                found.update(part)
        except (CannotFingerprint, RecursionError):
            raise
        except Exception as error:
            raise CannotFingerprint(f"a {kind.__module__}.{kind.__qualname__} ({error!s:.200})") from None
        finally:
            del self._depths[id(value)]
        self._known[id(value)] = value, found.digest()
        return found.digest()

    def _parts(self, value: Any, kind: type) -> Iterable[Any]:
        if kind is list or kind is tuple:
            if (kinds := set(map(type, value))) <= _ATOMS:
                if str in kinds:
                    self._on_text(each for each in value if type(each) is str)
                return b"atoms", marshal.dumps(value, 2)
            return kind.__name__.encode(), *map(self._hash, value)
        if kind is set or kind is frozenset:
            return kind.__name__.encode(), *sorted(map(self._hash, value))
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value)
        return b"described", self._hash(self._described(value, kind))

    def _array(self, array: Any) -> Iterable[Any]:
        yield self._hash(("array", repr(array.dtype), array.shape))
        if array.dtype.hasobject:
            yield self._hash(array.tolist())
        elif array.nbytes:
            if array.dtype.kind == "U" and os.path.isfile(array.flat[0]):
                self._on_text(map(str, array.flat))
            array = np.atleast_1d(array)
            step = max(1, _PIECE_BYTES * len(array) // array.nbytes)
            for start in range(0, len(array), step):
                yield np.ascontiguousarray(array[start : start + step]).reshape(-1).view(np.uint8).data

    def _described(self, value: Any, kind: type) -> Any:
        """Other values that say what this one is."""
        for base in kind.__mro__:
            if base in self._describers:
                return base.__name__, self._describers[base](value)
        if kind is dict or kind is types.MappingProxyType:
            return "dict", list(value), list(value.values())
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CodeType:
            fields = "code", "exceptiontable", "consts", "names", "varnames", "freevars", "cellvars"
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            return "code", counts, [getattr(value, f"co_{name}", None) for name in fields]
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value, None, set())
        if issubclass(kind, _STATELESS) or any(value is each for each in (sys.stdout, sys.stderr)):
            return "stateless"
        if kind is types.MethodType:
            return "method", value.__func__, value.__self__
        if kind is property:
            return "property", value.fget, value.fset, value.fdel
        if kind is staticmethod or kind is classmethod or kind is functools._lru_cache_wrapper:
            return kind.__name__, value.__wrapped__
        if kind is functools.cached_property:
            return kind.__name__, value.func
        if kind is weakref.ReferenceType:
            return "reference", value()
        if kind is memoryview:
            return "memoryview", np.asarray(value)
        if issubclass(kind, os.PathLike) and kind.__module__.startswith("pathlib"):
            return "path", os.fspath(value)
        torch: Any = sys.modules.get("torch")
        if torch is not None and issubclass(kind, torch.Generator):
            return "stateless"
        if torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
            data = value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return kind, str(value.dtype), tuple(value.shape), str(value.device), data, vars(value)
        return self._reduced(value, kind)

    @staticmethod
    def _reduced(value: Any, kind: Any) -> Any:
        reduce = copyreg.dispatch_table.get(kind)
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # a global, such as a function written in C
            module = getattr(value, "__module__", None) or kind.__module__
            if _is_library(module):
                return "global", module, reduced, library_version(module), getattr(value, "__wrapped__", None)
            return "global", reduced, kind, _stamp(_origin(module)), getattr(value, "__dict__", None)
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if issubclass(kind, set | frozenset):
            arguments = frozenset(value)
        return "object", kind, make, arguments, state, items and list(items), pairs and list(pairs)

    def _function(self, function: types.FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        held = cell_values(function), function.__defaults__, function.__kwdefaults__
        attributes = {name: value for name, value in vars(function).items() if name not in _BOOKKEEPING}
        if _is_library(module := scope.get("__name__", "__main__")):
            version = library_version(module), _stamp(code.co_filename)
            # A decorator's wrapper holds the user's function. Others hold only the library's own objects.
            held = held if "<locals>" in getattr(code, "co_qualname", "<locals>") else None  # type: ignore[assignment]
            return "function", module, code.co_name, code.co_firstlineno, version, held, attributes
        codes = list(nested_code(code))
        names = sorted({name for each in codes for name in each.co_names})
        members = None if _LOOKS_UP_BY_NAME.intersection(names) else names
        if {"globals", "eval", "exec"}.intersection(names):
            names = sorted(scope.keys() - _BOOKKEEPING)
        named = {name: self._member(scope[name], members, set()) for name in names if name in scope}
        modules = {name for each in codes for name in _imports(each, scope.get("__package__"))}
        imported = [self._imported(name, members) for name in sorted(modules)]
        variables = None
        if "environ" in names or "getenv" in names:
            texts = [each for part in codes for each in part.co_consts if type(each) is str]
            variables = [os.environ[name] for name in texts if name.isidentifier() and name in os.environ]
        return "function", code, held, attributes, named, imported, variables

    def _imported(self, name: str, members: list[str] | None) -> Any:
        if _is_library(top := name.partition(".")[0]):
            return top, library_version(top)
        try:
            return self._module(importlib.import_module(name), members, set())
        except ImportError:  # optional, or the name of a member
            return None

    def _member(self, value: Any, names: list[str] | None, seen: set[int]) -> Any:
        return self._module(value, names, seen) if issubclass(type(value), types.ModuleType) else value

    def _module(self, module: Any, names: list[str] | None, seen: set[int]) -> Any:
        """Of the user's own, the members with these names, or all."""
        scope = namespace(module)
        if _is_library(name := scope.get("__name__", "")):
            return "module", name, library_version(name)
        if id(module) in seen:
            return "module", name
        seen.add(id(module))
        wanted = sorted(scope.keys() - _BOOKKEEPING) if names is None or "__getattr__" in scope else names
        return "module", {each: self._member(scope[each], names, seen) for each in wanted if each in scope}

    def _class(self, cls: type) -> Any:
        module = getattr(cls, "__module__", None)
        if _is_library(module) and not _is_made_for_user(cls):
            assert module is not None
            return "class", module, cls.__qualname__, library_version(module), _stamp(_origin(module))
        members = {name: value for name, value in sorted(vars(cls).items()) if name not in _BOOKKEEPING}
        path = _origin(module or "") or ".py"
        return "class", cls.__name__, cls.__bases__, members, None if path.endswith(".py") else _stamp(path)


def _is_made_for_user(cls: type) -> bool:
    """`type(...)` and `make_dataclass` may give a class the name of a module that it is not in."""
    return cls.__module__ in ("types", "abc") and not hasattr(sys.modules[cls.__module__], cls.__name__)

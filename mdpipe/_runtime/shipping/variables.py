"""Describing a module's variables and class attributes, so that two processes can compare them.

The trainer describes every module that it has imported, and the template each one that it imports.
"""

from __future__ import annotations

import enum
import functools
import importlib
import io
import os
import sys
import threading
import types
import typing
import weakref
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from mdpipe._runtime.shipping import pickling
from mdpipe._util.introspect import cell_values, namespace

# The private variables and the objects of these describe one process: its threads, devices, connections
# and caches. Only their public plain values, and the code that others have put there, are settings.
FRAMEWORKS = sys.stdlib_module_names | frozenset(
    """
    numpy scipy pandas pyarrow polars sklearn sympy mpmath networkx matplotlib numba llvmlite cv2 cupy
    torch torchgen torchvision torchaudio torchdata torchmetrics triton jax jaxlib tensorflow keras mindspore
    transformers datasets tokenizers huggingface_hub accelerate deepspeed lightning lightning_fabric
    pytorch_lightning wandb tensorboard pynvml psutil tqdm rich pygments jinja2 regex yaml pydantic
    fsspec filelock requests urllib3 httpx httpcore httpx2 httpcore2 h11 idna truststore aiohttp anyio
    boto3 botocore grpc google safetensors lightning_utilities
    packaging setuptools pkg_resources typing_extensions attr six dateutil pytz
    """.split()  # noqa: SIM905
)
# These run or watch the process itself, so nothing of theirs is copied.
MACHINERY = frozenset(
    """
    __main__ __mp_main__ mdpipe sys importlib threading multiprocessing concurrent asyncio signal logging
    warnings linecache traceback pdb bdb site pickle copyreg cloudpickle dill multiprocess threadpoolctl ray
    pytest _pytest pluggy py hypothesis xdist execnet pytest_timeout coverage debugpy getpass _distutils_hack
    IPython ipykernel jupyter_client jupyter_core traitlets tornado zmq prompt_toolkit jedi parso comm
    """.split()  # noqa: SIM905
)
MAX_VALUE_BYTES = 64 << 20

_MAX_CHECKED_BYTES = 1 << 30
_MAX_DEPTH = 4  # of containers and objects that are compared part by part, because a part cannot be pickled
_MAX_PARTS = 1024
_PLAIN = frozenset({type(None), bool, int, float, str})
_NOT_SINGLETONS = _PLAIN | {
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    type,
    tuple,
    frozenset,
    bytes,
    functools.partial,
}
_NEVER_SETTINGS = (
    threading.Thread, threading.local, weakref.ref, weakref.WeakSet, weakref.WeakKeyDictionary,
    weakref.WeakValueDictionary, weakref.finalize, types.GetSetDescriptorType, types.MemberDescriptorType,
)  # fmt: skip
_WRAPPERS = (types.FunctionType, staticmethod, classmethod, property)
_DEFAULTS = ("__defaults__", "__kwdefaults__")


class Named(NamedTuple):
    """A value that every process finds by importing it. Only the module that defines it gives `members`."""

    module: str
    path: str
    members: dict[Any, Any] | None = None
    line: int = 0  # a function's first line, also only from that module

    @property
    def place(self) -> tuple[str, str]:
        return self.module, self.path


class Pickled(NamedTuple):
    key: bytes  # equal for equal values, in most cases
    payload: bytes
    identity: int  # its id in the process that described it


class Unpicklable(NamedTuple):
    key: str
    reason: str
    members: dict[Any, Any] | None = None


def package_of(name: str) -> str:
    return name.partition(".")[0]


def _is_users(module: str) -> bool:
    return package_of(module) not in FRAMEWORKS and package_of(module) not in MACHINERY


def is_importable(module: Any) -> bool:
    """Importing one whose body is still running would run that body again."""
    if not issubclass(type(module), types.ModuleType):
        return False
    scope = namespace(module)
    spec = scope.get("__spec__")
    return (
        spec is not None
        and scope.get("__name__") not in ("__main__", "__mp_main__")
        and not getattr(spec, "_initializing", False)
    )


def _follow(value: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        value = getattr(value, "__dict__", {}).get(name)
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
    return value


def find(module: str, path: str) -> Any:
    home = sys.modules.get(module) or importlib.import_module(module)
    if (value := _follow(home, path)) is None:
        raise AttributeError(f"a fresh import of {module} has no {path}")
    return value


def _new_function(code: types.CodeType, module: str, name: str, cells: int) -> Any:
    closure = tuple(types.CellType() for _ in range(cells))
    return types.FunctionType(code, namespace(find(module, "")), name, None, closure)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for number, value in cells.items():
        function.__closure__[number].cell_contents = value


def members_of(value: Any) -> dict[Any, Any]:
    """The variables of a class, a function, a dict, a list or a plain object."""
    kind = type(value)
    if kind is dict or kind is list:
        return dict(value) if kind is dict else dict(enumerate(value))
    if kind is types.FunctionType:
        return {**{name: getattr(value, name) for name in _DEFAULTS if getattr(value, name)}, **vars(value)}
    return dict(namespace(value) if issubclass(kind, types.ModuleType) else vars(value))


class TooLarge(Exception):
    pass


class Checksum:
    """A file that keeps what is written only while that is at most `kept_bytes`."""

    def __init__(self, kept_bytes: int = 0, max_bytes: float = float("inf")) -> None:
        self.parts: list[bytes] = []
        self.size = self.crc = 0
        self._kept_bytes, self._max_bytes = kept_bytes, max_bytes

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)
        self.size += view.nbytes
        if self.size > self._max_bytes:
            raise TooLarge
        self.crc = zlib.crc32(view, self.crc)
        if self.size <= self._kept_bytes:
            self.parts.append(bytes(view))


class _VariablePickler(pickling.ShippingPickler):
    """With `for_key`, a class that cannot be imported is only named: cloudpickle gives it a random id."""

    def __init__(self, file: Checksum, describer: Describer, for_key: bool) -> None:
        super().__init__(file)
        self.loadable = True
        self._describer = describer
        self._for_key = for_key

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is find or value is getattr:
            return NotImplemented
        if (name := self._describer.name_of(value)) is not None:
            _, path = name
            return NotImplemented if issubclass(kind, type) and path == value.__qualname__ else (find, name)
        if kind is types.FunctionType and (module := self._describer.home_of(value)) is not None:
            names = *_DEFAULTS, "__qualname__", "__module__", "__dict__"
            state = {name: getattr(value, name) for name in names}, cell_values(value)
            arguments = value.__code__, module, value.__name__, len(value.__closure__ or ())
            return _new_function, arguments, state, None, None, _fill_function
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            raise TypeError("it holds an open file")
        if (
            kind.__module__.startswith("torch")
            and getattr(getattr(value, "device", 0), "type", "cpu") != "cpu"
        ):
            raise TypeError("it holds a tensor on a device")
        if self._for_key and (issubclass(kind, type) or kind is typing.TypeVar):
            self.loadable = False
            return str, (f"{value.__module__}.{value.__name__}",)
        return super().reducer_override(value)


class Describer:
    """Gives for each variable its plain value, or a `Named`, `Pickled` or `Unpicklable`."""

    def __init__(self) -> None:
        self._homes: dict[int, str] = {}  # by the id of a module's namespace
        self._framework_ids: set[int] = set()  # the ids of the frameworks' namespaces
        # The frameworks' objects, such as os.environ: by id, the name and the object, which keeps its id.
        self._singletons: dict[int, tuple[tuple[str, str], Any]] = {}
        self._known: set[str] = set()

    def survey(self) -> dict[str, Any]:
        """Look at the modules that are new since the last call. Returns those that may hold settings."""
        found = {}
        for name, module in sys.modules.copy().items():
            if name in self._known or not is_importable(module):
                continue
            self._known.add(name)
            scope, package = namespace(module), package_of(name)
            if scope.get("__name__") == name or id(scope) not in self._homes:
                self._homes[id(scope)] = name
            private = name[0] == "_" or "._" in name
            if package in FRAMEWORKS or package in MACHINERY:
                self._framework_ids.add(id(scope))
                if not private or name == "__future__":
                    self._add_singletons(name, scope)
            if package not in MACHINERY and not (private and package in FRAMEWORKS):
                found[name] = module
        return found

    def _add_singletons(self, module: str, scope: dict[str, Any]) -> None:
        """Objects that the module has only imported are left out, or a worker would import it to get one."""
        package, stdlib = package_of(module), sys.stdlib_module_names
        for name, value in scope.copy().items():
            kind = type(value)
            if kind in _NOT_SINGLETONS or str(name)[:2] in ("_", "__"):
                continue
            origin = package_of(str(kind.__module__))
            if origin == package or kind in (dict, list, set, object) or {origin, package} <= stdlib:
                self._singletons.setdefault(id(value), ((module, name), value))

    def home_of(self, function: types.FunctionType) -> str | None:
        return self._homes.get(id(function.__globals__))

    def name_of(self, value: Any) -> tuple[str, str] | None:
        kind = type(value)
        if kind is types.FunctionType:
            module, path = self.home_of(value), value.__qualname__
            renamed = value.__code__.co_name != value.__name__ or "__wrapped__" in value.__dict__
            if renamed and (id(value.__globals__) not in self._framework_ids or value.__module__ != module):
                return None  # a wrapper has the name of what it replaced
        elif issubclass(kind, type):
            module, path = getattr(value, "__module__", None), value.__qualname__
        elif issubclass(kind, types.ModuleType):
            home = self._homes.get(id(namespace(value)))
            return None if home is None else (home, "")
        elif kind is types.BuiltinFunctionType and type(value.__self__) is types.ModuleType:
            # Even where it has been replaced: the template finds it before it replaces it too.
            return (value.__module__, value.__name__) if value.__module__ in sys.stdlib_module_names else None
        else:
            name, _ = self._singletons.get(id(value), (None, None))
            return name
        if module is None or module not in self._known or _follow(sys.modules.get(module), path) is not value:
            return None
        return module, path

    def module(self, name: str, module: Any) -> dict[Any, Any]:
        if package_of(name) in FRAMEWORKS:
            return self._public(name, namespace(module).copy(), classes=True)
        return self._members(namespace(module).copy().items(), name, "", 0)

    def _public(self, module: str, scope: dict[str, Any], classes: bool) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        framework_ids, function = self._framework_ids, types.FunctionType
        for name, value in scope.items():
            kind = type(value)
            if kind is function:
                home = value.__globals__  # generated code, such as a dataclass's, has no module
                if id(home) not in framework_ids and (
                    id(home) in self._homes or home.get("__name__") == "__main__"
                ):
                    found[name] = self.value(value)
            elif type(name) is not str or name[:1] == "_":
                continue
            elif kind in _PLAIN:
                found[name] = value
            elif kind is functools.partial or (kind is tuple and _PLAIN.issuperset(map(type, value))):
                found[name] = self.value(value)
            elif classes and issubclass(kind, type):
                origin = str(vars(value).get("__module__"))
                if origin == module and (members := self._public(module, vars(value).copy(), False)):
                    found[name] = Named(module, name, members)
                elif origin == "__main__" or (origin in self._known and _is_users(origin)):
                    found[name] = self.value(value)
        return found

    def _members(
        self, items: Iterable[tuple[Any, Any]], module: str, prefix: str, depth: int
    ) -> dict[Any, Any]:
        found = {}
        for name, value in items:
            kind = type(value)
            if type(name) is not str or name == "_abc_impl":
                continue
            if name[:2] == "__" == name[-2:] and kind not in _WRAPPERS and name not in _DEFAULTS:
                continue
            if kind in _PLAIN:
                found[name] = value
            elif name[:10] != "__annotate" and not issubclass(kind, _NEVER_SETTINGS):
                described = self.value(value, depth)
                if type(described) is Named and described.place == (module, prefix + name):
                    described = self._defined_here(value, described, depth)
                found[name] = described
        return found

    def _defined_here(self, value: Any, named: Named, depth: int) -> Named:
        if not issubclass(type(value), type | types.FunctionType) or issubclass(type(value), enum.EnumMeta):
            return named
        members = self._members(members_of(value).items(), named.module, named.path + ".", depth)
        line = value.__code__.co_firstlineno if type(value) is types.FunctionType else 0
        return Named(named.module, named.path, members or None, line)

    def value(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if (name := self.name_of(value)) is not None:
            return Named(*name)
        label = f"{kind.__module__}.{kind.__qualname__}"
        try:
            key, loadable = self._dump(value, for_key=True)
            if key.size > MAX_VALUE_BYTES:
                label += f" {key.size} {key.crc}"
                raise TooLarge
            data = b"".join(key.parts)
            payload = key if loadable else self._dump(value, for_key=False)[0]
            if payload.size > MAX_VALUE_BYTES:
                raise TooLarge
            return Pickled(data, data if loadable else b"".join(payload.parts), id(value))
        except TooLarge:
            return Unpicklable(label, f"it is larger than {MAX_VALUE_BYTES >> 20} MiB")
        except Exception as error:
            if issubclass(kind, io.IOBase) and isinstance(
                path := getattr(value, "name", 0), str | os.PathLike
            ):
                label += f" {path}"
            return Unpicklable(label, f"it cannot be pickled: {error}", self._parts(value, depth))

    def _dump(self, value: Any, for_key: bool) -> tuple[Checksum, bool]:
        file = Checksum(MAX_VALUE_BYTES, _MAX_CHECKED_BYTES)
        pickler = _VariablePickler(file, self, for_key)
        pickler.dump(value)
        return file, pickler.loadable

    def _parts(self, value: Any, depth: int) -> dict[Any, Any] | None:
        if depth == _MAX_DEPTH or not (type(value) in (dict, list) or is_plain_object(value)):
            return None
        members = members_of(value)
        if len(members) > _MAX_PARTS or not all(type(name) in _PLAIN for name in members):
            return None
        return {
            name: self.value(each, depth + 1)
            for name, each in members.items()
            if not issubclass(type(each), _NEVER_SETTINGS)
        }


def is_plain_object(value: Any) -> bool:
    """An instance of a class of the user's, or a namespace, whose `__dict__` can be changed in place."""
    kind = type(value)
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    if kind.__module__ != "__main__" and not _is_users(str(kind.__module__)):
        return False
    return bool(kind.__dictoffset__) and not issubclass(kind, (type, enum.Enum, types.ModuleType))

"""Taking the trainer's snapshot: what a fresh template needs to become like it."""

from __future__ import annotations

import importlib.machinery
import logging
import os
import pickle
import stat
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

from mdpipe._runtime.children import import_paths, working_folder
from mdpipe._runtime.shipping import switches, variables
from mdpipe._runtime.shipping.state import ModuleFile, Snapshot, stamp_of
from mdpipe._util.introspect import cell_values, namespace, nested_code

_CLOCK_SLACK_S = 2.0  # a process's start is known only to the second
_first_seen: dict[str, tuple[Any, ModuleFile]] = {}  # by module, with its spec


def _loaded_code(module: Any, path: str) -> Iterator[types.CodeType]:
    """The code of the module's functions and methods, also behind decorators."""
    scope = namespace(module)
    pending, seen = list(scope.values()), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind is types.FunctionType:
            if value.__code__.co_filename == path:
                yield value.__code__
            pending += cell_values(value).values()
        elif issubclass(kind, type) and vars(value).get("__module__") == scope.get("__name__"):
            pending += vars(value).values()
        elif kind is property:
            pending += [value.fget, value.fset]
        elif kind.__module__ in ("builtins", "functools"):
            pending += [getattr(value, name, None) for name in ("__wrapped__", "func")]


def _holds_loaded_code(module: Any, path: str) -> bool:
    """A changed variable or default argument does not count: the trainer's value is taken over."""
    try:
        with open(path, "rb") as file:
            written = set(nested_code(compile(file.read(), path, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return False
    return written.issuperset(_loaded_code(module, path))


def _source(name: str, module: Any, started_s: float) -> ModuleFile | None:
    spec = namespace(module)["__spec__"]
    path = getattr(spec, "origin", None)
    if not isinstance(path, str) or not path.endswith(".py") or spec.name != name:
        return None
    if _first_seen.get(name, (None,))[0] is not spec:  # a reload makes a new one
        stamp, plain = stamp_of(path), type(spec.loader) is importlib.machinery.SourceFileLoader
        if stamp is None and not plain:
            return None  # in an archive
        recent = stamp is not None and os.stat(path).st_ctime > started_s
        if recent and plain and not _holds_loaded_code(module, path):
            stamp = None
        _first_seen[name] = spec, ModuleFile(path, stamp, recent)
    return _first_seen[name][1]


def _descriptors() -> dict[int, tuple[int, int]]:
    found = {}
    with suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")):
            with suppress(OSError):
                status = os.fstat(fd)
                if fd > 2 and status.st_nlink and stat.S_ISREG(status.st_mode):
                    found[fd] = status.st_dev, status.st_ino
    return found


def _switches(describer: variables.Describer) -> dict[str, Any]:
    found = {}
    for name, switch in switches.SWITCHES.items():
        if variables.is_importable(module := sys.modules.get(switch.module)):
            with suppress(AttributeError, RuntimeError):  # this version lacks it, or cannot tell
                described = describer.value(switch.read(module))
                is_pickled = type(described) is variables.Pickled
                found[name] = described._replace(identity=0) if is_pickled else described
    return found


def take() -> Snapshot:
    describer = variables.Describer()
    modules = describer.survey()
    started_s = psutil.Process().create_time() - _CLOCK_SLACK_S
    sources = {
        name: source
        for name, module in modules.items()
        if variables.package_of(name) not in sys.stdlib_module_names
        and (source := _source(name, module, started_s))
    }
    return Snapshot(
        pid=os.getpid(),
        folder=working_folder(),
        paths=import_paths(),
        argv=list(map(str, sys.argv)),
        environment=dict(os.environ),
        modules={name: pickle.dumps(describer.module(name, module)) for name, module in modules.items()},
        sources=sources,
        switches=_switches(describer),
        warning_filters=switches.warning_filters(),
        log_levels={each.name: each.level for each in switches.loggers()},
        log_disabled=logging.root.manager.disable,
        log_handlers=switches.handler_keys(),
        descriptors=_descriptors(),
    )


def same_code(old: Snapshot, new: Snapshot) -> bool:
    """False if a module has been reloaded from a changed file."""
    return all(new.sources.get(name, source) == source for name, source in old.sources.items())


def same_settings(old: Snapshot, new: Snapshot) -> bool:
    return old._replace(descriptors={}) == new._replace(descriptors={})

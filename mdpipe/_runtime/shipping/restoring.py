"""Making a fresh process like the trainer: each module, once imported, takes over the trainer's variables."""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
import random
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mdpipe._plan.errors import Fatal
from mdpipe._runtime.children import worker_environment
from mdpipe._runtime.shipping import switches, variables
from mdpipe._runtime.shipping.state import ModuleFile, Snapshot, stamp_of
from mdpipe._runtime.shipping.variables import Named, Pickled, Unpicklable
from mdpipe._seeding.generators import get_state, set_state
from mdpipe._util.introspect import namespace, spec_from_later_finders

_ABSENT: Any = object()
_Change = tuple[Any, Any, Any, str]  # an owner, the name of a variable in it, the trainer's value, a label


def _same(ours: Any, theirs: Any) -> bool:
    """Whether two descriptions are of equal values. Their members are not compared."""
    if type(ours) is not type(theirs):
        return False
    if type(ours) is Named:
        return bool(ours.place == theirs.place)
    if type(ours) in (Pickled, Unpicklable):
        return bool(ours.key == theirs.key)
    return bool(ours == theirs or (ours != ours and theirs != theirs))  # NaN


def _rebuild(described: Any) -> Any:
    if type(described) is Named:
        return variables.find(described.module, described.path)
    return pickle.loads(described.payload) if type(described) is Pickled else described


def _as_path(described: Any) -> str:
    if type(described) is Pickled and b"pathlib" in described.key[:32]:
        return str(_rebuild(described))
    return described if type(described) is str else ""


def _get(owner: Any, name: Any) -> Any:
    if issubclass(type(owner), types.ModuleType):
        return namespace(owner).get(name, _ABSENT)
    return variables.members_of(owner).get(name, _ABSENT)


def _set(owner: Any, name: Any, value: Any) -> None:
    if issubclass(type(owner), type | types.FunctionType):
        if value is not _ABSENT:
            setattr(owner, name, value)
        else:
            delattr(owner, name)
        return
    scope = owner if type(owner) in (dict, list) else namespace(owner)
    if value is not _ABSENT:
        scope[name] = value
    else:
        del scope[name]


def _refill(ours: Any, theirs: Any) -> bool:
    """Change an object in place, if that can be done, since default arguments and closures may hold it."""
    if type(ours) is not type(theirs) or ours is theirs:
        return ours is theirs
    kind: Any = type(ours)
    if kind is list:
        ours[:] = theirs
    elif kind is dict or kind is set:
        ours.clear()
        ours.update(theirs)
    elif kind in (random.Random, np.random.RandomState) or (
        kind is np.random.Generator and type(ours.bit_generator) is type(theirs.bit_generator)
    ):
        set_state(ours, get_state(theirs))
    elif (
        variables.is_plain_object(ours)
        and kind.__new__ is object.__new__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and not hasattr(kind, "__slots__")
        and not hasattr(kind, "__setstate__")
    ):
        _refill(vars(ours), vars(theirs))
    else:
        return False
    return True


def _has_other_functions(ours: dict[Any, Any], theirs: dict[Any, Any]) -> bool:
    """Whether a fresh import defines other functions than the trainer has.

    This catches an edit that keeps all the old code in the file, and adds a definition that overrides it.
    """
    for name, fresh in ours.items():
        value = theirs.get(name, _ABSENT)
        if type(value) is Named and value.line and (type(fresh) is not Named or fresh.line != value.line):
            return True
        if type(fresh) is Named and fresh.line and value is _ABSENT:
            return True
        if (
            type(fresh) is Named
            and _same(fresh, value)
            and _has_other_functions(fresh.members or {}, value.members or {})
        ):
            return True
    return False


def _changed(source: ModuleFile) -> Fatal:
    return Fatal(f"{source.path} was changed or deleted after the trainer imported it")


class _Finder:
    """First on `sys.meta_path`. It lets a module load only from the file that the trainer loaded it from."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleFile] = {}
        self.paths: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if (source := self.sources.get(name)) is None:
            return None
        if source.stamp is None or stamp_of(source.path) != source.stamp:
            raise _changed(source)
        spec = spec_from_later_finders(self, name, path, target)
        # The trainer's `sys.path` may have changed since its import, so its file wins. Not if `sys.path` was
        # changed in this process: OpenCV puts its native library first, and imports that under its own name.
        if spec is None or (spec.origin != source.path and sys.path == self.paths):
            return importlib.util.spec_from_file_location(name, source.path)
        return spec


class Restorer:
    """With `remote`, this is another machine, whose folders, environment and frameworks are its own."""

    def __init__(self, warn: Callable[[str], None], remote: bool = False) -> None:
        self._warn = warn
        self._remote = remote
        self._finder = _Finder()
        self._imports = threading.local()
        self._lock = threading.RLock()
        self._undo: list[tuple[Any, Any, Any]] = []
        self._hooked = False

    def restore(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._describer = variables.Describer()
        self._switches = dict(snapshot.switches)
        self._twins: dict[int, Any] = {}  # by the id of a trainer's object: the one that stands for it here
        self._claimed: set[int] = set()  # the ids of those
        while self._undo:
            _set(*self._undo.pop())
        if not self._remote:
            self._restore_process()
            self._finder.sources, self._finder.paths = dict(snapshot.sources), snapshot.paths
        if not self._hooked:
            self._hooked = True
            sys.meta_path.insert(0, self._finder)
            # Every import passes through this function. No public hook runs after one.
            bootstrap: Any = sys.modules["_frozen_importlib"]
            bootstrap._find_and_load = partial(self._import, bootstrap._find_and_load)
        switches.set_warning_filters(snapshot.warning_filters)
        self._import(lambda: None, always=True)

    def _restore_process(self) -> None:
        snapshot = self._snapshot
        environment = worker_environment(snapshot.environment)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        time.tzset()
        sys.path[:], sys.argv[:] = snapshot.paths, snapshot.argv
        importlib.invalidate_caches()
        logging.disable(snapshot.log_disabled)
        for name, level in snapshot.log_levels.items():
            logging.getLogger(name).setLevel(level)
        try:
            if snapshot.folder is not None:
                os.chdir(snapshot.folder)
            else:  # as in the trainer, a relative path leads nowhere
                with tempfile.TemporaryDirectory() as deleted:
                    os.chdir(deleted)
        except OSError as error:
            self._warn(f"Workers cannot enter the folder in which the iterator was made: {error}")

    def is_importing(self) -> bool:
        return getattr(self._imports, "busy", False)

    def _import(self, load: Callable[..., Any], *arguments: Any, always: bool = False) -> Any:
        """Variables are set after the outermost import, so no module's body sees what it did not before."""
        if self.is_importing() or (arguments and arguments[0] in sys.modules):
            return load(*arguments)
        filters, count = switches.warning_filters(), len(sys.modules)
        self._imports.busy = True
        try:
            return load(*arguments)
        finally:  # an import that fails may have finished others
            try:
                if always or len(sys.modules) != count:
                    with self._lock:
                        self._catch_up()
                    if filters == self._snapshot.warning_filters:  # they include those that imports add
                        switches.set_warning_filters(filters)
            finally:
                self._imports.busy = False

    def _catch_up(self) -> None:
        packages = set()
        while modules := self._describer.survey():  # rebuilding a value may import more
            for name, module in modules.items():
                packages.add(package := variables.package_of(name))
                if name in self._snapshot.modules and not (self._remote and package in variables.FRAMEWORKS):
                    self._restore_module(name, module)
        for name in list(self._switches):
            if variables.is_importable(sys.modules.get(switches.SWITCHES[name].module)):
                self._restore_switch(name, self._switches.pop(name))
        for name, level in () if self._remote else self._snapshot.log_levels.items():
            logger = logging.getLogger(name)  # an import may have set its own level, or the root's
            if logger.level != level and (logger is logging.root or variables.package_of(name) in packages):
                logger.setLevel(level)

    def _restore_switch(self, name: str, theirs: Any) -> None:
        switch = switches.SWITCHES[name]
        module = sys.modules[switch.module]
        try:
            if _same(self._describer.value(switch.read(module)), theirs):
                return
            if type(theirs) is Unpicklable:
                raise TypeError(theirs.reason)
            switch.write(module, _rebuild(theirs))
        except Exception as error:
            self._report([f"{name} ({error})"])

    def _report(self, missing: list[str]) -> None:
        self._warn(
            f"Workers do not get the trainer's value of {', '.join(missing)}. They have what a fresh import "
            "gives; if that is not enough, set it in worker_init"
        )

    def _restore_module(self, name: str, module: Any) -> None:
        theirs = pickle.loads(self._snapshot.modules[name])
        if not theirs:
            return
        ours, source = self._describer.module(name, module), self._finder.sources.get(name)
        if source and source.recent and _has_other_functions(ours, theirs):
            self._finder.sources[name] = source._replace(stamp=None)
            del sys.modules[name]  # in case the error is caught
            raise _changed(source)
        changes: list[_Change] = []
        self._compare(module, ours, theirs, name + ".", changes)
        missing = [
            f"{label} ({value.reason})" for _, _, value, label in changes if type(value) is Unpicklable
        ]
        # A private flag may say that a private handle is open. If the handle cannot come, nor do the flags.
        whole = not any(type(value) is Unpicklable and str(key)[:1] == "_" for _, key, value, _ in changes)
        for owner, key, value, label in changes:
            if type(value) is Unpicklable:
                continue
            if not whole and str(key)[:1] == "_" and str(key)[-2:] != "__" and type(value) is bool:
                missing.append(f"{label} (it may describe the former)")
                continue
            try:
                self._assign(owner, key, value)
            except Exception as error:
                missing.append(f"{label} ({type(error).__name__}: {error})")
        if missing:
            self._report(missing)

    def _compare(self, owner: Any, ours: Any, theirs: Any, prefix: str, changes: list[_Change]) -> None:
        for name, value in theirs.items():
            fresh = ours.get(name, _ABSENT)
            label = f"{prefix[:-1]}[{name!r}]" if type(owner) in (dict, list) else f"{prefix}{name}"
            if type(value) is Named and not value.path and fresh is _ABSENT and value.module == label:
                continue  # a submodule that nothing here has imported
            if (
                type(value) is Named
                and value.members
                and fresh is _ABSENT
                and value.place == (prefix[:-1], name)
            ):
                fresh = Named(*value.place)  # a framework's class, with nothing to describe until now
            if not _same(fresh, value):
                if not self._is_local(fresh, value):
                    changes.append((owner, name, value, label))
            elif type(value) is Pickled:
                if not self._claim(_get(owner, name), value):
                    changes.append((owner, name, value, label))
            elif getattr(value, "members", None) and (inner := _get(owner, name)) is not _ABSENT:
                self._compare(inner, fresh.members or {}, value.members, label + ".", changes)

    def _is_local(self, fresh: Any, value: Any) -> bool:
        """Whether the values differ only as the processes do: by their ids, descriptors or machines."""
        if type(value) is int and value == self._snapshot.pid and (fresh is None or fresh == os.getpid()):
            return True
        if type(value) is int and type(fresh) is int and value in self._snapshot.descriptors:
            with suppress(OSError, OverflowError):
                status = os.fstat(fresh)
                return fresh > 2 and self._snapshot.descriptors[value] == (status.st_dev, status.st_ino)
        if self._remote:
            ours, theirs = _as_path(fresh), _as_path(value)
            return os.path.exists(ours) and os.path.isabs(theirs) and not os.path.exists(theirs)
        return False

    def _claim(self, ours: Any, theirs: Pickled) -> bool:
        """Pair two objects, unless either has another partner: `MODE = FAST` must not change `SLOW`."""
        if type(ours) in (tuple, frozenset, bytes):
            return True
        if theirs.identity in self._twins or id(ours) in self._claimed:
            return self._twins.get(theirs.identity) is ours
        self._twins[theirs.identity] = ours
        self._claimed.add(id(ours))
        return True

    def _assign(self, owner: Any, name: Any, described: Any) -> None:
        is_object, ours = type(described) is Pickled, _get(owner, name)
        if (
            is_object
            and _same(self._describer.value(ours), described)
            and ours is not _ABSENT
            and self._claim(ours, described)
        ):
            return  # it holds an object that has just been changed in place
        value = self._twins.get(described.identity, _ABSENT) if is_object else _ABSENT
        known = value is not _ABSENT
        value = value if known else _rebuild(described)
        ours = _get(owner, name)
        if is_object and not known:
            if id(ours) not in self._claimed and not self._describer.name_of(ours) and _refill(ours, value):
                value = ours
            self._claim(value, described)
        if value is not ours:
            _set(owner, name, value)
            self._undo.append((owner, name, ours))

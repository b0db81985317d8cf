"""Warning about generators that a worker draws from and that nothing seeds.

The garbage collector lists them, wherever they are held. Those made by a function itself, or found only
this way, have no name that is the same in every process, so they cannot be given a seed.
"""

from __future__ import annotations

import gc
import logging
import mmap
import sys
import time
import types
import zlib
from collections.abc import Iterable
from itertools import compress
from typing import Any

from mdpipe._seeding.generators import engine, generator_types, get_state, global_engines, state_hash
from mdpipe._seeding.reach import reachable
from mdpipe._util.introspect import namespace

_EARLY_TASKS = 3  # a worker's first tasks are each followed by a check
_MAX_REPORTS = 8  # for each worker; finding the holder of each takes a search
_PAUSE = 200  # after the early tasks, the time between checks is this many times the cost of one


def _generators_among(values: list[Any]) -> list[Any]:
    wanted = generator_types()
    kinds = {kind for kind in set(map(type, values)) if issubclass(kind, wanted)}
    return list(compress(values, map(kinds.__contains__, map(type, values))))


def _all_objects() -> list[Any]:
    """Also those that `gc.freeze` hides, which are frozen again before a collection can reach them."""
    if not gc.get_freeze_count():
        return gc.get_objects()
    enabled = gc.isenabled()
    gc.disable()
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


def _attributes(value: Any) -> dict[str, Any]:
    try:
        return dict(namespace(value))
    except (AttributeError, TypeError, ValueError):
        return {}


def _holder(generator: Any, code: list[Any]) -> str | None:
    """A global or an attribute that holds it, as "module.name" or "module.Class.name"."""
    for values in (list(sys.modules.values()), reachable(code), gc.get_referrers(generator)):
        for value in values:
            members = _attributes(value)
            scope = members.get("__name__") if issubclass(type(value), types.ModuleType) else None
            if type(value) is types.FunctionType:
                members, scope = {**value.__globals__, **members}, value.__module__
            for name, member in members.items():
                if member is generator:
                    cls = value if issubclass(type(value), type) else type(value)
                    return f"{scope or f'{cls.__module__}.{cls.__qualname__}'}.{name}"
    return None


class UnseededGenerators:
    """One for the process. It does nothing in the trainer, whose own generators move between tasks."""

    def __init__(self) -> None:
        self.seeded: dict[int, Any] = {}  # by the id of the engine
        self._states: dict[int, tuple[Any, int]] = {}
        self._warned: mmap.mmap | None = None
        self._tasks = self._reports = 0
        self._due = 0.0

    @property
    def active(self) -> bool:
        return self._warned is not None

    def prepare(self) -> None:
        """In the template, so that no worker need touch the pages of the objects that it inherits."""
        # The workers share these flags, one for each text, so that only one of them gives a warning.
        self._warned = self._warned or mmap.mmap(-1, mmap.PAGESIZE)
        self._states.clear()
        self._track(_generators_among(_all_objects()))

    def _track(self, generators: Iterable[Any]) -> None:
        known = {*map(id, global_engines()), *self.seeded, *self._states}
        # A wrapper comes before its bit generator, since it is the one that the user holds.
        for generator in sorted(generators, key=lambda each: engine(each) is each):
            if (name := id(engine(generator))) not in known and not type(generator).__module__.startswith(
                "mdpipe."
            ):
                known.add(name)
                self._states[name] = generator, state_hash(get_state(generator))

    def warn_once(self, text: str) -> None:
        if self._warned is not None:
            flag = zlib.crc32(text.encode()) % len(self._warned)
            if self._warned[flag]:
                return
            self._warned[flag] = 1
        logging.getLogger("mdpipe").warning("%s", text)

    def check(self, op: str, code: list[Any]) -> None:
        """Call it between tasks: a generator that lives for just one row is no concern."""
        self._tasks += 1
        if not code or (self._tasks > _EARLY_TASKS and time.monotonic() < self._due):
            return
        began = time.thread_time()
        for name, (generator, state) in list(self._states.items()):
            if name not in self.seeded and state_hash(get_state(generator)) != state:
                self.seeded[name] = generator  # so that it is reported once
                self._reports += 1
                if self._reports <= _MAX_REPORTS:
                    self._report(op, generator, code)
        found = _generators_among(gc.get_objects())  # only what was made since the fork
        if "torch" in sys.modules:  # the collector does not track its generators
            found += _generators_among(list(reachable(code)))
        self._track(found)
        self._due = time.monotonic() + _PAUSE * (time.thread_time() - began)

    def _report(self, op: str, generator: Any, code: list[Any]) -> None:
        if generator is getattr(getattr(sys.modules.get("tempfile"), "_name_sequence", None), "_rng", None):
            return  # it only names temporary files
        holder = _holder(generator, code)
        kind = f"{type(generator).__module__.partition('.')[0]}.{type(generator).__name__}"
        self.warn_once(
            f"{op} draws from a {kind}{f' at {holder}' if holder else ''} that is not seeded for each row, "
            "so its draws depend on the worker, and workers may repeat each other. Use mdpipe.rng(), or make "
            "the generator before the first row and keep it on the function or dataset"
        )


unseeded = UnseededGenerators()

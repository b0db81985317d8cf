"""Packing ops for a template or a remote worker. Large arrays go once, through shared memory."""

from __future__ import annotations

import io
import linecache
import pickle
import struct
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import cloudpickle

from mdpipe._plan.plan import Plan
from mdpipe._runtime.children import standard_streams_taken
from mdpipe._runtime.processes import page_up
from mdpipe._runtime.shipping import pickling
from mdpipe._runtime.shipping.state import Snapshot
from mdpipe._runtime.shipping.variables import Checksum
from mdpipe._shm import objects, segment

_OUT_OF_BAND_BYTES = 64 << 10
_lock = threading.Lock()  # cloudpickle's list of modules to ship by value is global

_T = TypeVar("_T")


class CannotShip(Exception):
    """Its text names the object."""


class _OpsPickler(pickling.ShippingPickler):
    last: Any = None  # the object being pickled, for an error's text

    def __init__(self, file: io.BytesIO, remote: bool) -> None:
        self.buffers: list[memoryview] = []
        self.classes: dict[int, type] = {}
        super().__init__(file, remote, objects.set_aside(self.buffers, _OUT_OF_BAND_BYTES))

    def reducer_override(self, value: Any) -> Any:
        self.last = value
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
            self.classes[objects.share_class(value)] = value
        return reduced


@contextmanager
def _unfinished_modules_by_value() -> Iterator[None]:
    """Importing a module that is still being imported here would run its body again in the template."""
    with _lock:
        modules = [
            module
            for name, module in list(sys.modules.items())
            if getattr(getattr(module, "__dict__", {}).get("__spec__"), "_initializing", False)
            and name.partition(".")[0] != "mdpipe"
            and name not in cloudpickle.list_registry_pickle_by_value()
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


class PackedOps(segment.File):
    """A file that `loading.Package` reads. Counts and sizes are uint64, and each part starts on a page.

    count of parts | their sizes | the pickle | each large buffer | the snapshot | the snapshot's size
    """

    snapshot_bytes = 0

    def add_snapshot(self, snapshot: Snapshot | None) -> None:
        """Once, before the file is loaded."""
        data = pickle.dumps(snapshot)
        self.snapshot_bytes = len(data)
        with open(self.fd, "ab", closefd=False) as target:
            target.writelines([data, struct.pack("<Q", len(data))])


def pack(plan: Plan, ops: Sequence[object], remote: bool = False) -> PackedOps:
    file = io.BytesIO()
    pickler = _OpsPickler(file, remote)
    with _unfinished_modules_by_value():
        try:
            pickler.dump((plan, ops))
            # A notebook's cells are in no file, and tracebacks find their lines here.
            cached = {name: linecache.cache.get(name, ()) for name in pickler.source_files}
            cells = {name: entry for name, entry in cached.items() if entry[1:2] == (None,)}
            pickler.dump((dict(pickler.classes), cells))
        except Exception as error:
            raise CannotShip(
                f"{type(pickler.last).__qualname__} object {pickler.last!r:.100}: {error}"
            ) from error
    parts = [file.getbuffer(), *pickler.buffers]
    with standard_streams_taken():
        packed = PackedOps("mdpipe-ops", plan.settings.portable)
    with open(packed.fd, "wb", closefd=False) as target:
        target.write(struct.pack(f"<{len(parts) + 1}Q", len(parts), *(part.nbytes for part in parts)))
        for part in parts:
            target.seek(page_up(target.tell()))
            target.write(part)
    return packed


class _TolerantPickler(pickling.ShippingPickler):
    """For checksums: an object that cannot be pickled is written as its id and its attributes."""

    def reducer_override(self, value: Any) -> Any:
        try:
            reduced = super().reducer_override(value)
            named = isinstance(value, type | types.FunctionType)
            if reduced is not NotImplemented or named or type(value) in self.dispatch_table:
                return reduced if not isinstance(value, io.TextIOWrapper) else (int, (id(value),))
            return value.__reduce_ex__(5)
        except Exception:
            return int, (id(value),), getattr(value, "__dict__", None) or None


def checksum(ops: Sequence[object]) -> tuple[int, int] | None:
    """It changes when anything that the ops hold does. None if there is no telling."""
    file = Checksum()
    with _unfinished_modules_by_value():
        try:
            _TolerantPickler(file).dump(ops)
        except Exception:
            return None
    return file.size, file.crc


def copy_of(op: _T) -> _T:
    file = io.BytesIO()
    pickling.ShippingPickler(file).dump(op)
    return cast(_T, pickle.loads(file.getbuffer()))

"""Getting ops from the trainer to the template. Large arrays go once, through shared memory."""

from __future__ import annotations

import io
import mmap
import pickle
import struct
import sys
import threading
from typing import Any

import cloudpickle

from mdpipe._plan.graph import Plan
from mdpipe._runtime import inherited, launch
from mdpipe._transport import objects, segment

_OUT_OF_BAND_BYTES = 64 << 10
_lock = threading.Lock()  # cloudpickle's list of modules to ship by value is global


class CannotShip(Exception):
    """Its text names the object."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    last: Any = None

    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[memoryview] = []
        self.classes: dict[int, type] = {}
        super().__init__(file, protocol=5, buffer_callback=self._keep_in_band)

    def _keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _OUT_OF_BAND_BYTES:
            self.buffers.append(raw)
        return raw.nbytes < _OUT_OF_BAND_BYTES

    def reducer_override(self, value: Any) -> Any:
        self.last = value
        if inherited.is_pipe_end(value):  # it would pickle as a number, which means another file there
            raise TypeError("its descriptor is valid only in this process")
        if (array := objects.numpy_of(value)) is not None:
            return objects.tensor_of, (array,)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
            self.classes[objects.share_class(value)] = value
        return reduced


def _being_imported() -> list[Any]:
    """Importing these in the template would run their bodies again."""
    return [
        module
        for name, module in list(sys.modules.items())
        if getattr(getattr(module, "__dict__", {}).get("__spec__"), "_initializing", False)
        and name.partition(".")[0] != "mdpipe"
        and name not in cloudpickle.list_registry_pickle_by_value()
    ]


class Packed(segment.File):
    """The sizes of its parts, the pickle, then each buffer at a page's start."""


def pack(plan: Plan, ops: list[Any]) -> Packed:
    file = io.BytesIO()
    pickler = _Pickler(file)
    with _lock:
        modules = _being_imported()
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickler.dump((plan, ops))
            pickler.dump(dict(pickler.classes))
        except Exception as error:
            raise CannotShip(
                f"{type(pickler.last).__qualname__} object {pickler.last!r:.100}: {error}"
            ) from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    parts = [file.getbuffer(), *pickler.buffers]
    with launch.standard_streams_taken():
        packed = Packed("mdpipe-ops", plan.settings.portable)
    with open(packed.fd, "wb", closefd=False) as target:
        target.write(struct.pack(f"<{len(parts) + 1}Q", len(parts), *(part.nbytes for part in parts)))
        for part in parts:
            target.seek(_page_up(target.tell()))
            target.write(part)
    return packed


def _page_up(offset: int) -> int:
    return -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE


def unpack(fd: int) -> tuple[Plan, list[Any]]:
    """Buffers are mapped copy-on-write: all workers share them, and an edit stays in its process."""
    return unpack_view(memoryview(mmap.mmap(fd, 0, flags=mmap.MAP_PRIVATE)))


def unpack_view(view: memoryview) -> tuple[Plan, list[Any]]:
    (count,) = struct.unpack_from("<Q", view)
    parts, at = [], 8 + 8 * count
    for size in struct.unpack_from(f"<{count}Q", view, 8):
        parts.append(view[_page_up(at) : _page_up(at) + size])
        at = _page_up(at) + size
    unpickler = pickle.Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
    plan, ops = unpickler.load()
    for token, cls in unpickler.load().items():
        objects.share_class(cls, token)
    return plan, ops

"""Views of slots in this process, and leases that tell when the last view of a slot is gone."""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from mdpipe._shm.arrow import Memory
from mdpipe._shm.row_batch import Extent
from mdpipe._shm.segment import is_punched, libc

_MAX_MAPPINGS = 1024
_SWEEP_EVERY_BYTES = 1 << 20  # newly mapped
_SWEEP_EVERY_CHUNKS = 64
_MAP_FIXED = 0x10  # on Linux and macOS; the mmap module lacks it
_MAP_FAILED = ctypes.c_void_p(-1).value

# The mmap module would keep a duplicate descriptor for every slot.
_mmap = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64, use_errno=True
)(("mmap", libc))
_munmap = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(("munmap", libc))


def address_space_advice() -> str:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return "the process is out of memory or of mappings (vm.max_map_count): use smaller batches"
    return (
        f"the process is out of address space, which `ulimit -v` limits to {limit:,} bytes: raise that, "
        "hold fewer batches, or use smaller ones"
    )


class _Pages:
    """Mapped for as long as any array uses them, so a batch outlives its pipeline."""

    __slots__ = ("__array_interface__", "__del__", "_address", "_size")

    def __init__(self, fd: int, extent: Extent) -> None:
        offset, self._size = extent
        self._address = _mmap(None, self._size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, offset)
        if self._address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {self._size:,} bytes of shared memory: {os.strerror(code)}")
        self.__del__ = partial(_munmap, self._address, self._size)
        self.__array_interface__ = {
            "version": 3, "typestr": "|u1", "shape": (self._size,), "data": (self._address, False),
        }  # fmt: skip

    def snapshot(self) -> bytes:
        return np.asarray(self).tobytes()

    def make_private(self, content: bytes) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
        if _mmap(self._address, self._size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != _MAP_FAILED:
            ctypes.memmove(self._address, content, self._size)


class Mappings:
    """Slots stay mapped between uses: warm page tables are most of a reused slot's speed.

    Nobody is told when the supervisor retires a slot. But it punches the slot, and that can be seen in the
    file. `error` is the class to raise if there is no address space left.
    """

    def __init__(self, fd: int, error: Callable[[str], Exception] = OSError) -> None:
        self.fd = fd
        self._error = error
        self._new_bytes = self._chunks = 0  # since the last sweep
        self._views: dict[Extent, tuple[Memory, Memory, _Pages]] = {}

    def _map(self, extent: Extent) -> tuple[Memory, Memory, _Pages]:
        if len(self._views) >= _MAX_MAPPINGS:
            del self._views[next(iter(self._views))]
        self._new_bytes += extent[1]
        if self._new_bytes >= _SWEEP_EVERY_BYTES:
            self._sweep()
        try:
            pages = _Pages(self.fd, extent)
        except OSError:
            self._views.clear()  # those in use stay mapped, by the arrays that use them
            try:
                pages = _Pages(self.fd, extent)
            except OSError as error:
                raise self._error(f"{error.strerror}; {address_space_advice()}") from None
        writable = np.asarray(pages)
        readable = writable.view()
        readable.flags.writeable = False
        self._views[extent] = readable, writable, pages
        return self._views[extent]

    def _sweep(self) -> None:
        self._new_bytes = self._chunks = 0
        for extent in list(self._views):
            if is_punched(self.fd, *extent):
                self._views.pop(extent, None)

    def count_chunk(self) -> None:
        """Call between chunks, so that retired slots go even when no new ones come."""
        self._chunks += 1
        if self._chunks > _SWEEP_EVERY_CHUNKS + len(self._views):
            self._sweep()

    def readable(self, extent: Extent) -> Memory:
        return (self._views.get(extent) or self._map(extent))[0]

    def writable(self, extent: Extent) -> Memory:
        return (self._views.get(extent) or self._map(extent))[1]

    def leased(self, extent: Extent, lease: Lease) -> Memory:
        """A writable view that keeps the lease alive, as does every array or tensor made from it."""
        return np.asarray(_Leased((self._views.get(extent) or self._map(extent))[2], lease))

    def clear(self) -> None:
        self._views.clear()


class Lease:
    """`ended` may be called on any thread and inside any call, so it must only queue the release."""

    __slots__ = ("__del__",)

    def __init__(self, number: int, ended: Callable[[int], None]) -> None:
        # A built-in, because a Ctrl-C that arrives inside a __del__ written in Python is lost.
        self.__del__ = partial(ended, number)


class _Leased:
    __slots__ = ("__array_interface__", "__del__", "_lease", "_pages")

    def __init__(self, pages: _Pages, lease: Lease) -> None:
        self._pages = _lent[id(self)] = pages
        self.__del__ = partial(_lent.pop, id(self))
        self._lease = lease
        self.__array_interface__ = pages.__array_interface__


# A forked child's leases never reach the supervisor, which would reuse the slots of batches that the child
# still reads. So at a fork, the child's view of each leased slot is replaced by a private copy.
_lent: dict[int, _Pages] = {}
_for_child = threading.local()


def _copy_lent() -> None:
    _for_child.copies = [(pages, pages.snapshot()) for pages in set(_lent.copy().values())]


def _use_copies() -> None:
    for pages, content in vars(_for_child).pop("copies", ()):
        pages.make_private(content)


os.register_at_fork(
    before=_copy_lent, after_in_parent=lambda: vars(_for_child).clear(), after_in_child=_use_copies
)

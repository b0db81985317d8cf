"""How the user's objects are pickled for another process of this machine, and rebuilt there."""

from __future__ import annotations

import marshal
import mmap
import os
import sys
import types
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from mdpipe._shm import objects


def is_pipe_end(value: Any) -> bool:
    """A `multiprocessing` connection, found without importing that package."""
    kind = type(value)
    return kind.__name__ == "Connection" and kind.__module__.startswith("multiprocess")


def _marshalled(code: types.CodeType) -> bytes:
    try:
        return marshal.dumps(code, 2)  # later versions vary with reference counts
    except ValueError:  # from Python 3.14, a constant may be a slice
        return marshal.dumps(code)


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _whole_memmap(array: Any) -> Any:
    """The `np.memmap` that mapped the memory which this array views, or None."""
    while array is not None and type(base := getattr(array, "base", None)) is not mmap.mmap:
        array = base
    return array if isinstance(array, np.memmap) and array.filename else None


def _stale_ranges(written: bool) -> list[tuple[int, int]]:
    """Addresses mapped from a deleted file; with `written`, also private maps that have been written to."""
    found, span = [], (0, 0)
    with open("/proc/self/smaps" if written else "/proc/self/maps", "rb") as lines:
        for line in lines:
            first, *rest = line.split(None, 2)
            if not first.endswith(b":"):
                low, high = first.split(b"-")
                span = int(low, 16), int(high, 16)
            if line.endswith(b" (deleted)\n") or (first in (b"Anonymous:", b"Swap:") and int(rest[0])):
                found.append(span)
    return found


def _open_memmap(path: str, inode: int, mode: Any, offset: int, size: int) -> Any:
    if os.stat(path).st_ino != inode:
        raise OSError(f"{path} was replaced after the trainer mapped it")
    return np.memmap(path, np.uint8, mode, offset, (size,))


def _view(whole: Any, kind: Any, offset: int, shape: Any, strides: Any, dtype: Any, writable: bool) -> Any:
    view = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:
        view.__array_finalize__(whole)  # its filename and mode
    view.flags.writeable = writable
    return view


class _MappedFile:
    def __init__(self, whole: Any) -> None:
        self.whole = whole

    def __reduce__(self) -> Any:
        whole, path = self.whole, os.fspath(self.whole.filename)
        mode = "r+" if whole.mode == "w+" else whole.mode  # "w+" would empty it
        return _open_memmap, (path, os.stat(path).st_ino, mode, whole.offset, whole.nbytes)


def _open_storage(path: str, inode: int, size: int) -> Any:
    with open(path, "r+b") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise OSError("the trainer no longer has a shared tensor that the pipeline holds")
        return __import__("torch").UntypedStorage._new_shared_fd_cpu(file.fileno(), size)


def _shared_tensor(storage: tuple[str, int, int], dtype: Any, *layout: Any) -> Any:
    return __import__("torch").empty(0, dtype=dtype, device="cpu").set_(_open_storage(*storage), *layout)


def _reduce_shared(tensor: Any) -> Any:
    """After `share_memory_()`, workers must see the trainer's later writes."""
    storage = tensor.untyped_storage()
    if sys.platform != "linux" or (fd := storage._get_shared_fd()) < 0:
        raise TypeError("its shared memory can be reached only by a fork")
    place = f"/proc/{os.getpid()}/fd/{fd}", os.fstat(fd).st_ino, storage.nbytes()
    return _shared_tensor, (place, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_shared(value: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    if type(value) is not getattr(torch, "Tensor", None) or value.layout is not torch.strided:
        return False
    return bool(value.is_cpu and value.is_shared() and value.numel())


class ShippingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """With `remote`, the pickle is for another machine, so mapped files and shared tensors are copied."""

    def __init__(self, file: Any, remote: bool = False, buffer_callback: Any = None) -> None:
        self.source_files: set[str] = set()  # of the code that went by value
        self._remote = remote
        self._mapped: dict[int, tuple[Any, _MappedFile | None]] = {}
        self._stale: dict[bool, list[tuple[int, int]]] = {}
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)

    def _equals_its_file(self, whole: Any) -> bool:
        """False once the file is deleted or replaced, or a copy-on-write map has been written to."""
        private, start = whole.mode == "c", _address(whole)
        if sys.platform != "linux":
            return os.path.isfile(whole.filename) and not private
        if private not in self._stale:
            self._stale[private] = _stale_ranges(written=private)
        stale = any(low < start + whole.nbytes and start < high for low, high in self._stale[private])
        return os.path.isfile(whole.filename) and not stale

    def _reduce_mapped(self, array: NDArray[Any]) -> Any:
        if self._remote or not array.size or (whole := _whole_memmap(array)) is None:
            return NotImplemented
        if id(whole) not in self._mapped:
            self._mapped[id(whole)] = whole, _MappedFile(whole) if self._equals_its_file(whole) else None
        if (file := self._mapped[id(whole)][1]) is None:
            return NotImplemented
        offset = _address(array) - _address(whole)
        return _view, (
            file,
            type(array),
            offset,
            array.shape,
            array.strides,
            array.dtype,
            array.flags.writeable,
        )

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:  # cloudpickle would drop its file's name, which tracebacks need
            self.source_files.add(value.co_filename)
            return marshal.loads, (_marshalled(value),)
        if kind is np.ndarray or kind is np.memmap:
            return self._reduce_mapped(value)
        if is_pipe_end(value):  # it would pickle as a number, which means another file there
            raise TypeError("its descriptor is valid only in this process")
        if not self._remote and _is_shared(value):
            return _reduce_shared(value)
        if (array := objects.numpy_of(value)) is not None:
            return objects.tensor_of, (array,)
        return super().reducer_override(value)

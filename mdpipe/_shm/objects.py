"""Python objects as bytes, with their large arrays kept out of the pickle so that they read in place.

A frame is: the count of parts, each part's offset and size (all uint64), the pickle, then the buffers.
"""

from __future__ import annotations

import io
import pickle
import struct
import sys
import types
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
_IN_PLACE_BYTES = 4096
_PLAIN_WIRE_BYTES = 512

# Classes that both ends know without importing them. Sent by value with every row, they would be slow,
# and loading them would overwrite the methods of the trainer's own class.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class CannotLoad(pickle.UnpicklingError):
    """Its cause is what the object's own code raised."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def to_wire(description: Any) -> bytes:
    """A schema or a layout as bytes. They travel with every chunk, so long ones are compressed."""
    wire = pickle.dumps(description)
    return wire if len(wire) < _PLAIN_WIRE_BYTES else zlib.compress(wire)


def from_wire(wire: bytes) -> Any:
    return pickle.loads(wire if wire.startswith(pickle.PROTO) else zlib.decompress(wire))


def share_class(cls: type, token: int | None = None) -> int:
    token = _tokens.setdefault(cls, id(cls) if token is None else token)
    _classes[token] = cls
    return token


def _shared_class(token: int) -> type:
    return _classes[token]


def tensor_of(array: NDArray[Any]) -> Any:
    return __import__("torch").from_numpy(array)


def numpy_of(value: Any) -> NDArray[Any] | None:
    """The data of a plain torch tensor."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not getattr(torch, "Tensor", None) or value.__dict__:
        return None
    try:
        array: NDArray[Any] = value.numpy()
    except (TypeError, RuntimeError):  # bfloat16, sparse, on a device, or with a gradient
        return None
    return array if array.flags.c_contiguous else array.copy()


class RowPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _tokens:
            return _shared_class, (_tokens[value],)
        if type(value) is types.CoroutineType:
            value.close()
            raise TypeError("the function returned a coroutine; make it an async def that awaits this one")
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)
        if (array := numpy_of(value)) is not None:
            return tensor_of, (array,)
        return super().reducer_override(value)


def set_aside(buffers: list[memoryview], min_bytes: int) -> Callable[[pickle.PickleBuffer], bool]:
    """A pickler's `buffer_callback` that keeps large buffers out of the pickle, and appends them here."""

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= min_bytes:
            buffers.append(raw)
        return raw.nbytes < min_bytes

    return keep_in_band


def dump(value: Any) -> bytes:
    buffers: list[memoryview] = []
    file = io.BytesIO()
    RowPickler(file, protocol=5, buffer_callback=set_aside(buffers, _IN_PLACE_BYTES)).dump(value)
    at = 8 + 16 * (1 + len(buffers))
    index, parts = [at, file.tell()], list[Any]([file.getbuffer()])
    at += file.tell()
    for buffer in buffers:
        parts += [bytes(aligned(at) - at), buffer]
        index += [aligned(at), buffer.nbytes]
        at = aligned(at) + buffer.nbytes
    return b"".join([struct.pack(f"<{len(index) + 1}Q", 1 + len(buffers), *index), *parts])


def load(frame: NDArray[np.uint8] | bytes, copy: bool = True) -> Any:
    """Without `copy`, large arrays in the result are views of the frame."""
    data = np.frombuffer(frame, np.uint8) if isinstance(frame, bytes) else frame
    (count,) = struct.unpack_from("<Q", data.data)
    index = struct.unpack_from(f"<{2 * count}Q", data.data, 8)
    parts = [data[at : at + size] for at, size in zip(index[::2], index[1::2])]
    try:
        return pickle.loads(parts[0].data, buffers=[part.copy() if copy else part for part in parts[1:]])
    except (Exception, SystemExit) as error:  # a StopIteration would pass for the end of the rows
        raise CannotLoad(f"an object cannot be unpickled: {type(error).__name__}: {error}") from error

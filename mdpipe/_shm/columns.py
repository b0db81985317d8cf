"""One column of a chunk, in the three forms that it can take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mdpipe._shm import objects

_BULK_COPY_ROW_BYTES = 4096  # smaller rows are copied together; larger ones singly, to stay in cache

Values = NDArray[Any] | list[Any]
"""One column of several rows: an array whose first axis is the row, or a list with a value a row.

The two forms of the same rows must be interchangeable. In a list, Python numbers and regular lists
of them stand for NumPy arrays; strings, bytes, None, dicts and other objects stay what they are.
"""

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
"""Gives an uninitialised C-ordered array, (rows, ...), that lies in the output slot."""


class Dense:
    """Arrays of one shape and dtype; the first axis is the row."""

    __slots__ = ("array",)

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def slice(self, start: int, stop: int) -> Dense:
        return Dense(self.array[start:stop])

    def copied(self) -> Dense:
        return Dense(self.array.copy())

    def values(self) -> NDArray[Any]:
        return self.array

    def views(self) -> Iterable[Any]:
        array = self.array
        if array.ndim > 1:
            return array
        if len(array) > 16 and array.flags.carray:  # three times as fast as indexing
            return list(np.nditer(array, op_flags=["readwrite"]))
        return [array[row, ...] for row in range(len(array))]

    def copies(self) -> Iterable[Any]:
        if self.array.nbytes < _BULK_COPY_ROW_BYTES * len(self.array):
            return self.copied().views()
        return self.detached()

    def detached(self) -> Iterator[Any]:
        """A separate copy of each row, so that keeping one does not keep the memory of the others."""
        return (row.copy() for row in self.views())


class Ragged:
    """Arrays of one dtype and rank. `data` is their elements end to end, or the arrays themselves."""

    __slots__ = ("data", "dtype", "offsets", "shapes")

    def __init__(
        self,
        dtype: np.dtype[Any],
        shapes: NDArray[np.int64],
        offsets: NDArray[np.int64],
        data: NDArray[Any] | list[NDArray[Any]],
    ) -> None:
        self.dtype = dtype
        self.shapes = shapes
        self.offsets = offsets
        self.data = data

    @classmethod
    def of(cls, arrays: list[NDArray[Any]]) -> Ragged:
        shapes = np.array([array.shape for array in arrays], np.int64)
        return cls(arrays[0].dtype, shapes, offsets_of([array.size for array in arrays]), arrays)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0]) * self.dtype.itemsize

    def slice(self, start: int, stop: int) -> Ragged:
        data = self.data[start:stop] if isinstance(self.data, list) else self.data
        return Ragged(self.dtype, self.shapes[start:stop], self.offsets[start : stop + 1], data)

    def copied(self) -> Ragged:
        return Ragged(self.dtype, self.shapes.copy(), *_copied(self.offsets, self.data))

    def views(self) -> list[Any]:
        data = self.data
        if isinstance(data, list):
            return data
        flat = [data[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        if self.shapes.shape[1] == 1:
            return flat
        return [row.reshape(shape) for row, shape in zip(flat, self.shapes.tolist())]

    values = views

    def copies(self) -> Iterator[Any]:
        return (row.copy() for row in self.views())

    detached = copies


BlobKind = Literal["text", "bytes", "object"]


class Blobs:
    """Strings, bytes or pickled objects. `data` is their bytes end to end, or a list of them."""

    __slots__ = ("data", "kind", "offsets")

    def __init__(
        self, kind: BlobKind, offsets: NDArray[np.int64], data: NDArray[np.uint8] | list[bytes]
    ) -> None:
        self.kind = kind
        self.offsets = offsets
        self.data = data

    @classmethod
    def of(cls, kind: BlobKind, blobs: list[bytes]) -> Blobs:
        # Frames are padded, so that the arrays inside them are aligned.
        sizes = [objects.aligned(len(blob)) for blob in blobs] if kind == "object" else list(map(len, blobs))
        return cls(kind, offsets_of(sizes), blobs)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    def slice(self, start: int, stop: int) -> Blobs:
        data = self.data[start:stop] if isinstance(self.data, list) else self.data
        return Blobs(self.kind, self.offsets[start : stop + 1], data)

    def copied(self) -> Blobs:
        return Blobs(self.kind, *_copied(self.offsets, self.data))

    def _decoded(self, copy: bool) -> Iterator[Any]:
        blobs: Iterable[Any] = self.data
        if not isinstance(self.data, list):
            data = self.data if self.kind == "object" else self.data.data
            blobs = (data[start:stop] for start, stop in pairwise(self.offsets.tolist()))
        if self.kind == "object":
            return (objects.load(blob, copy) for blob in blobs)
        if self.kind == "bytes":
            return map(bytes, blobs)
        return (as_text(str(blob, "utf-8")) for blob in blobs)

    def views(self) -> Iterator[Any]:
        return self._decoded(copy=isinstance(self.data, list))

    def copies(self) -> Iterator[Any]:
        return self._decoded(copy=True)

    detached = copies

    def values(self) -> list[Any]:
        return list(self.views())


Column = Dense | Ragged | Blobs


def _copied(offsets: NDArray[np.int64], data: Any) -> tuple[NDArray[np.int64], Any]:
    """Offsets and data of their own, for a column whose data is one array."""
    return offsets - offsets[0], data[offsets[0] : offsets[-1]].copy()


def as_text(text: str) -> str:
    """A `str` that also has `.item()` and `.dtype`, as MindSpore's rows do. NumPy would drop final NULs."""
    return text if text.endswith("\0") else np.str_(text)


def offsets_of(sizes: list[int]) -> NDArray[np.int64]:
    return np.cumsum([0, *sizes], dtype=np.int64)

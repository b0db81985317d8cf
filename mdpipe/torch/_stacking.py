"""torch's default collation, with its large tensors made in the output slot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data._utils import collate

from mdpipe._shm.columns import Allocate
from mdpipe._shm.writer import IN_PLACE_BYTES

_EARLY_ROW_BYTES = 16 << 10  # from here, copying a sample while it is in cache pays for finding it
_MAX_DEPTH, _MAX_WIDTH = 4, 64  # of the containers that are searched
_WALKED = (tuple, list, dict)

_Place = dict[Any, "_Place"] | NDArray[Any]  # where in a sample its large arrays are, and where they go


def _is_dense(value: Any) -> bool:
    return not value.is_nested and value.layout is torch.strided


def stack_privately(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """As in torch's workers, but without the file in /dev/shm that they make for every tensor."""
    first = batch[0]
    if not _is_dense(first):
        return collate.collate_tensor_fn(batch)  # for its error
    return torch.stack(list(batch), out=first.new_empty((len(batch), *first.shape)))


def _is_stock() -> bool:
    """Whether nobody has registered a way of their own to collate tensors and what holds them."""
    known = collate.default_collate_fn_map
    return (
        known.get(torch.Tensor) in (collate.collate_tensor_fn, stack_privately)
        and known.get(np.ndarray) is collate.collate_numpy_array_fn
        and not any(kind in known for kind in _WALKED)
    )


def _numbers(value: Any) -> NDArray[Any] | None:
    if type(value) is torch.Tensor:
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, on a device, or with a gradient
            return None
    plain = type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative
    return value if plain else None


class Stacker:
    """Makes one batch of at most `rows` samples."""

    def __init__(self, allocate: Allocate, rows: int, default: bool) -> None:
        """`default` says that the samples will go to `collate` and nowhere else."""
        self.default = default and _is_stock()
        self._allocate = allocate
        self._rows = rows
        self._row = 0
        self._place: _Place | None = None
        self._arrays: dict[int, NDArray[Any]] = {}  # in the slot, by address

    def in_slot(self, data: memoryview) -> NDArray[np.uint8]:
        """The same bytes as one row of a column, copied unless they were made there."""
        array = np.frombuffer(data, np.uint8)
        if array.ctypes.data in self._arrays:
            return array[None]
        target = self._allocate((1, array.nbytes), array.dtype)
        target[0] = array
        return target

    def _reserve(self, nbytes: int) -> NDArray[np.uint8]:
        array: NDArray[np.uint8] = self._allocate((1, nbytes), np.dtype(np.uint8))[0]
        self._arrays[array.ctypes.data] = array
        return array

    def keep(self, sample: Any) -> Any:
        """The next sample, with its large arrays moved to their rows of the batch."""
        if not self._row and self.default:
            self._place = self._find(sample, _MAX_DEPTH)
        self._row += 1
        return sample if self._place is None else self._move(sample, self._place)

    def _find(self, value: Any, depth: int) -> _Place | None:
        if type(value) in _WALKED and depth and len(value) <= _MAX_WIDTH:
            members = value.items() if type(value) is dict else enumerate(value)
            found = {key: self._find(member, depth - 1) for key, member in members}
            return {key: place for key, place in found.items() if place is not None} or None
        array = _numbers(value) if getattr(value, "ndim", 0) else None
        if array is None or array.nbytes < max(_EARLY_ROW_BYTES, IN_PLACE_BYTES / self._rows):
            return None
        return self._reserve(self._rows * array.nbytes).view(array.dtype).reshape(self._rows, *array.shape)

    def _move(self, value: Any, place: _Place) -> Any:
        """What does not match the first sample stays as it is, for torch to judge."""
        if isinstance(place, np.ndarray):
            array, row = _numbers(value), place[self._row - 1]
            if array is None or (array.shape, array.dtype) != (row.shape, row.dtype):
                return value
            row[...] = array
            return row if array is value else torch.from_numpy(row)
        if type(value) not in _WALKED:
            return value
        members: Any = dict(value) if type(value) is dict else list(value)  # the dataset may keep its own
        for key, below in place.items():
            if key in (members if type(value) is dict else range(len(members))):
                members[key] = self._move(members[key], below)
        return type(value)(members)

    def collate(self, samples: Any) -> Any:
        functions = {**collate.default_collate_fn_map, torch.Tensor: self._stack}
        return collate.collate(samples, collate_fn_map=functions)

    def _stack(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        plain = _is_dense(first) and first.is_cpu and not first.is_quantized
        if (
            not plain
            or len(batch) * first.nbytes < IN_PLACE_BYTES
            or type(first.new_empty(0)) is not torch.Tensor
        ):
            return stack_privately(batch)
        shape, start, step = (len(batch), *first.shape), first.data_ptr(), first.nbytes
        moved = start in self._arrays and all(
            type(each) is torch.Tensor and each.data_ptr() == start + row * step
            for row, each in enumerate(batch)
        )
        nbytes = math.prod(shape) * first.element_size()
        memory = self._arrays[start][:nbytes] if moved else self._reserve(nbytes)
        target = torch.from_numpy(memory).view(first.dtype).view(shape)
        return target if moved else torch.stack(list(batch), out=target)

"""A batch of any structure as one row: its pickle in the first column, and each large array in its own."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mdpipe._ops.context import TaskContext
from mdpipe._plan.errors import Failure
from mdpipe._shm import objects
from mdpipe._shm.columns import Blobs, Dense
from mdpipe._shm.row_batch import RowBatch
from mdpipe._shm.writer import IN_PLACE_BYTES
from mdpipe.torch._stacking import Stacker

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}

# Values of `BatchResult.number` that bring no batch.
PASSES_TURN = -1  # a stream leaves out its turn in the first round after a resume
LOST_STATE = -2  # a new worker has replaced one whose dataset kept a state from earlier epochs


class BatchResult(NamedTuple):
    number: int  # the batch's place in its epoch; for an iterable dataset, which copy it is from
    batch: Any = None
    failure: Failure | None = None
    state: bytes | None = None  # a stream's own, after this batch
    last: bool = False  # its stream has ended
    digest: int | None = None  # of a stream's batches so far
    empty: bool = False  # it has no batch, and only brings a stream's last state


def _permuted(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return tensor.permute([order.index(axis) for axis in range(len(order))])


def _viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(dtype)


class _BatchPickler(objects.RowPickler):
    """As torch's loader, it keeps channels-last strides, and sends types that NumPy lacks without a copy."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad and not value.__dict__:
            if value.layout is not torch.strided or value.is_nested:
                return NotImplemented
            if not value.is_contiguous():  # channels-last stays so
                order = sorted(range(value.ndim), key=lambda axis: -value.stride(axis))
                if (turned := value.permute(order)).is_contiguous():
                    return _permuted, (turned, order)
            if value.is_floating_point() and value.element_size() <= 2 and value.dtype is not torch.float16:
                return _viewed, (value.view(_INTEGER_OF_SIZE[value.element_size()]), value.dtype)
        return super().reducer_override(value)


def unwrap(row: Sequence[Any]) -> BatchResult:
    return BatchResult(*pickle.loads(row[0], buffers=row[1:]))


class Outbox:
    """Adds results to a task's output. Those without a large array travel together."""

    def __init__(self, task: TaskContext) -> None:
        self._task = task
        self._keys: list[Sequence[int]] = []
        self._pickles: list[bytes] = []

    def add(self, key: Sequence[int], result: BatchResult, stacker: Stacker) -> None:
        large: list[memoryview] = []
        file = io.BytesIO()
        pickler = _BatchPickler(file, protocol=5, buffer_callback=objects.set_aside(large, IN_PLACE_BYTES))
        pickler.dump(tuple(result))
        arrays = [stacker.in_slot(buffer) for buffer in large]
        if arrays:
            self.flush()
        self._keys.append(key)
        self._pickles.append(file.getvalue())
        self._task.nbytes += file.tell()
        self._task.add(None, 1)
        if arrays:
            self.flush(arrays)

    def flush(self, arrays: Sequence[NDArray[np.uint8]] = ()) -> None:
        if self._keys:
            names = ("batch", *(f"array {number}" for number in range(len(arrays))))
            pickles = Blobs.of("bytes", self._pickles)
            self._task.nbytes -= pickles.nbytes  # already counted, and `add` counts them again
            self._task.add(
                RowBatch.of(np.array(self._keys, np.uint64), names, [pickles, *map(Dense, arrays)]), 0
            )
            self._keys, self._pickles = [], []

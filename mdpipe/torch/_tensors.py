"""Any mdpipe dataset as torch tensors, on the host or sent ahead to a device."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from mdpipe.dataset import Dataset
from mdpipe.dataset._handoff import Batches, each_array


def _tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    usable = array.dtype.isnative and array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else array.astype(array.dtype.newbyteorder("="), order="C"))


def _converted(batch: Any, finish: Callable[[torch.Tensor], Any]) -> Any:
    return each_array(
        batch, lambda value: finish(value if torch.is_tensor(value) else _tensor(value)), torch.Tensor
    )


class _ToCuda:
    """Pins and copies on a thread and a stream of its own, so that neither holds up a step."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device(
            "cuda", torch.cuda.current_device() if device.index is None else device.index
        )
        self._stream = torch.cuda.Stream(self._device)
        self._thread = ThreadPoolExecutor(1, "mdpipe-copy", torch.set_num_threads, (1,))

    def _copy(self, batch: Any) -> tuple[Any, Any]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            moved = _converted(batch, lambda tensor: tensor.pin_memory().to(self._device, non_blocking=True))
            return moved, self._stream.record_event()

    def __call__(self, batch: Any) -> Callable[[], Any]:
        copying = self._thread.submit(self._copy, batch)

        def arrive() -> Any:
            moved, copied = copying.result()
            current = torch.cuda.current_stream(self._device)
            current.wait_event(copied)
            # Or the allocator could give their memory to the next copy while this step still reads it.
            _converted(moved, lambda tensor: tensor.record_stream(current))
            return moved

        return arrive


def tensors(
    dataset: Dataset,
    device: torch.device | str | int | None = None,
    *,
    prefetch: int = 2,
    as_dict: bool = False,
) -> Batches:
    """A dataset's items with each numeric array as a tensor, which on the host shares the array's memory.

    With a `device`, `prefetch` items are on their way there ahead of the one in use. An item is a list
    with a value for each column, or with `as_dict` a dict by name. Text and other objects stay as they are.
    """
    target = torch.device("cpu" if device is None else device)
    if target.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, and torch finds no GPU")
        return Batches(dataset, _ToCuda(target), prefetch, as_dict)

    def send(batch: Any) -> Callable[[], Any]:
        moved = _converted(batch, lambda tensor: tensor.to(target))
        return lambda: moved

    return Batches(dataset, send, prefetch if target.type != "cpu" else min(prefetch, 0), as_dict)

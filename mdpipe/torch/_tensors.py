"""Any mdpipe dataset as torch tensors, on the host or sent ahead to a device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from mdpipe._kernels.offload import Finish
from mdpipe._shm.bfloat import is_bfloat16
from mdpipe._util.checks import check_bool
from mdpipe.dataset import Dataset
from mdpipe.dataset._handoff import Batches, Unfinished, each_array


def _tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    if is_bfloat16(array.dtype):
        return _tensor(array.view(np.int16)).view(torch.bfloat16)
    usable = array.dtype.isnative and array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else array.astype(array.dtype.newbyteorder("="), order="C"))


@functools.lru_cache(maxsize=64)
def _factors(finish: Finish, ndim: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(finish.factors(ndim)).to(device)


def _in_layout(x: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last) if channels_last and x.ndim == 4 else x


def _finished(x: torch.Tensor, finish: Finish, channels_last: bool) -> torch.Tensor:
    ndim = x.ndim
    if finish.transposes and finish.has_channels(ndim):  # first, while a value is one byte
        x = x.movedim(-1, -3)
        x = x if channels_last and ndim == 4 else x.contiguous()
    elif finish.adds_channel:
        x = x.unsqueeze(-3)
    if finish.dtype is not None:
        scale, shift = _factors(finish, ndim, x.device)
        x = x.to(torch.float32, copy=True).mul_(scale).add_(shift).to(getattr(torch, finish.dtype))
    return x


def _converted(batch: Any, move: Callable[[torch.Tensor], torch.Tensor], channels_last: bool) -> Any:
    def convert(value: Any) -> torch.Tensor:
        if isinstance(value, Unfinished):
            moved = each_array(value.array, lambda array: move(_tensor(array)))
            return _in_layout(_finished(moved, value.finish, channels_last), channels_last)
        return _in_layout(move(value if torch.is_tensor(value) else _tensor(value)), channels_last)

    return each_array(batch, convert, torch.Tensor, Unfinished)


class _ToCuda:
    """Pins and copies on a thread and a stream of its own, so that neither holds up a step."""

    def __init__(self, device: torch.device, channels_last: bool) -> None:
        self._channels_last = channels_last
        self._device = torch.device(
            "cuda", torch.cuda.current_device() if device.index is None else device.index
        )
        self._stream = torch.cuda.Stream(self._device)
        self._thread = ThreadPoolExecutor(1, "mdpipe-copy", torch.set_num_threads, (1,))

    def _copy(self, batch: Any) -> tuple[Any, Any]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            moved = _converted(
                batch, lambda x: x.pin_memory().to(self._device, non_blocking=True), self._channels_last
            )
            return moved, self._stream.record_event()

    def __call__(self, batch: Any) -> Callable[[], Any]:
        copying = self._thread.submit(self._copy, batch)

        def arrive() -> Any:
            moved, copied = copying.result()
            current = torch.cuda.current_stream(self._device)
            current.wait_event(copied)
            # Or the allocator could give their memory to the next copy while this step still reads it.
            each_array(moved, lambda tensor: tensor.record_stream(current), torch.Tensor)
            return moved

        return arrive


def tensors(
    dataset: Dataset,
    device: torch.device | str | int | None = None,
    *,
    prefetch: int = 2,
    as_dict: bool = False,
    channels_last: bool = False,
) -> Batches:
    """A dataset's items with each numeric array as a tensor, which on the host shares the array's memory.

    With a `device`, `prefetch` items are on their way there ahead of the one in use. An item is a list
    with a value for each column, or with `as_dict` a dict by name. Text and other objects stay as they are.
    With `channels_last`, tensors of four axes have that memory format. The device finishes the maps that
    were given `offload=True`.
    """
    check_bool("channels_last", channels_last)
    target = torch.device("cpu" if device is None else device)
    if target.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, and torch finds no GPU")
        return Batches(dataset, _ToCuda(target, channels_last), prefetch, as_dict, offloads=True)

    def send(batch: Any) -> Callable[[], Any]:
        moved = _converted(batch, lambda tensor: tensor.to(target), channels_last)
        return lambda: moved

    return Batches(
        dataset, send, prefetch if target.type != "cpu" else min(prefetch, 0), as_dict, offloads=True
    )

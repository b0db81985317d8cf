"""For JAX: a dataset's items as arrays on a device, or sharded over several."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from mdpipe._kernels.offload import Finish
from mdpipe.dataset import Dataset
from mdpipe.dataset._handoff import Batches, Unfinished, each_array

__all__ = ["arrays"]


def _put(target: Any, array: NDArray[Any]) -> Any:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    narrowed = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and dtype.itemsize < array.itemsize and not np.array_equal(narrowed, array):
        raise OverflowError(
            f"a value does not fit in {dtype}, which JAX makes of {array.dtype}; set jax_enable_x64"
        )
    if not isinstance(target, jax.sharding.Sharding):
        return jax.device_put(narrowed, target)
    try:
        if target.is_fully_addressable:
            return jax.device_put(narrowed, target)
        return jax.make_array_from_process_local_data(target, narrowed)
    except ValueError as error:
        raise ValueError(
            f"an array of shape {array.shape} cannot be sharded so; if it is an epoch's short last batch, "
            f"use drop_remainder=True: {error}"
        ) from error


@partial(jax.jit, static_argnums=1)
def _finished(x: Any, finish: Finish) -> Any:
    scale, shift = finish.factors(x.ndim)
    if finish.transposes and finish.has_channels(x.ndim):
        x = jax.numpy.moveaxis(x, -1, -3)
    elif finish.adds_channel:
        x = x[..., None, :, :]
    return x if finish.dtype is None else (x.astype("float32") * scale + shift).astype(finish.dtype)


def _convert(target: Any, value: Any) -> Any:
    if isinstance(value, Unfinished):
        return _finished(each_array(value.array, partial(_put, target)), value.finish)
    return _put(target, value)


def _offloads(device: Any) -> bool | str:
    """A sharding speaks of the finished array's axes, and the first is the only one that never moves."""
    if not isinstance(device, jax.sharding.Sharding) or len(device.device_set) == 1:
        return True
    by_batch = isinstance(device, jax.sharding.NamedSharding) and not any(device.spec[1:])
    return by_batch or "the sharding divides other axes than the batch's"


def arrays(dataset: Dataset, device: Any = None, *, prefetch: int = 2, as_dict: bool = False) -> Batches:
    """A dataset's items with each numeric array as a `jax.Array`, sent `prefetch` items ahead of their use.

    `device` is a device, a sharding, or None for JAX's default. A sharding over several processes makes
    one global array of the batches that they each read. An item is a list with a value for each column, or
    with `as_dict` a dict by name. Text and other objects stay on the host. The device finishes the maps
    that were given `offload=True`.
    """
    if not isinstance(device, jax.Device | jax.sharding.Sharding | None):
        raise TypeError(f"device must be a jax.Device, a jax.sharding.Sharding or None, not {device!r}")

    def send(item: Any) -> Callable[[], Any]:
        sent = each_array(item, partial(_convert, device), Unfinished)  # JAX copies in the background
        return lambda: sent

    return Batches(dataset, send, prefetch, as_dict, _offloads(device))

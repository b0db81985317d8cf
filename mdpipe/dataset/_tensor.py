"""What iterators give without `output_numpy`: NumPy values that also answer MindSpore's `asnumpy()`."""

from __future__ import annotations

from typing import Any

import numpy as np


class Tensor(np.ndarray):  # type: ignore[type-arg,unused-ignore]
    def asnumpy(self) -> Any:
        return self.view(np.ndarray)

    numpy = asnumpy

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is plain NumPy."""
        plain = array.view(np.ndarray)
        return plain if plain.ndim else plain[()]


class Text(np.str_):  # type: ignore[misc,unused-ignore]
    def asnumpy(self) -> Any:
        return np.array(str(self))

    numpy = asnumpy


def as_tensor(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        return value.view(Tensor)
    if kind is dict:
        return {key: as_tensor(each) for key, each in value.items()}
    return Text(value) if kind is np.str_ else value


def as_plain_array(value: Any) -> Any:
    """For MindSpore, which has no arrays of objects. A batch of PIL images is one."""
    array = np.asarray(value)
    return np.stack(list(map(as_plain_array, array))) if array.dtype.hasobject and array.ndim else array

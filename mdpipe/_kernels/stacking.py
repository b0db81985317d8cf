"""One column's rows as one array: stacked, or padded to a common shape. No value changes on the way."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdpipe._plan.errors import Fatal
from mdpipe._shm import promotion
from mdpipe._shm.builder import as_array, is_sparse_text
from mdpipe._shm.columns import Allocate
from mdpipe._shm.promotion import OBJECT, Array, for_dtype, is_masked, keeping_masks


class _Mismatch(Fatal):
    """The rows differ in shape, or in kind of value."""


def stack(name: str, values: Sequence[Any], allocate: Allocate = np.empty) -> Any:
    """One column's rows as a batch. What cannot be an array of numbers or text is an array of objects."""
    values = _without_mindspore(values)
    first = values[0]
    for kind, nul in ((str, "\0"), (bytes, b"\0")):
        if all(isinstance(value, kind) for value in values):
            # A fixed-width array drops final NULs.
            if is_sparse_text(values) or any(value.endswith(nul) for value in values):
                return _objects([v.item() if isinstance(v, np.generic) else v for v in values])
            return np.array(values)
    arrays: list[Any] = [as_array(value) for value in values]
    if all(array is not None for array in arrays):
        return _stack_arrays(name, arrays, allocate)
    if all(type(value) is dict and value.keys() == first.keys() for value in values):
        return {key: _stack_or_list(name, [value[key] for value in values]) for key in first}
    if type(first).__module__ == "torch" and all(type(value) is type(first) for value in values):
        return _stack_tensors(name, values)
    arrays = [_unusual_array(value) if array is None else array for value, array in zip(values, arrays)]
    if all(array is not None for array in arrays) and len({array.shape for array in arrays}) == 1:
        return keeping_masks(lambda parts: _stack_arrays(name, parts, np.empty), arrays)
    if all(map(is_masked, values)):
        _check_shapes(name, values)
    return _objects(values)


def _without_mindspore(values: Sequence[Any]) -> Sequence[Any]:
    if (tensor := getattr(sys.modules.get("mindspore"), "Tensor", None)) is None:
        return values
    return [value.asnumpy() if isinstance(value, tensor) else value for value in values]


def _objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def _unusual_array(value: Any, nulls: bool = False) -> Array | None:
    """An array for what `as_array` leaves alone: masked arrays, and numbers that NumPy would round.

    With `nulls`, a list may also have None in it.
    """
    if is_masked(value):
        return value  # type: ignore[no-any-return]
    if type(value) is int:
        return np.array(value, object)
    if type(value) not in (list, tuple):
        return None
    parts = []
    for member in value:
        part = np.array(None) if nulls and member is None else as_array(member)
        if part is None and (part := _unusual_array(member, nulls)) is None:
            return None
        parts.append(part)
    try:
        return keeping_masks(lambda arrays: _stack_arrays("", arrays, np.empty), parts)
    except _Mismatch:
        return None


def _stack_or_list(name: str, values: list[Any]) -> Any:
    try:
        return stack(name, values)
    except _Mismatch:
        return values


def _stack_tensors(name: str, tensors: Sequence[Any]) -> Any:
    torch = sys.modules["torch"]
    _check_shapes(name, tensors)
    whole = [not (each.is_floating_point() or each.is_complex()) for each in tensors]
    if len({each.dtype for each in tensors}) == 1 or not any(whole):
        return torch.stack(list(tensors))
    if not all(whole):  # torch would give the integers the floats' type, however narrow
        batch = torch.stack(list(tensors))
        if all(row.tolist() == each.tolist() for row, each, check in zip(batch, tensors, whole) if check):
            return batch
    arrays = [(each.float() if each.dtype == torch.bfloat16 else each).numpy(force=True) for each in tensors]
    batch = _stack_arrays(name, arrays, np.empty)
    return batch if batch.dtype == OBJECT else torch.from_numpy(batch)


def _check_shapes(name: str, arrays: Sequence[Any]) -> None:
    other = next((row for row, array in enumerate(arrays) if array.shape != arrays[0].shape), None)
    if other is not None:
        raise _Mismatch(
            f"column {name!r} has shape {tuple(arrays[0].shape)} in the first row of a batch and "
            f"{tuple(arrays[other].shape)} in its row {other}; resize them, or use padded_batch or collate_fn"
        )


def _common_dtype(name: str, arrays: Sequence[Array]) -> np.dtype[Any]:
    dtypes = {array.dtype for array in arrays if array.size}
    if len(dtypes) == 1:
        return dtypes.pop()
    if len({dtype.kind in "biufc" or dtype.kind for dtype in dtypes if dtype != OBJECT}) > 1:
        raise _Mismatch(f"column {name!r} mixes the types {sorted(map(str, dtypes))} in one batch")
    return promotion.common_dtype(arrays)


def _new_batch(shape: tuple[int, ...], dtype: np.dtype[Any], allocate: Allocate) -> Array:
    """A batch is one row of the op's output. Objects cannot lie in shared memory."""
    batch: Array = (np.empty if dtype.hasobject else allocate)((1, *shape), dtype)[0]
    return batch


def _stack_arrays(name: str, arrays: list[Array], allocate: Allocate) -> Array:
    _check_shapes(name, arrays)
    dtype = _common_dtype(name, arrays)
    if dtype == OBJECT:
        arrays = [for_dtype(array, dtype).astype(object) for array in arrays]
    batch = _new_batch((len(arrays), *arrays[0].shape), dtype, allocate)
    return np.stack(arrays, out=batch, casting="unsafe")


def pad(
    name: str, values: Sequence[Any], shape: Sequence[int | None] | None, fill: Any, allocate: Allocate
) -> Any:
    """A batch padded or cut to `shape`, where None stands for the longest.

    A row that is None, or empty with any number of axes, is all padding.
    """
    values = _without_mindspore(values)
    present = [value for value in values if value is not None]
    arrays: list[Any] = [as_array(value) for value in present]
    arrays = [_unusual_array(v, nulls=True) if a is None else a for v, a in zip(present, arrays)]
    if any(array is None or not array.ndim for array in arrays) or not (arrays or shape or fill is not None):
        return stack(name, values, allocate)
    ranks = {array.ndim for array in arrays if array.size} | ({len(shape)} if shape is not None else set())
    if len(ranks) > 1:
        raise Fatal(f"column {name!r} and its pad_info mix {sorted(ranks)} dimensions in one batch")
    rank = ranks.pop() if ranks else max((array.ndim for array in arrays), default=1)
    typed = max(arrays, key=lambda array: array.ndim) if arrays else np.asarray(0.0 if fill is None else fill)
    empty, given = np.empty((0,) * rank, typed.dtype), iter(arrays)
    rows = [empty if value is None or (array := next(given)).ndim != rank else array for value in values]
    longest = map(max, zip(*[row.shape for row in rows]))
    sizes = [most if size is None else size for most, size in zip(longest, shape or [None] * rank)]
    return keeping_masks(
        lambda parts: _pad_arrays(name, parts, sizes, fill, allocate),
        rows,
        lambda masks: _pad_arrays(name, masks, sizes, None, np.empty),
    )


def _padded_dtype(name: str, arrays: list[Array], cells: int, fill: Any) -> np.dtype[Any]:
    dtype = _common_dtype(name, arrays)
    if dtype.kind in "US":
        dtype = np.result_type(dtype, np.asarray(fill or "").astype(dtype.kind))
        sparse = promotion.mostly_padding(cells, dtype.itemsize, sum(array.nbytes for array in arrays))
        return OBJECT if sparse and dtype.itemsize > 1024 else dtype  # short words stay as they are
    wider = dtype if fill is None else promotion.with_room_for(fill, dtype)
    return wider if wider == dtype or all(promotion.fits(array, wider) for array in arrays) else OBJECT


def _pad_arrays(name: str, arrays: list[Array], sizes: list[int], fill: Any, allocate: Allocate) -> Array:
    shape = (len(arrays), *sizes)
    dtype = _padded_dtype(name, arrays, math.prod(shape), fill)
    batch = _new_batch(shape, dtype, allocate)
    if fill is None:
        fill = np.zeros((), max(arrays, key=np.size).dtype if dtype == OBJECT else dtype)
    batch[...] = fill
    if dtype.hasobject:
        arrays = [for_dtype(array, dtype) for array in arrays]
    for target, array in zip(batch, arrays):
        window = tuple(map(slice, map(min, array.shape, sizes)))
        target[window] = array[window]
    return batch

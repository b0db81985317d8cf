"""The source for data in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mdpipe._readers.slices import SlicesReader
from mdpipe._shm.promotion import is_masked, leaves
from mdpipe._util.checks import check_names
from mdpipe.sources._base import IndexedSource


def _has_large_floats(array: Any) -> bool:
    if not isinstance(array, np.ndarray):
        return False
    if array.dtype.hasobject:
        return any(map(_has_large_floats, array.flat))
    return array.dtype == np.float64 and bool((abs(array) >= 2**53).any())


def _from_array_like(values: Any) -> Any:
    """An array, or a list of rows where an array would round integers.

    pandas, Arrow and Polars convert integers to float64 when there are nulls or floats beside them.
    """
    if is_masked(values):
        return values
    array = np.asarray(values)
    if isinstance(values, np.ndarray) or not _has_large_floats(array):
        return array
    if hasattr(values, "notna"):
        rows = values.astype(object).where(values.notna(), None).to_numpy().tolist()
    elif to_list := getattr(values, "to_pylist", None) or getattr(values, "to_list", None):
        rows = to_list()
    else:
        return array
    return rows if any(type(leaf) is int and float(leaf) != leaf for leaf in leaves(rows)) else array


def _named_columns(data: Any, column_names: Any) -> dict[str, Any]:
    if isinstance(data, Mapping):
        names, columns = list(data), list(data.values())
    else:
        columns = list(data) if isinstance(data, tuple) else [data]
        names = [f"column_{number}" for number in range(len(columns))]
    if not columns:
        raise ValueError("data must not be empty")
    if column_names is None:
        named = check_names("the keys of data", names)
    else:
        named = check_names("column_names", column_names)
    if len(named) != len(columns):
        raise ValueError(
            f"column_names has {len(named)} names for {len(columns)} columns; "
            "a list or an array is one column, and a tuple or a dict several"
        )
    result = {}
    for name, values in zip(named, columns):
        if hasattr(values, "__array__") and np.ndim(values):
            values = _from_array_like(values)
        elif isinstance(values, str | bytes) or not isinstance(values, Sequence):
            raise TypeError(
                f"column {name!r} of data must be a list or an array, not {type(values).__name__}"
            )
        result[name] = values
    lengths = {name: len(values) for name, values in result.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns of data differ in length: {lengths}")
    if not lengths[named[0]]:
        raise ValueError("data must not be empty")
    return result


class NumpySlicesDataset(IndexedSource):
    """Rows of data in memory, sliced along the first axis.

    A list or an array is one column, and a tuple or a dict several. They are named by
    `column_names`, else by the dict's keys, else `column_0`, `column_1` and so on.
    Rows are shuffled afresh each epoch unless `shuffle=False` or a `sampler` is given.
    """

    def __init__(
        self,
        data: Any,
        column_names: str | Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        reader = SlicesReader(_named_columns(data, column_names))
        super().__init__(
            reader, "GeneratorOp", num_samples, num_parallel_workers, shuffle, sampler, num_shards, shard_id
        )

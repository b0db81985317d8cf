"""The source for rows that your own code makes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from mdpipe._ops.generator_source import GeneratorOp
from mdpipe._ops.indexed_source import ItemsOp
from mdpipe._util.checks import check_names
from mdpipe.dataset import _nodes
from mdpipe.dataset._graph import Node
from mdpipe.samplers import _check_shuffle, _select
from mdpipe.sources._arguments import refuse
from mdpipe.sources._base import Source, check_shards, limited, sampling


def _dtypes(column_types: Any, columns: tuple[str, ...]) -> list[np.dtype[Any]] | None:
    if column_types is None:
        return None
    if not isinstance(column_types, list | tuple) or len(column_types) != len(columns):
        raise ValueError(f"column_types must be a list with a type for each of {list(columns)}")
    # MindSpore's dtypes print as "Float32", "Bool" or "String".
    names = [
        str(each).lower() if type(each).__module__.startswith("mindspore") else each for each in column_types
    ]
    return [np.dtype(str if isinstance(name, str) and name == "string" else name) for name in names]


def _is_indexed(source: Any) -> bool:
    streams = any(cls.__name__ == "IterableDataset" for cls in type(source).__mro__)
    return (
        hasattr(source, "__getitem__")
        and hasattr(source, "__len__")
        and not streams
        and not isinstance(source, type)
        and getattr(type(source), "__getitem__", None) is not Source.__getitem__  # which is slow
    )


class GeneratorDataset(Source):
    """Rows from a Python object. A row is a tuple with a value for each of `column_names`, or one value.

    An object with `__getitem__` and `__len__` is read by a pool, and shuffled afresh each epoch unless
    `shuffle=False` or a `sampler` is given. A generator function or another iterable is read in order by
    one worker. To resume, it is run again up to its place, unless it or its iterator has `state_dict` and
    `load_state_dict`.

    `column_types` casts the values. `worker_init`, `max_workers` and `pinned` are as in `map`, and so are
    `concurrency` and `retries`, which need `__getitem__`. That may be `async def`.
    `python_multiprocessing` and `max_rowsize` have no effect.
    """

    def __init__(
        self,
        source: Any,
        column_names: str | Sequence[str] | None = None,
        column_types: Sequence[Any] | None = None,
        schema: None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: Any = None,
        batch_sampler: None = None,
        collate_fn: None = None,
        *,
        concurrency: int | Literal["auto"] | None = None,
        retries: int = 0,
        worker_init: Callable[[int], None] | None = None,
        max_workers: int | None = None,
        pinned: bool = False,
    ) -> None:
        refuse(schema=schema, batch_sampler=batch_sampler, collate_fn=collate_fn)
        if column_names is None:
            raise ValueError("column_names must be given")
        columns = check_names("column_names", column_names)
        types, init = (
            _dtypes(column_types, columns),
            _nodes.optional_function("worker_init", worker_init, awaited=True),
        )
        pool = _nodes.pool(num_parallel_workers, max_workers, pinned)
        if _is_indexed(source):
            chosen = _select(source, num_samples, shuffle, sampler, num_shards, shard_id)
            items = ItemsOp(columns, len(source), *sampling(chosen), source, types, init)
            calls = _nodes.calls(concurrency, retries, [source.__getitem__])
            super().__init__(replace(self._indexed_node("GeneratorOp", items, chosen, pool), calls=calls))
            return
        if (
            concurrency is not None
            or retries
            or inspect.isasyncgenfunction(source)
            or (hasattr(source, "__aiter__") and not hasattr(source, "__iter__"))
        ):
            raise ValueError(
                "concurrency, retries and async need a source with __getitem__ and __len__; for a stream, "
                "let it give the keys or URLs, and fetch them in a map"
            )
        if not callable(source) and not hasattr(source, "__iter__"):
            raise TypeError(
                "source must be a generator function, an iterable, or an object with __getitem__ and "
                f"__len__, not {type(source).__name__}"
            )
        shuffle = shuffle is not None and _check_shuffle(shuffle)
        if shuffle or sampler is not None:
            raise ValueError(
                f"{'shuffle' if shuffle else 'sampler'} needs a source with __getitem__ and __len__; "
                "to shuffle a stream, add .shuffle(buffer_size)"
            )
        op = GeneratorOp(source, columns, types, init, *check_shards(num_shards, shard_id))
        node = Node("GeneratorOp", op, (), columns, self._arguments())
        super().__init__(limited(node, num_samples))


class PaddedDataset(GeneratorDataset):
    """The given rows, in order. Add it to a dataset with `+`, so that the shards come out even."""

    def __init__(self, padded_samples: Sequence[Mapping[str, Any]]) -> None:
        if not isinstance(padded_samples, list) or not all(isinstance(row, dict) for row in padded_samples):
            raise TypeError(f"padded_samples must be a list of dicts, not {padded_samples!r:.80}")
        if not padded_samples:
            raise ValueError("padded_samples must not be empty")
        names = list(padded_samples[0])
        if others := [list(row) for row in padded_samples if set(row) != set(names)]:
            raise ValueError(f"padded_samples must all have the columns {names}, and one has {others[0]}")
        super().__init__([tuple(row[name] for name in names) for row in padded_samples], names, shuffle=False)

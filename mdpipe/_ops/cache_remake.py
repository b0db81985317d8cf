"""Rows that the source found in the store, and that were damaged or gone when the last op came for them.

The last op then runs all the ops on those rows by itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mdpipe._ops.cache import Cache, Link
from mdpipe._ops.cache_rows import Keys, keys_of
from mdpipe._ops.cache_watch import Subtask
from mdpipe._ops.context import TaskContext
from mdpipe._ops.counting import EditOp
from mdpipe._ops.rowwise import split_groups
from mdpipe._ops.split_source import SplitReaderOp
from mdpipe._plan.errors import Fatal
from mdpipe._readers.contract import Unreadable, read_split
from mdpipe._shm.builder import column_of
from mdpipe._shm.row_batch import RowBatch


def _failed(cause: str) -> Fatal:
    return Fatal(f"a row was lost from its cache, and cannot be made again as it was: {cause}")


def _read_splits(cache: Cache, keys: Keys) -> list[RowBatch]:
    reader, ids, found = cache.source.reader, cache.ids(keys), dict[int, list[Any]]()
    splits = cache.firsts.searchsorted(ids, side="right") - 1
    for split in np.unique(splits).tolist():
        wanted = sorted(set(ids[splits == split].tolist()), reverse=True)
        start = wanted[-1]
        for piece in read_split(reader, split, start - int(cache.firsts[split]), None):
            stop = start + (1 if isinstance(piece, Unreadable) else len(piece[0]))
            while wanted and wanted[-1] < stop:
                at = wanted.pop()
                if isinstance(piece, Unreadable):
                    raise _failed(str(piece.error))
                found[at] = [column_of(values[at - start : at - start + 1].copy()) for values in piece]
            start = stop
            if not wanted:
                break
        if wanted:
            raise _failed("its split has become shorter")
    names = tuple(reader.columns)
    return [RowBatch.of(keys[row : row + 1], names, found[at]) for row, at in enumerate(ids.tolist())]


def _through(task: TaskContext, link: Link, given: Any) -> Iterator[RowBatch]:
    node = task.host.plan.stages[link.stage]
    while len(given):
        done = Subtask(task, link.op, node, given, np.empty).run()
        if (failure := done.failure or next(iter(done.bad), None)) is not None:
            raise _failed(f"{link.name} failed{failure.where()}: {failure.cause}")
        yield from done.row_batches
        rows = done.units * node.traits.group
        if isinstance(given, list):
            given = [each for rest in list(split_groups(given, rows))[1:] for each in rest]
        else:
            given = given[rows:]


def remake(task: TaskContext, cache: Cache, keys: Keys) -> list[RowBatch]:
    rows: Any = keys
    for link in cache.chain[: cache.chain.index(cache.last) + 1]:
        if isinstance(link.op, EditOp):
            rows = [each.edit(link.op.old, link.op.new) for each in rows]
            continue
        if link.stage not in cache.started:
            cache.started.add(link.stage)
            link.op.start(0, 1)
        rows = (
            _read_splits(cache, keys)
            if isinstance(link.op, SplitReaderOp)
            else list(_through(task, link, rows))
        )
    if len(keys_of(rows)) != len(keys):
        raise _failed("a filter that kept it now drops it")
    return rows  # type: ignore[no-any-return]

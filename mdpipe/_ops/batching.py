"""Making batches: by reference where rows already lie together, and by copying where they do not."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mdpipe._kernels.stacking import pad, stack
from mdpipe._ops.context import TaskContext, as_row
from mdpipe._ops.keys import INDEX
from mdpipe._ops.op import ENDLESS, Length, Op
from mdpipe._ops.rowwise import describe_function, split_groups
from mdpipe._plan.errors import Fatal
from mdpipe._plan.traits import Traits
from mdpipe._schedule.groups import Groups
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm.builder import Verbatim, as_array, column_of
from mdpipe._shm.columns import Column, Dense
from mdpipe._shm.row_batch import RowBatch, merge, replaced_names

PadInfo = Mapping[str, tuple[Sequence[int | None] | None, Any]]


class BatchInfo:
    """Given to a callable batch size and to `per_batch_map`."""

    __module__ = "mdpipe"

    def __init__(self, epoch_num: int = 0, batch_num: int = 0) -> None:
        self._epoch_num = epoch_num
        self._batch_num = batch_num

    def get_epoch_num(self) -> int:
        """The epoch, counted from 0."""
        return self._epoch_num

    def get_batch_num(self) -> int:
        """The batch's number within the epoch, counted from 0."""
        return self._batch_num


@dataclass(eq=False)
class Collator:
    per_batch_map: Callable[..., Any] | None = None
    collate_fn: Callable[..., Any] | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    pad_info: PadInfo | None = None
    _warned: set[str] = field(default_factory=set, init=False, repr=False)

    @property
    def function(self) -> Callable[..., Any] | None:
        return self.per_batch_map or self.collate_fn

    def fingerprint(self) -> Any:
        return [
            self.function and describe_function(self.function),
            self.inputs,
            self.outputs,
            repr(self.pad_info),
        ]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.function])

    @property
    def names_its_columns(self) -> bool:
        """Whether only the function's result can show which columns a batch has."""
        return self.function is not None and self.outputs is None

    def _by_name(self, result: Any, names: tuple[str, ...]) -> dict[str, Any]:
        """The function's result as columns. `names` are `output_columns`, or else those of its inputs."""
        if self.names_its_columns and len(names) > 1:
            if isinstance(result, Mapping) and result and all(isinstance(key, str) for key in result):
                order = names if all(name in result for name in names) else ()
                return {key: result[key] for key in (*order, *result)}
            one_each = isinstance(result, tuple) or (isinstance(result, list) and len(result) == len(names))
            if self.collate_fn and not one_each:
                return {names[0]: result}
        return dict(zip(names, as_row(result, names)))

    def _check_fill(self, name: str, fill: Any, batch: Any) -> None:
        """MindSpore drops the fraction of a value that pads integers. We do too, and say so once."""
        integers = isinstance(batch, np.ndarray) and batch.dtype.kind in "biu"
        if integers and isinstance(fill, float | np.floating) and fill % 1 and name not in self._warned:
            self._warned.add(name)
            logging.getLogger("mdpipe").warning(
                "column %r holds %s, so its pad value %s loses its fraction; cast the column to float",
                *(name, batch.dtype, fill),
            )

    def collate(
        self,
        task: TaskContext,
        key: Sequence[int],
        number: int,
        columns: dict[str, Any],
        pad_info: PadInfo | None = None,
    ) -> RowBatch:
        """One batch, from a list of values for each column."""
        task.at = key
        keys = np.array([key], np.uint64)
        ready: Sequence[str] = ()
        if self.function is not None:
            inputs = self.inputs or tuple(columns)
            outputs = self.outputs or inputs
            if missing := [name for name in inputs if name not in columns]:
                raise Fatal(f"there is no column {missing[0]!r}; the columns are {list(columns)}")
            info = [BatchInfo(task.spec.pass_id[0], number)] if self.per_batch_map else []
            task.enter(int(task.hashes(keys)[0]), key[INDEX], self._seeder)
            made = self._by_name(self.function(*[columns[n] for n in inputs], *info), outputs)
            outputs = tuple(made)
            names = replaced_names(tuple(columns), inputs, outputs)
            columns = {name: made[name] if name in made else columns[name] for name in names}
            ready = [name for name in outputs if self.collate_fn or not isinstance(made[name], list | tuple)]
        pads = self.pad_info if pad_info is None else pad_info
        if pads and (missing := [name for name in pads if name not in columns]):
            raise Fatal(f"pad_info names {missing[0]!r}, and the columns are {list(columns)}")
        batches = []
        for name, values in columns.items():
            if name in ready:
                batch = Verbatim(values) if isinstance(values, list | tuple) else values
            elif pads is not None and (not pads or name in pads):
                shape, fill = pads.get(name, (None, None))
                batch = pad(name, values, shape, fill, task.allocate)
                self._check_fill(name, fill, batch)
            else:
                batch = stack(name, values, task.allocate) if len(values) else np.empty(0)
            batches.append(_one_row(batch, copy=name in ready))
        return RowBatch.of(keys, tuple(columns), batches)


def _one_row(batch: Any, copy: bool) -> Column:
    if not copy and isinstance(batch, np.ndarray) and as_array(batch) is not None:
        return Dense(batch[None])
    return column_of([batch])


def gather(row_batches: Sequence[RowBatch], copy: bool) -> dict[str, list[Any]]:
    names = row_batches[0].names
    if any(row_batch.names != names for row_batch in row_batches):
        other = next(row_batch.names for row_batch in row_batches if row_batch.names != names)
        raise Fatal(f"one batch has rows with the columns {list(names)} and rows with {list(other)}")
    columns = {name: [row_batch.column(name) for row_batch in row_batches] for name in names}
    return {
        name: [value for column in pieces for value in (column.copies() if copy else column.views())]
        for name, pieces in columns.items()
    }


def _fill_holes(group: list[RowBatch]) -> list[RowBatch]:
    """Replace each bad row by the next good row of its batch, or by the first good one if none follows."""
    following = next(row_batch for row_batch in group if row_batch.names).slice(0, 1)
    filled: deque[RowBatch] = deque()
    for row_batch in reversed(group):
        if row_batch.names:
            following = row_batch.slice(0, 1)
        filled.extendleft([row_batch] if row_batch.names else [following] * row_batch.rows)
    return list(filled)


def _alike(group: Sequence[RowBatch]) -> bool:
    if not all(row_batch.is_dense() and row_batch.names == group[0].names for row_batch in group):
        return False
    forms = {tuple((c.array.dtype, c.array.shape[1:]) for c in row_batch.columns()) for row_batch in group}  # type: ignore[union-attr]
    return len(forms) == 1


@dataclass(eq=False)
class BatchOp(Op):
    size: int
    drop_remainder: bool
    collator: Collator

    def traits(self) -> Traits:
        return Groups(group=self.size, batches=True)

    def batch_size(self) -> int:
        return self.size

    def length(self, inputs: Sequence[Length]) -> Length:
        rows = inputs[0]
        if rows is None or rows == ENDLESS:
            return rows
        return rows // self.size if self.drop_remainder else -(-rows // self.size)

    def fingerprint(self) -> Any:
        return [self.drop_remainder, self.collator.fingerprint()]

    def user_code(self) -> list[Any]:
        return [self.collator.function] if self.collator.function else []

    def run(self, task: TaskContext) -> None:
        plain = self.collator.function is None and self.collator.pad_info is None
        row_batches = deque(task.rows())
        while row_batches and not (task.units and task.is_full()):
            first = row_batches[0]
            whole = first.rows // self.size if plain and first.names and first.is_dense() else 0
            group = self._pop(row_batches, max(whole, 1) * self.size)
            rows = sum([row_batch.rows for row_batch in group])
            if whole:
                task.add(group[0].batched(self.size), whole)
            elif rows < self.size and self.drop_remainder:
                task.add(None, 1, [0])
            elif not any(row_batch.names for row_batch in group):
                task.add(first.slice(0, 1), 1)
            else:
                task.add(self._copy(task, _fill_holes(group), rows, plain), 1)

    @staticmethod
    def _pop(row_batches: deque[RowBatch], rows: int) -> list[RowBatch]:
        group = next(split_groups(row_batches, rows))
        for _ in group:
            last = row_batches.popleft()
        if group[-1].rows < last.rows:
            row_batches.appendleft(last.slice(group[-1].rows, last.rows))
        return group

    def _copy(self, task: TaskContext, group: list[RowBatch], rows: int, plain: bool) -> RowBatch:
        task.at = key = group[0].keys()[0].tolist()
        if plain and _alike(group):
            return (group[0] if len(group) == 1 else merge(group, task.allocate)).batched(rows)
        columns = gather(group, copy=self.collator.function is not None)
        return self.collator.collate(task, key, task.spec.units[task.units], columns)

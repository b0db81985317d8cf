"""Making batches: by reference where rows already lie together, and by copying where they do not."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mdpipe._ops.job import Fatal, Job, as_row
from mdpipe._ops.op import ENDLESS, Length, Op
from mdpipe._ops.rowwise import describe_function, split_groups
from mdpipe._ops.seeding import Seeder
from mdpipe._ops.stacking import pad, stack
from mdpipe._transport.block import Block, merge, replaced_names
from mdpipe._transport.builder import Verbatim, as_array, column_of
from mdpipe._transport.columns import Column, Dense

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
        job: Job,
        key: Sequence[int],
        number: int,
        columns: dict[str, Any],
        pad_info: PadInfo | None = None,
    ) -> Block:
        """One batch, from a list of values for each column."""
        job.at = key
        keys = np.array([key], np.uint64)
        ready: Sequence[str] = ()
        if self.function is not None:
            inputs = self.inputs or tuple(columns)
            outputs = self.outputs or inputs
            if missing := [name for name in inputs if name not in columns]:
                raise Fatal(f"there is no column {missing[0]!r}; the columns are {list(columns)}")
            info = [BatchInfo(job.work.pass_id[0], number)] if self.per_batch_map else []
            job.enter(int(job.hashes(keys)[0]), key[3], self._seeder)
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
                batch = pad(name, values, shape, fill, job.allocate)
                self._check_fill(name, fill, batch)
            else:
                batch = stack(name, values, job.allocate) if len(values) else np.empty(0)
            batches.append(_one_row(batch, copy=name in ready))
        return Block.of(keys, tuple(columns), batches)


def _one_row(batch: Any, copy: bool) -> Column:
    if not copy and isinstance(batch, np.ndarray) and as_array(batch) is not None:
        return Dense(batch[None])
    return column_of([batch])


def gather(blocks: Sequence[Block], copy: bool) -> dict[str, list[Any]]:
    names = blocks[0].names
    if any(block.names != names for block in blocks):
        other = next(block.names for block in blocks if block.names != names)
        raise Fatal(f"one batch has rows with the columns {list(names)} and rows with {list(other)}")
    columns = {name: [block.column(name) for block in blocks] for name in names}
    return {
        name: [value for column in pieces for value in (column.copies() if copy else column.views())]
        for name, pieces in columns.items()
    }


def _fill_holes(group: list[Block]) -> list[Block]:
    """Replace each bad row by the next good row of its batch, or by the first good one if none follows."""
    following = next(block for block in group if block.names).slice(0, 1)
    filled: deque[Block] = deque()
    for block in reversed(group):
        if block.names:
            following = block.slice(0, 1)
        filled.extendleft([block] if block.names else [following] * block.rows)
    return list(filled)


def _alike(group: Sequence[Block]) -> bool:
    if not all(block.is_dense() and block.names == group[0].names for block in group):
        return False
    forms = {tuple((c.array.dtype, c.array.shape[1:]) for c in block.columns()) for block in group}  # type: ignore[union-attr]
    return len(forms) == 1


@dataclass(eq=False)
class BatchOp(Op):
    size: int
    drop_remainder: bool
    collator: Collator

    def length(self, inputs: Sequence[Length]) -> Length:
        rows = inputs[0]
        if rows is None or rows == ENDLESS:
            return rows
        return rows // self.size if self.drop_remainder else -(-rows // self.size)

    def fingerprint(self) -> Any:
        return [self.drop_remainder, self.collator.fingerprint()]

    def user_code(self) -> list[Any]:
        return [self.collator.function] if self.collator.function else []

    def run(self, job: Job) -> None:
        plain = self.collator.function is None and self.collator.pad_info is None
        blocks = deque(job.rows())
        while blocks and not (job.units and job.is_full()):
            first = blocks[0]
            whole = first.rows // self.size if plain and first.names and first.is_dense() else 0
            group = self._pop(blocks, max(whole, 1) * self.size)
            rows = sum([block.rows for block in group])
            if whole:
                job.add(group[0].fold(self.size), whole)
            elif rows < self.size and self.drop_remainder:
                job.add(None, 1, [0])
            elif not any(block.names for block in group):
                job.add(first.slice(0, 1), 1)
            else:
                job.add(self._copy(job, _fill_holes(group), rows, plain), 1)

    @staticmethod
    def _pop(blocks: deque[Block], rows: int) -> list[Block]:
        group = next(split_groups(blocks, rows))
        for _ in group:
            last = blocks.popleft()
        if group[-1].rows < last.rows:
            blocks.appendleft(last.slice(group[-1].rows, last.rows))
        return group

    def _copy(self, job: Job, group: list[Block], rows: int, plain: bool) -> Block:
        job.at = key = group[0].keys()[0].tolist()
        if plain and _alike(group):
            return (group[0] if len(group) == 1 else merge(group, job.allocate)).fold(rows)
        columns = gather(group, copy=self.collator.function is not None)
        return self.collator.collate(job, key, job.work.units[job.units], columns)

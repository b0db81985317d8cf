"""What the ops that work on each row alone have in common."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from mdpipe._ops.job import Fatal, Job
from mdpipe._ops.kernels import is_builtin
from mdpipe._ops.op import Op
from mdpipe._transport.block import Block
from mdpipe._transport.columns import Column

_BY_REFERENCE_ROW_BYTES = 32 << 10


class RowOp(Op):
    def run(self, job: Job) -> None:
        for block in job.rows():
            while block.rows:
                if job.units and job.is_full():
                    return
                before = job.units
                if block.names:
                    self.run_block(job, block)
                else:
                    job.add(block, block.rows)
                if job.failure is not None:
                    return
                if job.units - before == block.rows:
                    break
                block = block.slice(job.units - before, block.rows)

    def run_block(self, job: Job, block: Block) -> None:
        """Do at least one row from the front."""
        raise NotImplementedError


def input_columns(block: Block, names: Sequence[str]) -> list[Column]:
    try:
        return [block.column(name) for name in names]
    except ValueError as error:
        raise Fatal(str(error)) from None


def split_groups(blocks: Iterable[Block], size: int) -> Iterator[list[Block]]:
    """Blocks cut again into groups of `size` rows; the last may be short."""
    group: list[Block] = []
    room = size
    for block in blocks:
        start = 0
        while start < block.rows:
            stop = min(block.rows, start + room)
            group.append(block.slice(start, stop))
            room, start = room - (stop - start), stop
            if not room:
                yield group
                group, room = [], size
    if group:
        yield group


def keep_rows(job: Job, block: Block, kept: list[int]) -> None:
    """Add some of a block's rows to the job. Small ones are copied together; large ones stay in place."""
    if 0 < len(kept) < block.rows and block.nbytes < _BY_REFERENCE_ROW_BYTES * block.rows:
        job.add(block.take(kept), 0)
        return
    for _, run in groupby(enumerate(kept), lambda pair: pair[1] - pair[0]):
        rows = [row for _, row in run]
        job.add(block.slice(rows[0], rows[-1] + 1), 0)


def describe_function(function: Any) -> str:
    """Stable between runs, for fingerprints."""
    if is_builtin(function):
        return repr(function)
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))

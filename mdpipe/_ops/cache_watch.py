"""Running an op whose rows will be kept, and seeing whether they could differ from one epoch to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mdpipe._ops.cache_rows import Keys, rows_in
from mdpipe._ops.context import Partial, TaskContext, perform
from mdpipe._ops.indexed_source import IndexedOp
from mdpipe._ops.op import Op
from mdpipe._plan.errors import Fatal
from mdpipe._plan.plan import PlanNode
from mdpipe._seeding import generators
from mdpipe._seeding.seeder import Seeder
from mdpipe._seeding.watching import Watch, can_watch
from mdpipe._shm.columns import Allocate
from mdpipe._shm.row_batch import RowBatch

_ADVICE = "so cache() would repeat one epoch's rows in all the others. Put cache() before it"


def refusal(name: str, what: str) -> str:
    return f"{name} {what}, {_ADVICE}"


class Subtask(TaskContext):
    """An op's share of a task. It seeds no generator, so that any change in one is a draw."""

    def __init__(
        self,
        task: TaskContext,
        op: Op,
        node: PlanNode,
        given: Sequence[RowBatch] | Keys | None,
        allocate: Allocate,
    ) -> None:
        """An indexed source is given keys, another op its input, and a split source nothing."""
        ops: list[Any] = list(task.host.ops)
        ops[node.stage] = _KeysGiven(op, given) if isinstance(op, IndexedOp) else op
        spec = task.spec if node is task.node else task.spec._replace(concurrency=1, detail=None)
        if isinstance(given, Sequence):
            spec = spec._replace(inputs=[[(each, 0, each.rows, ()) for each in given]])
        elif given is not None:
            spec = spec._replace(inputs=[])
        super().__init__(replace(task.host, ops=ops), node, spec, allocate)

    def run(self) -> Subtask:
        perform(self, lambda row_batch: row_batch)
        return self

    def enter(self, key: int, index: int, seeder: Seeder | None) -> None:
        super().enter(key, index, None)

    def each(
        self,
        call: Callable[..., Any],
        arguments: Callable[[], Iterable[Iterable[Any]]],
        keys: Keys,
        names: Sequence[str] | None,
        seeder: Seeder | None,
        allocate: Allocate,
        salt: int = 0,
    ) -> Partial:
        return super().each(call, arguments, keys, names, None, allocate, salt)

    def run_ahead(self, function: Callable[..., Any], calls: Iterable[Any], seeder: Seeder | None) -> None:
        super().run_ahead(function, calls, None)

    def call(self, function: Callable[..., Any], values: Sequence[Any], seeder: Seeder | None) -> Any:
        return super().call(function, values, None)

    def may_redo(self, seeder: Seeder, rows: int) -> int:
        return rows if self.caller is not None else 0


class _KeysGiven:
    def __init__(self, op: IndexedOp, keys: Any) -> None:
        self.run = lambda task: op.read_keys(task, keys)
        self.locate, self.user_code = op.locate, op.user_code


def _states(seeder: Seeder, with_globals: bool) -> list[Any]:
    shared = generators.global_states().values() if with_globals else ()
    return [*seeder.held_states(), *map(generators.state_hash, shared)]


def watched(task: TaskContext, seeder: Seeder, run: Callable[[Allocate], Subtask]) -> Subtask:
    """It is refused if it draws twice running: once may be an import, or a client's jitter after an error."""
    epoch = task.epoch
    outer = epoch.was_read, epoch.drew
    try:
        for allocate in (task.allocate, np.empty):
            epoch.was_read = epoch.drew = False
            watch = Watch(lambda: seeder.seed(0)) if can_watch() else None
            before = _states(seeder, watch is None)
            try:
                done = run(allocate)
            finally:
                drew = before != _states(seeder, watch is None)
                drew |= watch is not None and watch.end()
            if epoch.was_read:
                raise Fatal(refusal("it", "reads epoch()"))
            if not drew and not epoch.drew:
                return done
        raise Fatal(refusal("it", "draws random numbers"))
    finally:
        epoch.was_read, epoch.drew = outer


def _is_close(one: Any, other: Any) -> bool:
    """A model's sums may be rounded differently in a batch of another size."""
    if isinstance(one, dict) and isinstance(other, dict):
        return list(one) == list(other) and _is_close(list(one.values()), list(other.values()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_close, one, other))
    try:
        one, other = np.asarray(one), np.asarray(other)
    except (TypeError, ValueError, RuntimeError):
        return True
    if one.shape != other.shape or one.dtype.kind != other.dtype.kind:
        return False
    if one.dtype.kind in "fc":
        scale = float(np.abs(np.nan_to_num(one, posinf=0, neginf=0)).max(initial=0))
        return bool(np.allclose(one, other, rtol=0, atol=1e-2 * scale, equal_nan=True))
    return bool(one.dtype.hasobject or one.tobytes() == other.tobytes())


def check_alone(task: TaskContext, op: Op, given: RowBatch, made: RowBatch) -> None:
    """Refuse a batched function that gives another result for a row alone. Padding shows on a short one."""
    sizes = [given.slice(row, row + 1).columns() for row in range(given.rows)]
    row = min(reversed(range(given.rows)), key=lambda row: sum(column.nbytes for column in sizes[row]))
    alone = Subtask(task, op, task.node, [given.slice(row, row + 1)], np.empty).run()
    if alone.failure is None and not alone.bad:
        ((_, ours),), ((_, theirs),) = rows_in([made.slice(row, row + 1)]), rows_in(alone.row_batches)
        if not _is_close(ours, theirs):
            raise Fatal(refusal("its result for a row", "depends on the other rows of its group"))

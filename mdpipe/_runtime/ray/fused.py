"""Running a task on Ray whose input is not made yet: the sources and maps fused into its op run first."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mdpipe._ops.context import Host, TaskContext, describe, perform
from mdpipe._ops.rowwise import split_groups
from mdpipe._plan.errors import Failure
from mdpipe._plan.plan import PlanNode
from mdpipe._runtime.ray.placement import Fused, Unmapped, Unread
from mdpipe._schedule.task import PassId, Piece, TaskSpec, span_of
from mdpipe._shm.columns import Allocate
from mdpipe._shm.row_batch import RowBatch


class _Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _whole(row_batches: Sequence[RowBatch]) -> list[Piece]:
    return [(row_batch, 0, row_batch.rows, ()) for row_batch in row_batches]


class _Input:
    """One input of a task, made as far as the task's limits and the first failure allow."""

    def __init__(self, runner: FusedRunner, spec: TaskSpec, allocate: Allocate) -> None:
        self.row_batches: list[RowBatch] = []
        self.rows = 0
        self.complete = False
        self.failure: Failure | None = None
        self.bad: list[tuple[int, Failure]] = []  # with each row's place in this input
        self._runner = runner
        self._spec = spec
        self._allocate = allocate

    def make(self, pieces: list[Piece], node: PlanNode, open_body: Callable[[Any], RowBatch]) -> None:
        wanted, nbytes = sum(stop - start for _, start, stop, _ in pieces), 0
        deadline = time.monotonic() + self._spec.max_s
        unmade = any(type(body) is Unread or Unmapped in map(type, edits) for body, _, _, edits in pieces)
        try:
            for piece in pieces:
                for row_batch in self._follow(piece, open_body):
                    self.row_batches.append(row_batch)
                    self.rows += row_batch.rows
                    nbytes += row_batch.nbytes
                    full = nbytes >= self._spec.max_bytes or time.monotonic() > deadline
                    if (
                        unmade
                        and full
                        and self.rows < wanted
                        and self._ends_a_unit(row_batch, node.traits.group)
                    ):
                        return
            self.complete = True
        except _Failed as failed:
            self.failure = failed.failure
        except Exception as error:  # a rename or a projection of a column that is not there
            self.failure = describe(node.name, error, epoch=self._spec.pass_id[0])

    def _ends_a_unit(self, row_batch: RowBatch, group: int) -> bool:
        """Rows past the last whole unit are made again by the next task, so stop just after one."""
        return self.rows // group > (self.rows - row_batch.rows) // group

    def _follow(self, piece: Piece, open_body: Callable[[Any], RowBatch]) -> Iterator[RowBatch]:
        body, start, stop, edits = piece
        if type(body) is Unread:
            row_batches = self._read(body, body.units[start:stop], self.rows)
        else:
            row_batches = iter([open_body(body).slice(start, stop)])
        for edit in edits:
            row_batches = (
                self._map(edit, row_batches, self.rows)
                if type(edit) is Unmapped
                else self._edit(edit, row_batches)
            )
        return row_batches

    @staticmethod
    def _edit(edit: tuple[Any, ...], row_batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
        return (row_batch.edit(*edit) for row_batch in row_batches)

    def _read(self, source: Unread, units: Sequence[int], at: int) -> Iterator[RowBatch]:
        done = 0
        while done < len(units):
            task = self._run(source.stage, source.pass_id, units[done:], [])
            done += task.units
            yield from self._results(task, at + done)

    def _map(self, step: Unmapped, row_batches: Iterator[RowBatch], at: int) -> Iterator[RowBatch]:
        for row_batch in row_batches:
            done = 0
            while done < row_batch.rows:
                rest = row_batch.slice(done, row_batch.rows)
                task = self._run(step.stage, step.pass_id, range(rest.rows), [_whole([rest])])
                done += task.units
                yield from self._results(task, at + done)
            at += done

    def _run(
        self, stage: int, pass_id: PassId, units: Sequence[int], inputs: list[list[Piece]]
    ) -> TaskContext:
        spec = self._spec._replace(pass_id=pass_id, span=span_of(units), inputs=inputs)
        return self._runner.perform(self._runner.nodes[stage], spec, self._allocate)

    def _results(self, task: TaskContext, end: int) -> Iterator[RowBatch]:
        """A bad row is always its task's last, so its place in this input is `end - 1`."""
        self.bad += [(end - 1, bad) for bad in task.bad]
        yield from task.row_batches
        if task.failure is not None:
            raise _Failed(task.failure)


class FusedRunner:
    def __init__(self, host: Host) -> None:
        self.nodes = {node.stage: node for node in host.plan.root.walk() if isinstance(node.traits, Fused)}
        self._host = host

    def perform(self, node: PlanNode, spec: TaskSpec, allocate: Allocate) -> TaskContext:
        task = TaskContext(self._host, node, spec, allocate)
        perform(task, lambda row_batch: row_batch)
        return task

    def run(
        self, node: PlanNode, spec: TaskSpec, allocate: Allocate, open_body: Callable[[Any], RowBatch]
    ) -> TaskContext:
        """The result also has the fused ops' failure and bad rows, up to the last unit that was done."""
        inputs = [_Input(self, spec, allocate) for _ in spec.inputs]
        for each, pieces in zip(inputs, spec.inputs):
            each.make(pieces, node, open_body)
        ports = [each.row_batches for each in inputs]
        short = [each for each in inputs if not each.complete]
        first = min(short, key=lambda each: each.rows, default=None)
        if first is not None:
            spec = spec._replace(span=span_of(spec.units[: first.rows // node.traits.group]))
            if not spec.units:
                task = TaskContext(self._host, node, spec, allocate)
                task.failure = first.failure
                return task
            ports = [
                next(split_groups(row_batches, len(spec.units) * node.traits.group)) for row_batches in ports
            ]
        task = self.perform(
            node, spec._replace(inputs=[_whole(row_batches) for row_batches in ports]), allocate
        )
        task.bad[:0] = [bad for each in inputs for at, bad in each.bad if at < task.units * node.traits.group]
        if first is not None and task.failure is None and task.units == len(spec.units):
            task.failure = first.failure
        return task

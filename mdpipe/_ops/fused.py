"""Running a task on Ray whose input is not made yet: the sources and maps fused into its op run first."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mdpipe._ops.contracts import Allocate
from mdpipe._ops.job import Host, Job, describe, perform
from mdpipe._ops.rowwise import split_groups
from mdpipe._plan.errors import Failure
from mdpipe._plan.graph import Node
from mdpipe._plan.work import Fused, PassId, Piece, Unread, Work, span_of
from mdpipe._transport.block import Block


class _Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _whole(blocks: Sequence[Block]) -> list[Piece]:
    return [(block, 0, block.rows, ()) for block in blocks]


class _Input:
    """One input of a task, made as far as the task's limits and the first failure allow."""

    def __init__(self, runner: FusedRunner, work: Work, allocate: Allocate) -> None:
        self.blocks: list[Block] = []
        self.rows = 0
        self.complete = False
        self.failure: Failure | None = None
        self.bad: list[tuple[int, Failure]] = []  # with each row's place in this input
        self._runner = runner
        self._work = work
        self._allocate = allocate

    def make(self, pieces: list[Piece], node: Node, open_body: Callable[[Any], Block]) -> None:
        wanted, nbytes = sum(stop - start for _, start, stop, _ in pieces), 0
        deadline = time.monotonic() + self._work.max_s
        recipe = any(type(p[0]) is Unread or Fused in map(type, p[3]) for p in pieces)
        try:
            for piece in pieces:
                for block in self._follow(piece, open_body):
                    self.blocks.append(block)
                    self.rows += block.rows
                    nbytes += block.nbytes
                    full = nbytes >= self._work.max_bytes or time.monotonic() > deadline
                    if recipe and full and self.rows < wanted and self._ends_a_unit(block, node.group):
                        return
            self.complete = True
        except _Failed as failed:
            self.failure = failed.failure
        except Exception as error:  # a rename or a projection of a column that is not there
            self.failure = describe(node.name, error, epoch=self._work.pass_id[0])

    def _ends_a_unit(self, block: Block, group: int) -> bool:
        """Rows past the last whole unit are made again by the next task, so stop just after one."""
        return self.rows // group > (self.rows - block.rows) // group

    def _follow(self, piece: Piece, open_body: Callable[[Any], Block]) -> Iterator[Block]:
        body, start, stop, edits = piece
        if type(body) is Unread:
            blocks = self._read(body, body.units[start:stop], self.rows)
        else:
            blocks = iter([open_body(body).slice(start, stop)])
        for edit in edits:
            blocks = self._map(edit, blocks, self.rows) if type(edit) is Fused else self._edit(edit, blocks)
        return blocks

    @staticmethod
    def _edit(edit: Any, blocks: Iterator[Block]) -> Iterator[Block]:
        return (block.edit(*edit) for block in blocks)

    def _read(self, source: Unread, units: Sequence[int], at: int) -> Iterator[Block]:
        done = 0
        while done < len(units):
            job = self._run(source.stage, source.pass_id, units[done:], [])
            done += job.units
            yield from self._results(job, at + done)

    def _map(self, step: Fused, blocks: Iterator[Block], at: int) -> Iterator[Block]:
        for block in blocks:
            done = 0
            while done < block.rows:
                rest = block.slice(done, block.rows)
                job = self._run(step.stage, step.pass_id, range(rest.rows), [_whole([rest])])
                done += job.units
                yield from self._results(job, at + done)
            at += done

    def _run(self, stage: int, pass_id: PassId, units: Sequence[int], inputs: list[list[Piece]]) -> Job:
        work = self._work._replace(pass_id=pass_id, span=span_of(units), inputs=inputs)
        return self._runner.perform(self._runner.nodes[stage], work, self._allocate)

    def _results(self, job: Job, end: int) -> Iterator[Block]:
        """A bad row is always its job's last, so its place in this input is `end - 1`."""
        self.bad += [(end - 1, bad) for bad in job.bad]
        yield from job.blocks
        if job.failure is not None:
            raise _Failed(job.failure)


class FusedRunner:
    def __init__(self, host: Host) -> None:
        self.nodes = {node.stage: node for node in host.plan.root.walk() if node.fused}
        self._host = host

    def perform(self, node: Node, work: Work, allocate: Allocate) -> Job:
        job = Job(self._host, node, work, allocate)
        perform(job, lambda block: block)
        return job

    def run(self, node: Node, work: Work, allocate: Allocate, open_body: Callable[[Any], Block]) -> Job:
        """The job has the bad rows and the failure of every op in it, as far as its units reach."""
        inputs = [_Input(self, work, allocate) for _ in work.inputs]
        for each, pieces in zip(inputs, work.inputs):
            each.make(pieces, node, open_body)
        ports = [each.blocks for each in inputs]
        short = [each for each in inputs if not each.complete]
        first = min(short, key=lambda each: each.rows, default=None)
        if first is not None:
            work = work._replace(span=span_of(work.units[: first.rows // node.group]))
            if not work.units:
                job = Job(self._host, node, work, allocate)
                job.failure = first.failure
                return job
            ports = [next(split_groups(blocks, len(work.units) * node.group)) for blocks in ports]
        job = self.perform(node, work._replace(inputs=[_whole(blocks) for blocks in ports]), allocate)
        job.bad[:0] = [bad for each in inputs for at, bad in each.bad if at < job.units * node.group]
        if first is not None and job.failure is None and job.units == len(work.units):
            job.failure = first.failure
        return job

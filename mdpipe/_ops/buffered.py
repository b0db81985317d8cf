"""The base of the ops that keep rows between chunks: shuffle, mix, pack, and batches whose size varies.

Such an op only says which inputs make each output (`arrange`) and how (`assemble`). What it does next may
depend on nothing but the number of outputs so far, one integer (the mark), and the inputs that it has not
used up. The base holds the rows and reports to the trainer which inputs made each output, so every such op
resumes in the same way: it is fed its unused inputs again.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from mdpipe._ops.context import Sink, TaskContext
from mdpipe._ops.keys import HASH
from mdpipe._ops.op import ENDLESS, Length, Op
from mdpipe._plan.errors import Fatal
from mdpipe._plan.plan import BufferInfo
from mdpipe._plan.traits import Traits
from mdpipe._schedule.buffered import Buffered, BufferedInput, BufferedStart, Picks
from mdpipe._schedule.task import DONE, MORE
from mdpipe._seeding.draws import combine, keyed


class Row(NamedTuple):
    key: list[int]
    names: tuple[str, ...]  # none for a bad row's placeholder
    values: tuple[Any, ...]

    def value(self, name: str) -> Any:
        if name not in self.names:
            raise Fatal(f"there is no column {name!r}; the columns are {list(self.names)}")
        return self.values[self.names.index(name)]


Pick = tuple[Sequence[int], int]
"""The ids of an output's inputs, and a mark: how much of the last one was used, or 0 if all of it."""

Arrangement = Generator[Pick | int, None, None]  # an int asks for more of that input


class Port:
    """One input of the op. A row's id is its number in that input, times the inputs, plus the input's."""

    def __init__(self, number: int, ports: int, again: Sequence[int], start: int | None) -> None:
        self.number = number
        self.ids: deque[int] = deque()
        self.ended = False
        self.again = deque(again)  # on resume, the numbers of the earlier rows that arrive first
        self.first_round = math.inf  # see `BufferedInput`
        self._met_end = False
        self._ports = ports
        self.next = start or 0

    def name_next(self) -> int:
        if self.again:
            return self.again.popleft() * self._ports + self.number
        self.next += 1
        return (self.next - 1) * self._ports + self.number

    def wait(self) -> Generator[int, None, bool]:
        """Whether there is another row."""
        while not self.ids and not self.ended:
            yield self.number
        self._met_end = not self.ids
        return bool(self.ids)

    def taken(self) -> tuple[int, bool]:
        """How many rows the op has taken from its only input, and whether it has found that to be all."""
        return self.ids[0] if self.ids else self.next, self._met_end


class Buffer:
    """What an op's `arrange` works with."""

    def __init__(self, task: TaskContext, opening: BufferedStart) -> None:
        record, start, inputs, self.weights, self.handed = opening
        self.spans = dict(self.handed.get("spans", ()))
        self.task = task  # the current one
        self.rows: dict[int, Row] = {}
        self.ports = [Port(number, len(inputs), each.again, each.start) for number, each in enumerate(inputs)]
        self.record = record
        self.start: int | None = start
        self.number = start or 0  # of the next output
        self.mark: int = record["mark"]
        self.replaying = True

    def receive(self, task: TaskContext, op: BufferedOp) -> None:
        self.task, detail, spans = task, task.detail(BufferedInput), self.spans
        for port, rows in zip(self.ports, detail.first_rounds):
            port.first_round = rows
        for port, row_batches, ended in zip(self.ports, task.inputs, detail.ended):
            port.ended = ended
            for row_batch in row_batches:
                columns = [column.detached() for column in row_batch.columns()]
                for key, *values in zip(row_batch.keys().tolist(), *columns):
                    port.ids.append(name := port.name_next())
                    self.rows[name] = Row(key, row_batch.names, tuple(values))
                    if spans and key[HASH] in spans:
                        self.rows[name] = op.cut_down(self.rows[name], spans[key[HASH]])


class BufferedOp(Op):
    _pass: Buffer
    _steps: Iterator[Pick | int]

    def traits(self) -> Traits:
        return Buffered(keeps_count=self.reorders)

    def buffer_info(self) -> BufferInfo:
        return BufferInfo("buffer", "let that op hold fewer or smaller rows")

    @abstractmethod
    def arrange(self, state: Buffer) -> Arrangement: ...

    def assemble(self, state: Buffer, sink: Sink, rows: list[Row], number: int, mark: int) -> None:
        """Add output `number` to the sink. `mark` is the one that the output before it left.

        It must not read `state.rows`: a resume also calls it alone, to remake a row that a later buffer held.
        """
        sink.add(*rows[0])

    def cut_down(self, row: Row, spans: Sequence[Sequence[Any]]) -> Row:
        """For an op whose kind has `cuts_rows`: just these parts of a row. Other ranks used the rest."""
        raise NotImplementedError

    def _all_steps(self, state: Buffer) -> Arrangement:
        """On resume: take in the earlier rows, remake the outputs that a later buffer held, then go on."""
        for port in state.ports:
            while port.again:
                if port.ended:
                    raise Fatal("its input gave fewer rows than before, so the stream cannot be continued")
                yield port.number
        for number, ids, mark in state.record["recipes"]:
            state.number, state.mark = number, mark
            yield ids, 0
        spent = {name for _, ids, _ in state.record["recipes"] for name in ids} - set(state.record["held"])
        for port in state.ports:
            port.ids = deque(name for name in port.ids if name not in spent)
        for name in spent:
            del state.rows[name]
        state.replaying, state.number, state.mark = False, state.start or 0, state.record["mark"]
        if state.start is not None:
            yield from self.arrange(state)

    def run(self, task: TaskContext) -> None:
        if (start := task.detail(BufferedInput).start) is not None:
            self._pass = Buffer(task, start)
            self._steps = self._all_steps(self._pass)
        state, sink = self._pass, Sink(task, task.spec.max_rows)
        state.receive(task, self)
        used: list[int] = []
        ends: list[int] = []
        marks: list[int] = []
        taken: list[tuple[int, bool]] = []
        reports_taken = task.node.follows_mix and len(state.ports) == 1
        task.needs = DONE
        try:
            for step in self._steps:
                if isinstance(step, int):
                    task.needs = step
                    break
                ids, mark = step
                try:
                    rows = [state.rows[name] for name in ids]
                except KeyError as spent:
                    raise Fatal(f"`arrange` yielded row {spent}, which an earlier output used up") from None
                self.assemble(state, sink, rows, state.number, state.mark)
                if not state.replaying:
                    for name in ids[:-1] if mark else ids:
                        del state.rows[name]
                    used += ids
                    ends.append(len(used))
                    marks.append(mark)
                    if reports_taken:
                        taken.append(state.ports[0].taken())
                    state.number, state.mark = state.number + 1, mark
                if sink.is_full():
                    task.needs = MORE
                    break
        finally:
            sink.flush()
            task.progress = Picks(used, ends, marks, taken) if ends else None


def draw_key(state: Buffer) -> int:
    """The op's random key for this pass. It omits the source, so that zipped shuffles stay paired."""
    return combine(state.task.pass_key(), state.task.node.rng_id.distance)


def draws_from(key: int, start: int) -> Iterator[int]:
    for first in count(start, 1024):
        yield from keyed(key, np.arange(first, first + 1024)).tolist()


def unknown_length(inputs: Sequence[Length]) -> Length:
    return ENDLESS if all(length == ENDLESS for length in inputs) else None

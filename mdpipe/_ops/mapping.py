"""The ops that work row by row: map, filter, flat_map and zip."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.contracts import Allocate, Values
from mdpipe._ops.draws import Draws, combine
from mdpipe._ops.job import Fatal, Job, Partial, Sink, as_row
from mdpipe._ops.kernels import Chain, compile_chain, flatten, is_builtin
from mdpipe._ops.kernels.transform import call_in_order
from mdpipe._ops.op import ENDLESS, Length, Op
from mdpipe._ops.order import permute
from mdpipe._ops.seeding import Seeder
from mdpipe._transport.block import Block
from mdpipe._transport.builder import column_of
from mdpipe._transport.columns import Column, Dense

_MAX_RAGGED_ROWS = 64  # compressed rows can grow a hundredfold, so a chunk of them is run in parts
_OVERRUN = 2  # past this many times a chunk's byte limit, rows that were begun are left for the next task
_BY_REFERENCE_ROW_BYTES = 32 << 10


def _input_columns(block: Block, names: Sequence[str]) -> list[Column]:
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


class _RowOp(Op):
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


@dataclass(eq=False)
class MapOp(_RowOp):
    operations: Sequence[Callable[..., Any]]
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...] | None
    worker_init: Callable[[int], None] | None = None
    _row_bytes: int = field(default=0, init=False)  # of the latest results

    def fingerprint(self) -> Any:
        return [self.inputs, self.outputs, [describe_function(each) for each in flatten(self.operations)]]

    def user_code(self) -> list[Any]:
        return [each for each in flatten(self.operations) if not is_builtin(each)]

    @cached_property
    def _segments(self) -> list[Chain | list[Any]]:
        """Runs of built-in transforms, compiled, and runs of the user's functions."""
        runs = [(builtin, list(run)) for builtin, run in groupby(flatten(self.operations), is_builtin)]
        return [compile_chain(run) if builtin else run for builtin, run in runs]

    @cached_property
    def _seeder(self) -> dict[int, Seeder]:
        """By the number of the segment."""
        return {n: Seeder(each) for n, each in enumerate(self._segments) if not isinstance(each, Chain)}

    def prepare(self) -> None:
        for segment in self._segments:
            if isinstance(segment, Chain):
                segment.prepare()
        super().prepare()

    def run_block(self, job: Job, block: Block) -> None:
        inputs = self.inputs or block.names[:1]
        job.at = block.keys()[0].tolist()
        if min(self._seeder, default=len(self._segments)) >= len(self._segments) - 1:
            self._run_from(0, job, block, inputs, _input_columns(block, inputs))
            return
        # Rows that a user's function has made are finished even past the byte limit, so start few enough.
        room = (job.work.max_bytes - job.nbytes) // self._row_bytes if self._row_bytes else 1
        block = block.slice(0, 1 if job.node.stateful else max(1, min(room, block.rows)))
        units, nbytes = job.units, job.nbytes
        self._run_from(0, job, block, inputs, _input_columns(block, inputs))
        self._row_bytes = max(1, (job.nbytes - nbytes) // max(1, job.units - units))

    def _run_from(
        self, number: int, job: Job, block: Block, inputs: Sequence[str], columns: list[Column]
    ) -> None:
        """Take rows from the front of `columns` through the segment of this number, and all later ones."""
        segment, outputs = self._segments[number], self.outputs or inputs
        last = number == len(self._segments) - 1
        called = number > min(self._seeder, default=number)  # stopping would waste a user's function's calls
        while True:
            keys, before = block.keys(), job.units
            if isinstance(segment, Chain):
                done = _run_chain(job, segment, columns, keys, job.allocate if last else np.empty, number)
            else:
                deadline, job.deadline = job.deadline, math.inf if called else job.deadline
                names = outputs if last else None
                done = _run_functions(job, segment, self._seeder[number], columns, keys, names, number)
                job.deadline = deadline
            if done.rows and last:
                as_row(tuple(done.columns), outputs)
                job.add(block.slice(0, done.rows).replace(inputs, outputs, done.columns), done.rows)
            elif done.rows:
                self._run_from(number + 1, job, block.slice(0, done.rows), inputs, done.columns)
            if job.units - before < done.rows or job.failure is not None or job.bad:
                return
            if done.error is not None:
                job.fail_unit(done.error, keys[done.rows])
                return
            if not called or done.rows == block.rows or job.nbytes > _OVERRUN * job.work.max_bytes:
                return
            columns = [column.slice(done.rows, block.rows) for column in columns]
            block = block.slice(done.rows, block.rows)


def _run_chain(
    job: Job, chain: Chain, columns: list[Column], keys: NDArray[np.uint64], allocate: Allocate, salt: int
) -> Partial:
    if not all(isinstance(column, Dense) for column in columns):
        keys = keys[: max(_MAX_RAGGED_ROWS, job.node.align)]
    hashes = job.hashes(keys, salt) if any(step.draws for step in chain.steps) else keys[:, 0]

    def run(start: int, stop: int, allocate: Allocate) -> list[Values]:
        values = [column.slice(start, stop).values() for column in columns]
        return chain.run(values, Draws(hashes[start:stop]), allocate)

    return job.together(run, keys, allocate)


def _run_functions(
    job: Job,
    functions: list[Any],
    seeder: Seeder,
    columns: list[Column],
    keys: NDArray[np.uint64],
    outputs: Sequence[str] | None,
    salt: int,
) -> Partial:
    """Without `outputs`, built-ins follow, and the first result shows how many values they get."""
    call = functions[0] if len(functions) == 1 else lambda *values: call_in_order(functions, values)
    # What an earlier segment made is this job's own, and needs no second copy.
    own = salt > 0 and all(isinstance(c, Dense) and c.array.flags.writeable for c in columns)
    own = own and not job.may_redo(seeder, len(keys))

    def rows() -> Iterator[tuple[Any, ...]]:
        return zip(*[column.views() if own else column.copies() for column in columns])

    allocate = np.empty if outputs is None else job.allocate
    return job.each(call, rows, keys, outputs, seeder, allocate, salt)


def describe_function(function: Any) -> str:
    """Stable between runs, for fingerprints."""
    if is_builtin(function):
        return repr(function)
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


@dataclass(eq=False)
class BatchedMapOp(Op):
    """The function takes a list for each input column, and returns as long a list for each output."""

    operations: Sequence[Callable[..., Any]]
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...] | None
    worker_init: Callable[[int], None] | None = None

    def fingerprint(self) -> Any:
        return [self.inputs, self.outputs, [describe_function(each) for each in self.operations]]

    def user_code(self) -> list[Any]:
        return list(self.operations)

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder(self.operations)

    def run(self, job: Job) -> None:
        for group in split_groups(job.rows(), job.node.group):
            good = [block for block in group if block.names]
            try:
                results = deque(self._call(job, good)) if good else deque[Block]()
                blocks = [results.popleft() if block.names else block for block in group]
            except job.host.passes:
                raise
            except BaseException as error:
                blocks = self._singly(job, group, error)
            for block in blocks:
                job.add(block, 0)
            job.add(None, 1, [sum(block.rows for block in blocks)])
            if job.is_full():
                return

    def _call(self, job: Job, blocks: list[Block]) -> list[Block]:
        inputs = self.inputs or blocks[0].names[:1]
        outputs = self.outputs or inputs
        keys, rows = blocks[0].keys()[:1], sum(block.rows for block in blocks)
        job.at = keys[0].tolist()
        columns = zip(*[_input_columns(block, inputs) for block in blocks])
        lists = tuple([value for column in pieces for value in column.copies()] for pieces in columns)
        job.enter(int(job.hashes(keys, rows)[0]), int(keys[0, 3]), self._seeder)
        results = as_row(call_in_order(self.operations, lists), outputs)
        if any(not hasattr(values, "__len__") or len(values) != rows for values in results):
            raise Fatal(f"a batched function must return one value for each of its {rows} rows")
        made = [column_of(values, job.max_row_bytes) for values in results]
        done, start = [], 0
        for block in blocks:
            done.append(block.replace(inputs, outputs, [c.slice(start, start + block.rows) for c in made]))
            start += block.rows
        return done

    def _singly(self, job: Job, group: list[Block], error: BaseException) -> list[Block]:
        """Find the rows at fault. If none fails alone, the group as a whole is to blame."""
        if isinstance(error, Fatal) or job.node.stateful:
            raise error
        blocks, known = [], len(job.bad)
        for (row,) in split_groups(group, 1):
            try:
                blocks += self._call(job, [row]) if row.names else [row]
            except job.host.passes:
                raise
            except BaseException as own:
                hole = job.reject(own, row.keys()[0])
                blocks += [] if hole is None else [hole]
                if job.failure is not None:
                    return blocks
        if len(job.bad) == known:
            job.at = group[0].keys()[0].tolist()
            raise error
        return blocks


def _keep(job: Job, block: Block, kept: list[int]) -> None:
    """Small rows are gathered; large ones travel by reference, as runs."""
    if 0 < len(kept) < block.rows and block.nbytes < _BY_REFERENCE_ROW_BYTES * block.rows:
        job.add(block.take(kept), 0)
        return
    for _, run in groupby(enumerate(kept), lambda pair: pair[1] - pair[0]):
        rows = [row for _, row in run]
        job.add(block.slice(rows[0], rows[-1] + 1), 0)


@dataclass(eq=False)
class FilterOp(_RowOp):
    predicate: Callable[..., Any]
    inputs: tuple[str, ...] | None

    def length(self, inputs: Sequence[Length]) -> Length:
        return ENDLESS if inputs[0] == ENDLESS else None

    def fingerprint(self) -> Any:
        return [self.inputs, describe_function(self.predicate)]

    def user_code(self) -> list[Any]:
        return [self.predicate]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.predicate])

    def run_block(self, job: Job, block: Block) -> None:
        keys, predicate = block.keys(), self.predicate
        job.at = keys[0].tolist()
        columns = _input_columns(block, self.inputs or block.names)
        done = job.each(
            lambda *values: bool(predicate(*values)),
            lambda: zip(*[column.copies() for column in columns]),
            keys,
            ["keep"],
            self._seeder,
            np.empty,
        )
        if done.rows:
            verdicts = np.asarray(done.columns[0].values())
            _keep(job, block.slice(0, done.rows), np.flatnonzero(verdicts).tolist())
            job.add(None, done.rows, verdicts.astype(int).tolist())
        if done.error is not None:
            job.fail_unit(done.error, keys[done.rows])


@dataclass(eq=False)
class SplitOp(Op):
    """Keeps the rows whose place in a fixed permutation falls within a range."""

    size: int
    key: int | None  # None: no permutation
    low: int
    high: int

    def length(self, inputs: Sequence[Length]) -> Length:
        return self.high - self.low

    def fingerprint(self) -> Any:
        return [self.size, self.key, self.low, self.high]

    def run(self, job: Job) -> None:
        places = np.array(job.work.units, np.int64)
        if places[-1] >= self.size:
            raise Fatal(f"it has more than the {self.size} rows that were counted when it was split")
        places = places if self.key is None else permute(self.size, self.key, places)
        verdicts = (places >= self.low) & (places < self.high)
        for block in job.rows():
            own = verdicts[job.units : job.units + block.rows]
            _keep(job, block, np.flatnonzero(own).tolist())
            job.add(None, block.rows, own.astype(int).tolist())


@dataclass(eq=False)
class FlatMapOp(_RowOp):
    """The function returns a dataset, which `open_rows` runs in this process, or any iterable of rows."""

    function: Callable[..., Any]
    open_rows: Callable[[Any, int], Iterable[tuple[tuple[str, ...], Sequence[Any]]] | None]

    def length(self, inputs: Sequence[Length]) -> Length:
        return ENDLESS if inputs[0] == ENDLESS else None

    def fingerprint(self) -> Any:
        return describe_function(self.function)

    def user_code(self) -> list[Any]:
        return [self.function]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.function])

    def run_block(self, job: Job, block: Block) -> None:
        keys = block.keys()
        rows = zip(*[column.copies() for column in block.columns()])
        for row, (hashed, key, values) in enumerate(zip(job.hashes(keys).tolist(), keys.tolist(), rows)):
            sink, blocks = Sink(job, None), len(job.blocks)
            try:
                job.enter(hashed, key[3], self._seeder)
                result = self.function(*values)
                made = self.open_rows(result, hashed)
                if made is None:
                    made = ((block.names, as_row(each, block.names)) for each in result)
                for names, made_values in made:
                    sink.add((combine(key[0], sink.rows), *key[1:]), names, made_values)
                sink.flush()
            except job.host.passes:
                raise
            except BaseException as error:
                del job.blocks[blocks:]
                job.fail_unit(error, keys[row])
                return
            job.add(None, 1, [sink.rows])
            if job.is_full():
                return


class ZipOp(Op):
    def length(self, inputs: Sequence[Length]) -> Length:
        known = [length for length in inputs if length is not None]
        return min(known) if len(known) == len(inputs) else None

    def run(self, job: Job) -> None:
        ports = [deque(job.rows(port)) for port in range(len(job.inputs))]
        while all(ports):
            rows = min(port[0].rows for port in ports)
            fronts = [port.popleft() for port in ports]
            for port, front in zip(ports, fronts):
                if front.rows > rows:
                    port.appendleft(front.slice(rows, front.rows))
            joined, *others = [front.slice(0, rows) for front in fronts]
            hole = next((block for block in (joined, *others) if not block.names), None)
            job.at = joined.keys()[0].tolist()
            for other in others:
                joined = joined.join(other)
            job.add(joined if hole is None else hole, rows)

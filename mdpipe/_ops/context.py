"""One task inside a worker: its input, its limits, its results, and the rows that failed."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat, takewhile
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.keys import HASH, INDEX, POSITION, SOURCE, STAGE_MASK
from mdpipe._plan.errors import Failure, Fatal, Poisoned
from mdpipe._plan.plan import Calls, Plan, PlanNode
from mdpipe._schedule.task import DONE, TaskResult, TaskSpec
from mdpipe._seeding import epochs
from mdpipe._seeding.draws import Keys, combine, current, scramble
from mdpipe._seeding.seeder import Seeder, restore_held
from mdpipe._seeding.unseeded import unseeded
from mdpipe._shm import objects
from mdpipe._shm.builder import ColumnBuilder, RowTooLarge, column_of
from mdpipe._shm.columns import Allocate, Column, Values
from mdpipe._shm.row_batch import RowBatch, merge
from mdpipe._shm.segment import ROW_INDEX, ROW_KEY

if TYPE_CHECKING:
    from mdpipe._calls.caller import Caller

_SMALL_BATCH_BYTES = 128 << 10  # below this, copying a block costs less than a separate hop for it
_FEW_COLUMNS = 8
_MAX_TEXT = 20_000
_NUMBER_TYPES = frozenset(np.dtype(code).type for code in "bBhHiIlLefd")

_T = TypeVar("_T")


class _TooMany(Exception):
    def __init__(self, rows: int) -> None:
        self.rows = rows


class Runnable(Protocol):
    """What a job needs of an `Op`."""

    def start(self, worker: int, pool_size: int) -> None: ...
    def run(self, task: TaskContext) -> None: ...
    def locate(self, position: int, index: int) -> str | None: ...
    def user_code(self) -> list[Any]: ...


@dataclass(frozen=True)
class Host:
    """Where ops run."""

    plan: Plan
    ops: Sequence[Runnable]
    status: MutableSequence[int] | memoryview  # the key and index of the row being run, for others to see
    passes: tuple[type[BaseException], ...] = ()  # exceptions that are not about a row


@dataclass
class Partial:
    """Columns for the first `rows` rows, and the error of the next one if that is why it stopped."""

    columns: list[Column]
    rows: int
    error: BaseException | None = None


def pass_key(seed: int, pass_id: Sequence[int]) -> int:
    """The random key of a pass over the data: of its seed, its epoch and each `repeat`'s count.

    Repeats are numbered from the source and a count of 0 is left out, so appending one changes no draw.
    """
    epoch, *repeats = pass_id
    return combine(seed, epoch, *(x for p in enumerate(repeats[::-1]) if p[1] for x in p))


class TaskContext:
    def __init__(self, host: Host, node: PlanNode, spec: TaskSpec, allocate: Allocate) -> None:
        self.host = host
        self.node = node
        self.spec = spec
        self.inputs: list[list[RowBatch]] = []
        self.allocate = allocate
        self.epoch = epochs.running.get() or epochs.TaskEpoch(spec.pass_id[0])  # a flat_map's, inside one
        self.max_row_bytes = 2**63 if node.traits.batches else host.plan.settings.max_row_bytes
        self.deadline = time.monotonic() + spec.max_s
        self.row_batches: list[RowBatch] = []
        self.nbytes = 0
        self.units = 0
        self.counts: list[int] | None = None
        self.needs = DONE
        self.progress: object = None
        self.bad: list[Failure] = []
        self.failure: Failure | None = None
        self.at: Sequence[int] | None = None  # the key of the row to blame for an error that escapes
        self.function_s: list[float] = []  # see `Op.function_names`
        self.caller: Caller | None = None
        if node.calls != Calls():
            from mdpipe._calls.caller import Caller

            self.caller = Caller(node, host.plan.settings, spec, host.status, host.passes)

    def detail(self, kind: type[_T]) -> _T:
        """What the op's kind adds to each of its tasks."""
        assert isinstance(self.spec.detail, kind)
        return self.spec.detail

    def pass_key(self) -> int:
        return pass_key(self.spec.seed, self.spec.pass_id)

    def hashes(self, keys: NDArray[np.uint64], salt: int = 0) -> Keys:
        """This op's random key for each row."""
        return scramble(keys[:, HASH] ^ np.uint64(combine(*self.node.rng_id, salt)))

    def is_full(self) -> bool:
        if self.caller is not None and self.caller.answers and self.failure is None:
            return False  # rows that were run ahead must not be wasted
        stopped = self.failure is not None or bool(self.bad)
        return stopped or self.nbytes >= self.spec.max_bytes or time.monotonic() > self.deadline

    def add(self, row_batch: RowBatch | None, units: int, counts: list[int] | None = None) -> None:
        """Record a result. Without `counts`, each of its units gave one row."""
        if row_batch is not None and row_batch.rows:
            self.row_batches.append(row_batch)
            self.nbytes += row_batch.nbytes
        if counts is not None and self.counts is None:
            self.counts = [1] * self.units
        if self.counts is not None:
            self.counts += [1] * units if counts is None else counts
        self.units += units

    def result(
        self,
        chunks: list[Any],
        busy_s: float = 0.0,
        cpu_s: float = 0.0,
        delay_s: float | None = None,
        written: int = 0,
    ) -> TaskResult:
        found = self.units, self.counts, self.needs, self.progress, self.bad, self.failure
        calls = None if self.caller is None else self.caller.totals()
        return TaskResult(chunks, *found, busy_s, cpu_s, written, delay_s, calls, tuple(self.function_s))

    def describe(self, error: BaseException, key: Sequence[int] | None) -> Failure:
        row = path = None
        if key is not None:
            row, path = (
                int(key[INDEX]),
                self.host.ops[int(key[SOURCE]) & STAGE_MASK].locate(int(key[POSITION]), int(key[INDEX])),
            )
        name, epoch = self.node.name, self.spec.pass_id[0]
        if isinstance(error, Fatal | Poisoned):
            cause, _, stack = (
                str(error).partition("\n") if isinstance(error, Poisoned) else (str(error), "", "")
            )
            return Failure(name, cause, row, path, epoch, stack)
        # Pickling the exception may be what killed the last worker.
        return describe(name, error, row, path, epoch, pickles=not self.spec.row_by_row)

    def reject(self, error: BaseException, key: NDArray[np.uint64]) -> RowBatch | None:
        """Apply the error mode to a row. In "replace" mode, returns its placeholder, which has no columns."""
        failure = self.describe(error, key.tolist())
        mode = self.host.plan.settings.error_mode
        if mode == "return" or isinstance(error, Fatal) or not self.node.traits.fallible:
            self.failure = failure
            return None
        self.bad.append(failure)
        return RowBatch.of(key[None].copy(), (), []) if mode == "replace" else None

    def fail_unit(self, error: BaseException, key: NDArray[np.uint64]) -> None:
        """Record the next unit, a single row, as bad. It must be the job's last, which is how it is found."""
        hole = self.reject(error, key)
        if self.failure is None:
            self.add(hole, 1, [0] if hole is None else None)

    def builders(self, width: int, expected: int, allocate: Allocate) -> list[ColumnBuilder]:
        return [
            ColumnBuilder(expected, allocate, self.spec.max_bytes, self.max_row_bytes) for _ in range(width)
        ]

    def enter(self, key: int, index: int, seeder: Seeder | None) -> None:
        """Make ready to call user code on one row."""
        status = self.host.status
        status[ROW_KEY], status[ROW_INDEX] = key, index
        current.row[:] = key, None
        if self.spec.poison and key in self.spec.poison:
            raise Poisoned(self.spec.poison[key])
        if seeder is not None:
            seeder.seed(key)

    def _announced(self, arguments: Iterable[Any], keys: NDArray[np.uint64], hashes: Keys) -> Iterator[Any]:
        """Unpickling a row's values can kill the worker too, and the row before it must not get the blame."""
        values = iter(arguments)
        for key, index in zip(hashes.tolist(), keys[:, INDEX].tolist()):
            self.enter(key, index, None)
            yield next(values)

    def each(
        self,
        call: Callable[..., Any],
        arguments: Callable[[], Iterable[Iterable[Any]]],
        keys: NDArray[np.uint64],
        names: Sequence[str] | None,
        seeder: Seeder | None,
        allocate: Allocate,
        salt: int = 0,
    ) -> Partial:
        """Call a function on rows from the front, until one fails or a limit is reached.

        Without `names`, the first result shows how many columns there are. If `may_redo`, the rows run
        unseeded, and are run again if they turn out to draw; `arguments` must then give fresh values.
        """
        hashes = self.hashes(keys, salt)
        if (caller := self.caller) is not None:
            listed = hashes.tolist()
            if listed[0] not in caller.answers:
                self.run_ahead(call, zip(arguments(), listed, keys[:, INDEX].tolist()), seeder)
            if rows := len(list(takewhile(caller.answers.__contains__, listed))):
                deadline, self.deadline = self.deadline, math.inf
                stored = partial(caller.call, call, None)
                done = self._each(stored, repeat(()), keys[:rows], hashes[:rows], names, None, allocate)
                self.deadline = deadline
                return done
            self.deadline = time.monotonic() + self.spec.max_s
            return self._each(
                partial(caller.call, call, seeder), arguments(), keys, hashes, names, seeder, allocate
            )
        if seeder is not None and (rows := self.may_redo(seeder, len(keys))):
            watch = seeder.watch(int(hashes[0]))
            try:
                done = self._each(call, arguments(), keys[:rows], hashes[:rows], names, None, allocate)
            finally:
                drew = seeder.drew(watch)
            if not drew or done.rows + (done.error is not None) == 1:  # the first row was seeded
                return done
            self.deadline = time.monotonic() + self.spec.max_s
            allocate = np.empty  # the first attempt may have used up the slot
        return self._each(call, arguments(), keys, hashes, names, seeder, allocate)

    def run_ahead(self, function: Callable[..., Any], calls: Iterable[Any], seeder: Seeder | None) -> None:
        """If the op's rows may overlap, make these calls at once. Each is arguments, a key and a row."""
        if self.caller is not None:
            self.caller.run_ahead(function, calls, seeder, self.spec.max_bytes - self.nbytes)

    def call(self, function: Callable[..., Any], values: Sequence[Any], seeder: Seeder | None) -> Any:
        """The user's function on the row that was entered last, with whatever options its op has."""
        return function(*values) if self.caller is None else self.caller.call(function, seeder, *values)

    def may_redo(self, seeder: Seeder, rows: int) -> int:
        """How many of these rows `each` will run unseeded."""
        if self.caller is not None:
            return rows
        return 0 if self.node.traits.stateful or self.spec.row_by_row else seeder.rows_to_watch(rows)

    def _each(
        self,
        call: Callable[..., Any],
        arguments: Iterable[Iterable[Any]],
        keys: NDArray[np.uint64],
        hashes: Keys,
        names: Sequence[str] | None,
        seeder: Seeder | None,
        allocate: Allocate,
    ) -> Partial:
        builders = self.builders(len(names or ()), len(keys), allocate)
        append = builders[0].append if len(builders) == 1 else None
        status, cell, clock, deadline = self.host.status, current.row, time.monotonic, self.deadline
        plain = seeder is None and not self.spec.poison
        if self.spec.row_by_row:
            arguments = self._announced(arguments, keys, hashes)
        rows, room, error = 0, self.spec.max_bytes, None
        numbers: list[Any] = []  # a run of NumPy scalars of one type: they cannot change, so need no snapshot
        number: type | None = None
        try:
            for key, index, values in zip(hashes.tolist(), keys[:, INDEX].tolist(), arguments):
                if plain:  # `enter` in line: this loop is all the overhead of a cheap function
                    status[ROW_KEY] = cell[0] = key
                    status[ROW_INDEX] = index
                    cell[1] = None
                else:
                    self.enter(key, index, seeder)
                result = call(*values)
                if type(result) is number:
                    numbers.append(result)
                elif append is not None and not isinstance(result, tuple):
                    if numbers:
                        builders[0].extend(numbers)
                    room -= append(result)
                    number = type(result) if type(result) in _NUMBER_TYPES else None
                else:
                    if names is None:
                        names = [f"value {n}" for n in range(len(result) if isinstance(result, tuple) else 1)]
                        builders = self.builders(len(names), len(keys), allocate)
                    if numbers:
                        builders[0].extend(numbers)
                    for builder, value in zip(builders, as_row(result, names)):
                        room -= builder.append(value)
                rows += 1
                if room <= 0 or clock() > deadline:
                    break
        except self.host.passes:
            raise
        except BaseException as caught:
            error = caught
        status[ROW_KEY] = 0
        if numbers:
            builders[0].extend(numbers)
        return Partial([builder.finish(rows) for builder in builders] if rows else [], rows, error)

    def together(
        self,
        run: Callable[[int, int, Allocate], list[Values]],
        keys: NDArray[np.uint64],
        allocate: Allocate,
    ) -> Partial:
        """Run our own code on all rows at once; if that fails, singly, to find the row at fault."""

        def limited(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
            if row_bytes > self.max_row_bytes:
                raise RowTooLarge(row_bytes, self.max_row_bytes)
            if shape[0] > 1 and shape[0] * row_bytes > self.spec.max_bytes:
                raise _TooMany(max(1, self.spec.max_bytes // row_bytes))
            return allocate(shape, dtype)

        def whole(start: int, stop: int) -> list[Column]:
            return [column_of(values, self.max_row_bytes, own=True) for values in run(start, stop, limited)]

        rows = len(keys)
        self.host.status[ROW_INDEX] = int(keys[0, INDEX])
        while not self.spec.row_by_row:
            try:
                return Partial(whole(0, rows), rows)
            except _TooMany as smaller:
                rows = smaller.rows
            except Fatal as error:
                return Partial([], 0, error)
            except Exception:
                break
        row_batches: list[RowBatch] = []
        failed = None
        for row, key in enumerate(self.hashes(keys[:rows], -1).tolist()):
            try:
                self.enter(key, int(keys[row, INDEX]), None)
                columns = [column_of(values, self.max_row_bytes) for values in run(row, row + 1, np.empty)]
            except Exception as error:
                failed = error
                break
            row_batches.append(
                RowBatch.of(keys[row : row + 1], tuple(map(str, range(len(columns)))), columns)
            )
            if len(row_batches) * row_batches[-1].nbytes > self.spec.max_bytes:
                break
        self.host.status[ROW_KEY] = 0
        return Partial(
            merge(row_batches, allocate).columns() if row_batches else [], len(row_batches), failed
        )

    def rows(self, port: int = 0) -> list[RowBatch]:
        """An input, with runs of small blocks merged."""
        row_batches = self.inputs[port]
        if len(row_batches) < 2 or self.spec.row_by_row:
            return row_batches
        runs: list[list[RowBatch]] = []
        joinable = False
        for row_batch in row_batches:
            small = len(row_batch.names) <= _FEW_COLUMNS and row_batch.nbytes < _SMALL_BATCH_BYTES
            small |= self.spec.concurrency > 1  # only rows of one batch overlap
            if small and joinable and runs[-1][0].names == row_batch.names:
                runs[-1].append(row_batch)
            else:
                runs.append([row_batch])
            joinable = small
        try:
            return [run[0] if len(run) == 1 else merge(run, np.empty) for run in runs]
        except self.host.passes:
            raise
        except (objects.CannotLoad, KeyboardInterrupt):  # the op will meet it again, on its own row
            return row_batches


class Sink:
    """Gathers whole rows, whose columns may change from one to the next, into a job's blocks."""

    def __init__(self, task: TaskContext, expected: int | None) -> None:
        """With the number of rows to expect, they are written straight into the slot."""
        self.rows = 0
        self.nbytes = 0
        self._task = task
        self._expected = expected
        self._names: tuple[str, ...] | None = None
        self._builders: list[ColumnBuilder] = []
        self._keys: list[Sequence[int]] = []

    def add(self, key: Sequence[int], names: tuple[str, ...], values: Sequence[Any]) -> None:
        if names != self._names:
            self.flush()
            self._names = names
            if self._expected is None:
                self._builders = self._task.builders(len(names), 1, np.empty)
            else:
                self._builders = self._task.builders(
                    len(names), self._expected - self.rows, self._task.allocate
                )
        for builder, value in zip(self._builders, values):
            self.nbytes += builder.append(value)
        self._keys.append(key)
        self.rows += 1

    def add_row_batch(self, row_batch: RowBatch) -> None:
        self.flush()
        self._task.add(row_batch, 0)
        self.rows += row_batch.rows
        self.nbytes += row_batch.nbytes

    def is_full(self) -> bool:
        spec = self._task.spec
        return (
            self.rows >= spec.max_rows
            or self.nbytes >= spec.max_bytes
            or time.monotonic() > self._task.deadline
        )

    def flush(self) -> None:
        if self._keys and self._names is not None:
            columns = [builder.finish(len(self._keys)) for builder in self._builders]
            self._task.add(RowBatch.of(np.array(self._keys, np.uint64), self._names, columns), 0)
        self._names, self._keys = None, []


def as_row(result: Any, names: Sequence[str]) -> Sequence[Any]:
    """A function's result as one value a column."""
    if len(names) > 1 and isinstance(result, Mapping) and all(name in result for name in names):
        return [result[name] for name in names]
    several = isinstance(result, tuple) or (len(names) > 1 and isinstance(result, list))
    values = result if several else (result,)
    if len(values) != len(names):
        raise Fatal(f"it gave {len(values)} values for the {len(names)} columns {list(names)}")
    return values


def describe(
    op: str,
    error: BaseException,
    row: int | None = None,
    path: str | None = None,
    epoch: int | None = None,
    pickles: bool = True,
) -> Failure:
    try:
        text = str(error)
    except (Exception, SystemExit):
        text = "(its message could not be made)"
    try:
        if (pickled := objects.dump(error) if pickles else None) is not None:
            objects.load(pickled)  # if that is deadly, then here and not in the trainer
    except (Exception, SystemExit):
        pickled = None
    trace = "".join(traceback.format_exception(error))
    cause = type(error).__name__ + (f": {text[:_MAX_TEXT]}" if text else "")
    small = pickled is not None and len(pickled) < 1 << 20
    return Failure(op, cause, row, path, epoch, trace[-5 * _MAX_TEXT :], pickled if small else None)


def perform(task: TaskContext, open_body: Callable[[Any], RowBatch]) -> None:
    """Open a job's input and run it. Whatever goes wrong ends up in `job.failure`."""
    cell = current.row[:]  # a flat_map runs a pipeline inside a row
    outer = epochs.running.set(task.epoch)
    try:
        task.inputs = [
            [open_body(piece[0]).select(*piece[1:]) for piece in port] for port in task.spec.inputs
        ]
        op = task.host.ops[task.node.stage]
        op.run(task)
        nested = cell[0] is not None
        if unseeded.active and not nested and not task.node.traits.sequential:
            unseeded.check(task.node.name, [each for each in op.user_code() if each is not None])
    except task.host.passes:
        raise
    except BaseException as error:
        task.failure = task.describe(error, task.at)
    finally:
        current.row[:] = cell
        epochs.running.reset(outer)
        task.host.status[ROW_KEY] = 0
        restore_held()

"""`flat_map`: any number of rows from each row. What one row gives is published in pieces."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from typing import IO, Any

from mdpipe._ops.context import Sink, TaskContext, as_row
from mdpipe._ops.keys import HASH, INDEX, SOURCE
from mdpipe._ops.op import ENDLESS, Length, Op
from mdpipe._ops.rowwise import describe_function
from mdpipe._plan.errors import Fatal
from mdpipe._plan.traits import Traits
from mdpipe._schedule.expansion import Expansion, Partway
from mdpipe._seeding.draws import combine, current
from mdpipe._seeding.generators import draw_from_opencv
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm.row_batch import RowBatch

_MAX_PIECE_BYTES = 16 << 20
_LEAST_PIECE_BYTES = 256 << 10
_ROW_OVERHEAD_BYTES = 400  # of Python objects, while a piece is gathered

NamedRow = tuple[tuple[str, ...], Sequence[Any]]


@dataclass
class _Outputs:
    """What one input row has yet to give. A worker keeps it between tasks."""

    place: tuple[Any, ...]  # the pass, and the input row's key
    given: int
    rows: Iterator[NamedRow] | None = None
    restore_draws: Callable[[], None] | None = None
    spool: IO[bytes] | None = None  # in place of `rows`: pickled row batches, and then None


@dataclass(eq=False)
class FlatMapOp(Op):
    """The function returns a dataset, which `open_rows` runs in this process, or any iterable of rows.

    A row that is skipped or replaced must give nothing at all. So in those error modes, outputs that are
    more than one piece wait in a temporary file until the function has ended.
    """

    function: Callable[..., Any]
    open_rows: Callable[[Any, int], Iterable[NamedRow] | None]
    outputs: tuple[str, ...] | None = None
    _paused: _Outputs | None = field(default=None, init=False)
    unbatches = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paused": None}

    def traits(self) -> Traits:
        return Expansion(one_to_one=False, fallible=True)

    def length(self, inputs: Sequence[Length]) -> Length:
        return ENDLESS if inputs[0] == ENDLESS else None

    def fingerprint(self) -> Any:
        name = describe_function(self.function)
        return name if self.outputs is None else [name, self.outputs]

    def user_code(self) -> list[Any]:
        return [self.function]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.function])

    def run(self, task: TaskContext) -> None:
        for row_batch in task.rows():
            before = task.units
            if row_batch.names:
                self._run_rows(task, row_batch)
            else:  # placeholders of bad rows
                task.add(row_batch, row_batch.rows)
            if task.units - before < row_batch.rows or task.is_full():
                return

    def _run_rows(self, task: TaskContext, row_batch: RowBatch) -> None:
        keys, detail = row_batch.keys(), task.spec.detail
        rows = zip(*[column.copies() for column in row_batch.columns()])
        for row, (hashed, key, values) in enumerate(zip(task.hashes(keys).tolist(), keys.tolist(), rows)):
            skip = detail.rows if isinstance(detail, Partway) and not task.units else 0
            row_batches = len(task.row_batches)
            try:
                given, ended = self._next_piece(task, hashed, key, (row_batch.names, values), skip)
            except task.host.passes:
                raise
            except BaseException as error:
                del task.row_batches[row_batches:]
                if skip:  # too late to drop the row
                    task.failure = task.describe(error, key)
                else:
                    task.fail_unit(error, keys[row])
                return
            task.add(None, int(ended), [given - skip])
            if not ended:
                task.progress = Partway(given)
            if not ended or task.is_full():
                return

    def _next_piece(
        self, task: TaskContext, hashed: int, key: list[int], row: NamedRow, skip: int
    ) -> tuple[int, bool]:
        """Add the outputs after the first `skip` to the task. Returns the new total, and if that is all."""
        task.enter(hashed, key[INDEX], self._seeder)
        place, outputs = (task.spec.pass_id, task.spec.seed, *key), self._paused
        if skip and outputs is not None and (outputs.place, outputs.given) == (place, skip):
            self._paused = None
            if outputs.restore_draws is not None:
                outputs.restore_draws()
        else:
            outputs = _Outputs(place, skip, self._call(hashed, row, skip))
        before = len(task.row_batches)
        if outputs.spool is None:
            if self._gather(task, outputs, key):
                return outputs.given, True
            if task.host.plan.settings.error_mode != "return":
                self._spool(task, outputs, key, before, skip)
            elif not self._keep_draws(outputs, hashed):
                del task.row_batches[before:]
                task.enter(hashed, key[INDEX], self._seeder)
                outputs = _Outputs(place, skip, self._call(hashed, row, skip))
                self._spool(task, outputs, key, before, skip)
        if outputs.spool is not None and self._unspool(task, outputs):
            return outputs.given, True
        self._paused = outputs
        return outputs.given, False

    def _call(self, hashed: int, row: NamedRow, skip: int) -> Iterator[NamedRow]:
        result, given = self.function(*row[1]), self.outputs
        made = self.open_rows(result, hashed)
        if made is None:
            names = given or row[0]
            made = ((names, as_row(each, names)) for each in result)
        elif given is not None:
            made = ((given, as_row(tuple(values), given)) for _, values in made)
        rows = iter(made)
        if skip and sum(1 for _ in islice(rows, skip)) < skip:
            raise Fatal("it gave fewer rows than before, so the stream cannot be continued as it was")
        return rows

    def _gather(self, task: TaskContext, outputs: _Outputs, key: list[int]) -> bool:
        """Add one piece to the task. True if the rows have ended."""
        assert outputs.rows is not None
        sink, ended = Sink(task, None), True
        limit = max(_LEAST_PIECE_BYTES, min(_MAX_PIECE_BYTES, task.spec.max_bytes // 2))
        for number, (names, values) in zip(count(outputs.given), outputs.rows):
            sink.add((combine(key[HASH], number), *key[SOURCE:]), names, values)
            if sink.nbytes + _ROW_OVERHEAD_BYTES * sink.rows >= limit:
                ended = False
                break
        sink.flush()
        outputs.given += sink.rows
        return ended

    def _keep_draws(self, outputs: _Outputs, hashed: int) -> bool:
        """Other rows may run before this one goes on. False if it used OpenCV's generator, which has no
        state to save."""
        drawn, cell, restore = draw_from_opencv(), current.row[:], self._seeder.checkpoint(hashed)

        def restore_draws() -> None:
            restore()
            current.row[:] = cell

        outputs.restore_draws = restore_draws
        self._seeder.seed_opencv(hashed)
        return drawn == draw_from_opencv()

    def _spool(self, task: TaskContext, outputs: _Outputs, key: list[int], before: int, skip: int) -> None:
        """Move the task's row batches from `before` on to a file, and all the outputs after them."""
        with _temporary_file_errors():
            spool = tempfile.TemporaryFile(prefix="mdpipe")  # noqa: SIM115
        try:
            ended = False
            while True:
                for each in task.row_batches[before:]:
                    task.nbytes -= each.nbytes
                    with _temporary_file_errors():
                        pickle.dump((each.keys(), each.names, each.columns()), spool, 5)
                del task.row_batches[before:]
                if ended:
                    break
                ended = self._gather(task, outputs, key)
            with _temporary_file_errors():
                pickle.dump(None, spool)
                spool.seek(0)
        except BaseException:
            spool.close()
            raise
        outputs.spool, outputs.rows, outputs.restore_draws, outputs.given = spool, None, None, skip

    @staticmethod
    def _unspool(task: TaskContext, outputs: _Outputs) -> bool:
        """Add the next row batch in the file to the task. True if there is none."""
        assert outputs.spool is not None
        if (stored := pickle.load(outputs.spool)) is None:
            outputs.spool.close()
            return True
        row_batch = RowBatch.of(*stored)
        task.add(row_batch, 0)
        outputs.given += row_batch.rows
        return False


@contextmanager
def _temporary_file_errors() -> Iterator[None]:
    """A full disk is no fault of the row, which must not be skipped for it."""
    try:
        yield
    except OSError as error:
        raise Fatal(f"cannot keep what one row gives in a temporary file: {error}; set TMPDIR") from None

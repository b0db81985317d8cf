"""`flat_map`: any number of rows from each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mdpipe._ops.context import Sink, TaskContext, as_row
from mdpipe._ops.keys import HASH, INDEX, SOURCE
from mdpipe._ops.op import ENDLESS, Length
from mdpipe._ops.rowwise import RowOp, describe_function
from mdpipe._plan.traits import Traits
from mdpipe._schedule.groups import Groups
from mdpipe._seeding.draws import combine
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm.row_batch import RowBatch


@dataclass(eq=False)
class FlatMapOp(RowOp):
    """The function returns a dataset, which `open_rows` runs in this process, or any iterable of rows."""

    function: Callable[..., Any]
    open_rows: Callable[[Any, int], Iterable[tuple[tuple[str, ...], Sequence[Any]]] | None]
    unbatches = True

    def traits(self) -> Traits:
        return Groups(one_to_one=False, fallible=True)

    def length(self, inputs: Sequence[Length]) -> Length:
        return ENDLESS if inputs[0] == ENDLESS else None

    def fingerprint(self) -> Any:
        return describe_function(self.function)

    def user_code(self) -> list[Any]:
        return [self.function]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.function])

    def run_rows(self, task: TaskContext, row_batch: RowBatch) -> None:
        keys = row_batch.keys()
        rows = zip(*[column.copies() for column in row_batch.columns()])
        for row, (hashed, key, values) in enumerate(zip(task.hashes(keys).tolist(), keys.tolist(), rows)):
            sink, row_batches = Sink(task, None), len(task.row_batches)
            try:
                task.enter(hashed, key[INDEX], self._seeder)
                result = self.function(*values)
                made = self.open_rows(result, hashed)
                if made is None:
                    made = ((row_batch.names, as_row(each, row_batch.names)) for each in result)
                for names, made_values in made:
                    sink.add((combine(key[HASH], sink.rows), *key[SOURCE:]), names, made_values)
                sink.flush()
            except task.host.passes:
                raise
            except BaseException as error:
                del task.row_batches[row_batches:]
                task.fail_unit(error, keys[row])
                return
            task.add(None, 1, [sink.rows])
            if task.is_full():
                return

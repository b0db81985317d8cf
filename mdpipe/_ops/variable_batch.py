"""`batch` with a function for its size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mdpipe._ops.batching import BatchInfo, Collator, PadInfo
from mdpipe._ops.buffered import Arrangement, Buffer, BufferedOp, Row, draw_key, unknown_length
from mdpipe._ops.context import Sink
from mdpipe._ops.keys import INDEX
from mdpipe._ops.op import Length
from mdpipe._ops.rowwise import describe_function
from mdpipe._plan.traits import Traits
from mdpipe._schedule.buffered import Buffered
from mdpipe._seeding.draws import combine
from mdpipe._seeding.seeder import Seeder
from mdpipe._util.checks import check_int


class BufferedBatchOp(BufferedOp):
    """Batches whose size varies. They fill up without the placeholders of bad rows, which are dropped."""

    collator: Collator

    def traits(self) -> Traits:
        return Buffered(batches=True)

    def length(self, inputs: Sequence[Length]) -> Length:
        return unknown_length(inputs)

    def pad_info(self, state: Buffer, rows: list[Row]) -> PadInfo | None:
        return None

    def assemble(self, state: Buffer, sink: Sink, rows: list[Row], number: int, mark: int) -> None:
        rows = [row for row in rows if row.names]
        columns = {name: [row.value(name) for row in rows] for name in rows[0].names}
        sink.add_row_batch(
            self.collator.collate(state.task, rows[0].key, number, columns, self.pad_info(state, rows))
        )


@dataclass(eq=False)
class VariableBatchOp(BufferedBatchOp):
    size: Callable[[BatchInfo], int]
    drop_remainder: bool
    collator: Collator

    def batch_size(self) -> int:
        return -1

    def fingerprint(self) -> Any:
        return [describe_function(self.size), self.drop_remainder, self.collator.fingerprint()]

    def user_code(self) -> list[Any]:
        return [self.size, self.collator.function]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.size])

    def arrange(self, state: Buffer) -> Arrangement:
        (port,) = state.ports
        while port.ids or (yield from port.wait()):
            state.task.at = state.rows[port.ids[0]].key
            state.task.enter(combine(draw_key(state), state.number), state.task.at[INDEX], self._seeder)
            size = self.size(BatchInfo(state.task.spec.pass_id[0], state.number))
            size = check_int("the result of batch_size", size, 1)
            ids, good = [], 0
            while good < size and (port.ids or (yield from port.wait())):
                ids.append(port.ids.popleft())
                good += bool(state.rows[ids[-1]].names)
            if good == size or (good and not self.drop_remainder):
                yield ids, 0

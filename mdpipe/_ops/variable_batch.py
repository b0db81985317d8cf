"""`batch` with a function for its size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mdpipe._ops.batching import BatchInfo, Collator, PadInfo
from mdpipe._ops.draws import combine
from mdpipe._ops.job import Sink
from mdpipe._ops.op import Length
from mdpipe._ops.rowwise import describe_function
from mdpipe._ops.seeding import Seeder
from mdpipe._ops.sequencing import Arrangement, Pass, Row, SequenceOp, draw_key, unknown_length
from mdpipe._plan.checks import check_int


class BufferedBatchOp(SequenceOp):
    """Batches whose size varies. They fill up without the placeholders of bad rows, which are dropped."""

    collator: Collator

    def length(self, inputs: Sequence[Length]) -> Length:
        return unknown_length(inputs)

    def pad_info(self, state: Pass, rows: list[Row]) -> PadInfo | None:
        return None

    def assemble(self, state: Pass, sink: Sink, rows: list[Row], number: int, mark: int) -> None:
        rows = [row for row in rows if row.names]
        columns = {name: [row.value(name) for row in rows] for name in rows[0].names}
        sink.add_block(
            self.collator.collate(state.job, rows[0].key, number, columns, self.pad_info(state, rows))
        )


@dataclass(eq=False)
class VariableBatchOp(BufferedBatchOp):
    size: Callable[[BatchInfo], int]
    drop_remainder: bool
    collator: Collator

    def fingerprint(self) -> Any:
        return [describe_function(self.size), self.drop_remainder, self.collator.fingerprint()]

    def user_code(self) -> list[Any]:
        return [self.size, self.collator.function]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.size])

    def arrange(self, state: Pass) -> Arrangement:
        (port,) = state.ports
        while port.ids or (yield from port.wait()):
            state.job.at = state.rows[port.ids[0]].key
            state.job.enter(combine(draw_key(state), state.number), state.job.at[3], self._seeder)
            size = self.size(BatchInfo(state.job.work.pass_id[0], state.number))
            size = check_int("the result of batch_size", size, 1)
            ids, good = [], 0
            while good < size and (port.ids or (yield from port.wait())):
                ids.append(port.ids.popleft())
                good += bool(state.rows[ids[-1]].names)
            if good == size or (good and not self.drop_remainder):
                yield ids, 0

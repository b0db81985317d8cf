"""`flat_map`: any number of rows from each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mdpipe._ops.draws import combine
from mdpipe._ops.job import Job, Sink, as_row
from mdpipe._ops.op import ENDLESS, Length
from mdpipe._ops.rowwise import RowOp, describe_function
from mdpipe._ops.seeding import Seeder
from mdpipe._transport.block import Block


@dataclass(eq=False)
class FlatMapOp(RowOp):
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

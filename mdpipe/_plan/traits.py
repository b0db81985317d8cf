"""What an op declares about itself, so that no other code has to know which op it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Each kind of op in `_schedule` is a subclass. The kind fixes the class variables; the op, the rest."""

    pooled: ClassVar[bool] = True  # it has workers and a ring; without, the scheduler does it by counting
    direct: ClassVar[bool] = False  # arithmetic alone tells which input rows make a unit
    repeats: ClassVar[bool] = False  # it reads its input several times in one pass
    cuts_short: ClassVar[bool] = False  # it ends after a fixed number of rows
    holds_rows: ClassVar[bool] = False  # its worker keeps rows between tasks
    mixes: ClassVar[bool] = False  # which rows it gives next can be changed while it runs
    holds_files: ClassVar[bool] = False  # a task should go to the worker that has its file or iterator open

    group: int = 1  # input rows in one unit of work
    one_to_one: bool = True  # each unit gives exactly one row, so resuming needs no journal
    keeps_count: bool = False  # it is not one to one, and yet as many rows come out as go in
    batches: bool = False  # its rows are batches of its input's
    fallible: bool = False  # the error mode applies to its rows
    sequential: bool = False  # its pool cannot grow past one worker
    stateful: bool = False  # its state can be rebuilt only by running it from the start

    def rows_in(self, inputs: int) -> float | None:
        """The rows that it takes from each input for one that it gives, or None if that varies."""
        return self.group if self.one_to_one else 1 if self.keeps_count else None

    def fingerprint(self) -> list[Any]:
        """A count, a change of columns and a group size. Saved states hold a digest of these."""
        return [None, None, 1 if self.batches else self.group]

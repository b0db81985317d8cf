"""What a worker is asked to do, and what it answers. Neither holds row data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mdpipe._plan.errors import Failure

PassId = tuple[int, ...]
"""The epoch, then the count of each `repeat` on the way to the source."""

Piece = tuple[Any, int, int, tuple[Any, ...]]
"""Rows of a chunk: its body, start, stop, and the renames and projections to apply."""

MORE = -1  # Outcome.needs: it has more to give without new input
DONE = -2  # Outcome.needs: this unit is finished
FINAL = -3  # Outcome.needs: the whole pass is finished


class Work(NamedTuple):
    seed: int
    pass_id: PassId
    span: tuple[int, int] | list[int]  # see `span_of`
    inputs: list[list[Piece]]
    max_rows: int  # for ops that decide for themselves where a chunk ends
    max_bytes: int
    max_s: float
    slot: Any = None
    detail: Any = None  # by kind: indices from the trainer, a BlockDetail or a SequenceDetail
    careful: bool = False  # go row by row: this work has killed a worker before
    poison: dict[int, str] | None = None  # keys of rows to fail unrun, with the cause

    @property
    def units(self) -> Sequence[int]:
        return range(*self.span) if isinstance(self.span, tuple) else self.span


def span_of(units: Sequence[int]) -> tuple[int, int] | list[int]:
    """A range as its two ends: pickling it would cost three times as much as the rest of the message."""
    return (units.start, units.stop) if isinstance(units, range) else list(units)


class Unread(NamedTuple):
    """The body of a fused source's chunk: rows that whoever gets them must read."""

    stage: int
    pass_id: PassId
    units: Sequence[int]


class Fused(NamedTuple):
    """Among a piece's edits: a fused map that whoever gets the piece must run on it."""

    stage: int
    pass_id: PassId


class Held(NamedTuple):
    """The body of a chunk that lies on a cluster. Sent to the gateway, it lets the chunk go."""

    number: int


class BlockDetail(NamedTuple):
    skip: int
    stop: int | None
    memo: Any  # what the source noted at or before `skip`, to get there again


class SequenceDetail(NamedTuple):
    opening: Any  # on a pass's first work: the saved journal and the demand on each input
    ended: tuple[bool, ...]


class Outcome(NamedTuple):
    """A worker may stop early, at a bad row or a limit; the units that it left are given out again."""

    chunks: list[tuple[int, int, tuple[Any, ...], Any]]  # rows, bytes, slots, body
    units: int
    counts: list[int] | None = None  # rows from each unit; None: one each
    needs: int = DONE  # or the input that a sequential op waits for
    note: Any = None
    bad: Sequence[Failure] = ()
    failure: Failure | None = None
    busy_s: float = 0.0
    cpu_s: float = 0.0
    written_bytes: int = 0
    delay_s: float | None = None  # the part of busy_s spent waiting for a core, where the platform tells

"""What a worker is asked to do, and what it answers. Neither holds row data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mdpipe._plan.errors import Failure

PassId = tuple[int, ...]
"""The epoch, then the count of each `repeat` on the way to the source."""

Piece = tuple[Any, int, int, tuple[Any, ...]]
"""Rows of a chunk: where it lies, the first row, the last plus one, and the changes of columns to apply."""

PublishedChunk = tuple[int, int, tuple[Any, ...], Any]
"""A chunk's rows, its bytes, the slots that it uses, and where it lies. A plain tuple pickles fastest."""

# Values of TaskResult.needs.
MORE = -1  # it has more to give without new input
DONE = -2  # this unit is finished
FINAL = -3  # the whole pass is finished


class CacheGrant(NamedTuple):
    """A task's use of the tuner's cache of decoded images."""

    buckets: int
    end: int  # what lies beyond is not to be read
    start: int  # of the task's own space
    room: int  # the bytes that it may write there


class DecodeTotals(NamedTuple):
    """Of a task that decodes images. Times are CPU time."""

    decoded: int
    decode_s: float
    decoded_bytes: int  # that keeping them would take
    hits: int
    hit_s: float
    stored_bytes: int
    store_s: float


class TaskSpec(NamedTuple):
    seed: int
    pass_id: PassId
    span: tuple[int, int] | list[int]  # see `span_of`
    inputs: list[list[Piece]]
    max_rows: int  # for ops that decide for themselves where a chunk ends
    max_bytes: int
    max_s: float
    slot: tuple[int, int] | None = None
    detail: object = None  # the op's kind defines its class, such as SplitRange or BufferedInput
    row_by_row: bool = False  # this task has killed a worker before, and the row at fault must be found
    poison: dict[int, str] | None = None  # keys of rows to fail unrun, with the cause
    concurrency: int = 1  # the rows to have in flight
    cache: CacheGrant | None = None

    @property
    def units(self) -> Sequence[int]:
        return range(*self.span) if isinstance(self.span, tuple) else self.span


def span_of(units: Sequence[int]) -> tuple[int, int] | list[int]:
    """A range as its two ends: pickling it would cost three times as much as the rest of the message."""
    return (units.start, units.stop) if isinstance(units, range) else list(units)


class CallTotals(NamedTuple):
    """Of a task whose op has `concurrency` or `retries`."""

    calls: int
    in_flight_s: float  # the sum of their durations
    retries: int
    cannot_overlap: bool  # the function draws from generators that its rows would share
    left_a_thread: bool  # in a call that timed out, so the worker must be replaced


class TaskResult(NamedTuple):
    """A worker may stop early, at a bad row or a limit; the units that it left are given out again."""

    chunks: list[PublishedChunk]
    units: int
    counts: list[int] | None = None  # rows from each unit; None: one each
    needs: int = DONE  # or the input that a buffered op waits for
    progress: object = None  # the op's kind defines its class: ReaderState, Picks or Partway
    bad: Sequence[Failure] = ()
    failure: Failure | None = None
    busy_s: float = 0.0
    cpu_s: float = 0.0
    written_bytes: int = 0
    delay_s: float | None = None  # the part of busy_s spent waiting for a core, where the platform tells
    calls: CallTotals | None = None
    function_s: tuple[float, ...] = ()  # the time in each of `PlanNode.functions`, on the timed rows
    decoding: DecodeTotals | None = None
    varies: bool = False  # its op could be cached, but was seen to draw or to read the epoch
    value_bytes: int = 0  # that a cache would then hold of these rows

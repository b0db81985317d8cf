"""The words of resuming.

A row is named by its number in one op's output for one pass. The trainer knows how many rows of the last
op it has had, and asks that op to go on from there. Each op turns such a request into requests to its
inputs. Most need only arithmetic. An op whose output depends on the data also needs its record: a small
JSON object that sums up the journal entries that it sent with its rows. The records are the saved state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from mdpipe._plan.errors import Failure
from mdpipe._schedule.task import PassId

RunId = tuple[int, PassId]  # a node's number, and a pass
Records = dict[RunId, dict[str, Any]]
STANDING: PassId = ()  # in place of a pass, for the record in which an op keeps what outlasts its passes


@dataclass(frozen=True)
class ResumeRequest:
    """Give these earlier rows again, since a buffer downstream held them, and then go on from `start`."""

    again: Sequence[int] = ()  # ascending, and all below start
    start: int | None = 0  # None: nothing follows them
    stop: int | None = None  # a hint: no later row will be used


class InputRequest(NamedTuple):
    port: int
    pass_id: PassId
    request: ResumeRequest


@dataclass(frozen=True)
class Cursor:
    seed: int
    epoch: int
    step: int
    records: Records


@dataclass(frozen=True)
class JournalEntry:
    """What an op tells the trainer about rows that it has made. Each kind has its own subclasses."""

    run: RunId


class IndexRequest(NamedTuple):
    """Asks the trainer for the indices that the user's sampler gives at these places."""

    run: RunId
    units: Sequence[int]


Notice = JournalEntry | IndexRequest | Failure
"""What the trainer must hear before the rows that follow it. A Failure here is a bad row."""

Record = TypeVar("Record")
Entry = TypeVar("Entry", bound=JournalEntry)


@dataclass(frozen=True)
class Advanced(Generic[Record, Entry]):
    """An op's answer to a request."""

    record: Record
    inputs: list[InputRequest]
    later: Sequence[Entry] = ()  # entries about rows past the request's start, which the record lacks
    indices: ResumeRequest | None = None  # for a source: the places in the user's sampler to read

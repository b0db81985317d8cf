"""What a tuner hands to the runtime: changes to make and lines to log."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

Setting = Literal["num_parallel_workers", "prefetch_size", "concurrency", "cache_bytes"]
WORKERS: Final = "num_parallel_workers"
DEPTH: Final = "prefetch_size"
CONCURRENCY: Final = "concurrency"
CACHE: Final = "cache_bytes"  # of a whole pipeline; an action on it names the op that decodes the most
MAX_DEPTH = 128
MAX_CONCURRENCY = 1024  # that a tuner gives a worker


class Key(NamedTuple):
    op: str
    setting: Setting


Settings = dict[Key, int]


@dataclass(frozen=True)
class Bound:
    """What a checked move taught about one setting, and the conditions under which it did.

    A bound on `concurrency` is on the calls in flight in all of the op's workers together.
    """

    low: int = 1
    high: int | None = None
    lane_s: float | None = None  # the op's cost then; None until the next measurement
    rate: float = 0.0
    until_s: float = math.inf
    step: float = 1.0  # the share that a retry adds to `high`: little, where that saturates a service
    retry: bool = False  # `high` is being retried

    def clamp(self, wanted: int) -> int:
        wanted = max(wanted, self.low)
        return min(wanted, self.high or wanted)


@dataclass(frozen=True)
class Action:
    op: str
    setting: Setting
    old: int
    new: int
    reason: str


@dataclass(frozen=True)
class Line:
    level: int  # a level of the logging module
    text: str
    final: bool = False  # the final tree and advice, which reach stderr even with no logging configured

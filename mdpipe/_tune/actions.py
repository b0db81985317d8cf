"""What a tuner hands to the runtime: changes to make and lines to log."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, Literal

Setting = Literal["num_parallel_workers", "prefetch_size", "concurrency"]
WORKERS: Final = "num_parallel_workers"
DEPTH: Final = "prefetch_size"
CONCURRENCY: Final = "concurrency"
MAX_DEPTH = 128

Key = tuple[str, Setting]  # an op's name, and one of its settings
Settings = dict[Key, int]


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

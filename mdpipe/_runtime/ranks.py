"""This process's place in a job, as its launcher states it in the environment."""

from __future__ import annotations

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    world_size: int
    local_ranks: int  # that share this host's budget


def detect() -> Launch | None:
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return Launch(rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    except (KeyError, ValueError):
        return None

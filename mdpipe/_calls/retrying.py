"""Calling a function again after an error, with the same arguments and the same draws."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from mdpipe._seeding.draws import coroutine_row, current

_FIRST_PAUSE_S = 0.05
_MAX_PAUSE_S = 10.0


def _pause_s(failures: int) -> float:
    """Doubling, with jitter so that rows which failed together do not return together."""
    jitter = 0.5 + os.urandom(1)[0] / 255  # not from `random`, which is the user's
    return float(min(_FIRST_PAUSE_S * 2 ** min(failures, 20), _MAX_PAUSE_S) * jitter)


class Retrying:
    """`rewind` puts back the generators that a failed call may have drawn from."""

    def __init__(self, retries: int, final: tuple[type[BaseException], ...]) -> None:
        self.made: list[None] = []  # one for each retry: threads can append with no lock
        self.retries = retries
        self._final = final  # errors that will not pass

    def call(
        self, function: Callable[..., Any], values: Sequence[Any], key: int, rewind: Callable[[], None] | None
    ) -> Any:
        for failures in range(self.retries):
            current.row[:] = key, None
            try:
                return function(*copy.deepcopy(values))  # it may change them before it fails
            except self._final:
                raise
            except Exception:
                self.made.append(None)
            time.sleep(_pause_s(failures))
            if rewind is not None:
                rewind()
        current.row[:] = key, None
        return function(*values)

    async def call_async(
        self, function: Callable[..., Any], values: Sequence[Any], key: int, rewind: Callable[[], None] | None
    ) -> Any:
        import asyncio

        for failures in range(self.retries):
            coroutine_row.set([key, None])
            try:
                return await function(*copy.deepcopy(values))
            except self._final:
                raise
            except Exception:
                self.made.append(None)
            await asyncio.sleep(_pause_s(failures))
            if rewind is not None:
                rewind()
        coroutine_row.set([key, None])
        return await function(*values)

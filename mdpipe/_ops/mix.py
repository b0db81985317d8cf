"""`mix`: rows from several inputs, drawn by weight."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._ops.buffered import Arrangement, Buffer, BufferedOp, Port, draw_key, draws_from, unknown_length
from mdpipe._ops.op import ENDLESS, Length
from mdpipe._ops.rowwise import describe_function
from mdpipe._plan.traits import Traits
from mdpipe._schedule.mixing import Mixed, Schedule
from mdpipe._seeding.draws import combine
from mdpipe._util.checks import check_int, check_number


def check_weights(weights: Any, count: int) -> list[float]:
    if isinstance(weights, str | Mapping) or not hasattr(weights, "__iter__"):
        raise TypeError(f"weights must be a list of numbers, not {weights!r:.80}")
    shares = [check_number("a weight", weight, 0, 1e300) for weight in weights]
    if len(shares) != count or not any(shares):
        raise ValueError(f"weights must hold a number for each of the {count} datasets, not all 0")
    return shares


def check_schedule(weights: Any, count: int) -> Schedule:
    """From a list of weights, or a dict of such lists by the row from which each holds."""
    if not isinstance(weights, Mapping):
        return [(0, check_weights(weights, count))]
    schedule = sorted(
        (check_int("a row of the schedule", row, 0, 2**62), check_weights(each, count))
        for row, each in weights.items()
    )
    if not schedule or schedule[0][0]:
        raise ValueError("a schedule of weights must begin at row 0")
    return schedule


@dataclass(eq=False)
class MixOp(BufferedOp):
    """With on_end="repeat", each input is an endless `repeat`, whose first round the scheduler measures."""

    weights: Schedule | Callable[[int], Sequence[float]]
    on_end: str = "stop"
    included: Sequence[bool] = ()  # for each dataset that the user gave: whether it is an input
    shard_id: int = 0
    num_shards: int = 1

    def traits(self) -> Traits:
        return Mixed()

    def draws_order(self) -> bool:
        return True

    def length(self, inputs: Sequence[Length]) -> Length:
        if self.on_end == "stop":
            return unknown_length(inputs)
        return ENDLESS if self.on_end == "continue" and ENDLESS in inputs else None

    def fingerprint(self) -> Any:
        if callable(self.weights):
            return describe_function(self.weights)
        return self.weights[0][1] if len(self.weights) == 1 else self.weights

    def user_code(self) -> list[Any]:
        return [self.weights] if callable(self.weights) else []

    def _weights_now(self, state: Buffer) -> tuple[list[float], float]:
        """The weights for the next output, and the number of the first output that they may not hold for."""
        weights, before = state.weights or self.weights, state.handed.get("drawn", 0)
        row = before + state.number * self.num_shards
        if callable(weights):
            state.task.at = None
            state.task.enter(combine(draw_key(state), state.number), row, None)
            return list(weights(row)), state.number + 1
        at = bisect_right([first for first, _ in weights], row)
        until = -((before - weights[at][0]) // self.num_shards) if at < len(weights) else math.inf
        return weights[at - 1][1], until

    def _look_ahead(
        self, state: Buffer, port: Port, live: list[Port], unread: set[int]
    ) -> Generator[int, None, None]:
        """Before each draw it is known which inputs have a next row, so the draw cannot depend on timing."""
        if not (port.ids or (yield from port.wait())):
            live.remove(port)
            unread.discard(port.number)
        elif self.on_end == "repeat" and port.ids[0] // len(state.ports) >= port.first_round:
            unread.discard(port.number)

    def arrange(self, state: Buffer) -> Arrangement:
        key = combine(draw_key(state), self.shard_id) if self.shard_id else draw_key(state)
        if drawn := state.handed.get("drawn"):
            key = combine(key, drawn, 1)
        goes_on, until = self.on_end != "stop", 0.0
        weights: list[float] | None = None
        live: list[Port] = []
        bounds: list[float] = []
        for draw in draws_from(key, state.number):
            if state.number >= until:
                now, until = self._weights_now(state)
                if now != weights:
                    weights, bounds = now, []
                    shares = check_weights(now, len(state.ports))
                    live = [port for port in state.ports if shares[port.number]]
                    unread = {port.number for port in live}  # those with rows that were never given
                    for port in live[:] if goes_on else ():
                        yield from self._look_ahead(state, port, live, unread)
            if not unread:
                return
            if len(bounds) != len(live):
                own = [shares[port.number] for port in live]
                bounds = [*(np.cumsum(own) / sum(own) * 2.0**64).tolist()[:-1], math.inf]
            port = live[bisect_right(bounds, draw)]
            if not (port.ids or (yield from port.wait())):
                return
            yield (port.ids.popleft(),), 0
            if goes_on:
                yield from self._look_ahead(state, port, live, unread)

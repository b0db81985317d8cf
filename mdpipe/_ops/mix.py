"""`mix`: rows from several inputs, drawn by weight."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._ops.buffered import Arrangement, Buffer, BufferedOp, draw_key, draws_from, unknown_length
from mdpipe._ops.op import Length
from mdpipe._seeding.draws import combine


@dataclass(eq=False)
class MixOp(BufferedOp):
    """Ends when the input that is drawn has run out, so the weights hold to the end."""

    weights: Sequence[float]
    shard_id: int = 0

    def draws_order(self) -> bool:
        return True

    def length(self, inputs: Sequence[Length]) -> Length:
        return unknown_length(inputs)

    def fingerprint(self) -> Any:
        return self.weights

    def arrange(self, state: Buffer) -> Arrangement:
        bounds = (np.cumsum(self.weights) / sum(self.weights) * 2.0**64).tolist()[:-1]
        key = combine(draw_key(state), self.shard_id) if self.shard_id else draw_key(state)
        for draw in draws_from(key, state.number):
            port = state.ports[bisect_right(bounds, draw)]
            if not (port.ids or (yield from port.wait())):
                return
            yield (port.ids.popleft(),), 0

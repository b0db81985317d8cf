"""How much memory of its own each op's workers will come to hold, judged from how it has grown."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mdpipe._metrics.window import Window
from mdpipe._tune import gauges

_SPAN_S = 1.5  # growth is measured over this long
_PLANNED_S = 10.0  # and a pool is sized as if it went on for this long
_PEAK_KEPT_S = 30.0
_STEADY_BYTES = 4 * 2**20  # any worker gains a few MiB as it touches the pages that it was forked with


class Peak(NamedTuple):
    at_s: float
    nbytes: int
    seen_s: float  # when a worker was last that large


@dataclass(frozen=True)
class Footprints:
    """The largest size so far counts: new workers are smaller, but only until they have done as much."""

    peaks: Mapping[str, tuple[Peak, ...]] = field(default_factory=dict)  # by op, over the last `_SPAN_S`

    def add(self, window: Window) -> Footprints:
        now_s, peaks = window.start_s + window.duration_s, dict(self.peaks)
        for op in window.ops:
            if not op.worker_bytes:
                continue
            past, peak = peaks.get(op.name, ()), Peak(now_s, op.worker_bytes, now_s)
            if past and past[-1].nbytes > op.worker_bytes and now_s < past[-1].seen_s + _PEAK_KEPT_S:
                peak = past[-1]._replace(at_s=now_s)
            peaks[op.name] = (*(each for each in past if each.at_s > now_s - _SPAN_S), peak)
        return Footprints(peaks)

    def growth(self, seconds: float) -> dict[str, int]:
        """The bytes that a worker of each op will gain in that time, at its present pace."""
        return {
            name: int(seconds * gauges.ratio(grown, peaks[-1].at_s - peaks[0].at_s))
            for name, peaks in self.peaks.items()
            if (grown := peaks[-1].nbytes - peaks[0].nbytes) > _STEADY_BYTES
        }

    def expected(self) -> dict[str, int]:
        """The bytes to plan for, for a worker of each op."""
        growth = self.growth(_PLANNED_S)
        return {name: peaks[-1].nbytes + growth.get(name, 0) for name, peaks in self.peaks.items()}

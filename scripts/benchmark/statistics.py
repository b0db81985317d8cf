"""Paired ratios, their intervals, and what counts as meeting a target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Estimate:
    median: float
    low: float
    high: float


def estimate(values: Sequence[float]) -> Estimate:
    """The median, and the sign test's interval for it: 90% or more from five values on, else their range."""
    ordered, count = sorted(values), len(values)
    dropped = 0
    while 2 * sum(math.comb(count, below) for below in range(dropped + 2)) <= 0.10 * 2**count:
        dropped += 1
    return Estimate(median(ordered), ordered[dropped], ordered[-1 - dropped])


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """Over the rounds that both ran: a loader that is far behind leaves early."""
    return estimate([a / b for a, b in zip(ours, theirs)])


def control_spread(first: Sequence[float], second: Sequence[float]) -> float:
    """The median fraction by which the slower of two copies of one loader trailed the other in a round."""
    return median(1 - min(pair) / max(pair) for pair in zip(first, second, strict=True))


def verdict(ratio: float, target: float, spread: float) -> str:
    if ratio >= target:
        return "met"
    return "short, within noise" if 1 - ratio / target < spread else "missed"


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]

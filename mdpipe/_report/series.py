"""What is plotted over time, on the page and in the trace alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mdpipe._metrics.window import OpWindow, Window
from mdpipe._report.profile import Sample, joined, thinned
from mdpipe._tune import gauges
from mdpipe._tune.evidence import settings_of

_MIB = 2**20
_SMOOTH_STEPS = 16  # a step time over fewer steps is noisy, since windows count whole steps
_LEAST_POINTS = 40
_LEAST_S = 0.02
_GAP_S = 0.05


class Chart(NamedTuple):
    title: str
    unit: str
    measure: Callable[[Window], dict[str, float | None]]  # by the line's name
    whole: bool = False  # a setting, which is a whole number


def _step_time(window: Window) -> dict[str, float | None]:
    times = {"whole step": window.duration_s, "waiting for data": window.trainer_wait_s}
    return {name: 1000 * each / window.steps if window.steps else None for name, each in times.items()}


def _memory(window: Window) -> dict[str, float | None]:
    held = gauges.held_bytes(window)
    return {"rings and workers": held / _MIB, "rings": sum(op.ring_bytes for op in window.ops) / _MIB}


def _by_op(measure: Callable[[OpWindow, Window], float]) -> Callable[[Window], dict[str, float | None]]:
    return lambda window: {op.name: measure(op, window) for op in window.ops}


_CHARTS = (
    Chart("Step time", "ms", _step_time),
    Chart("Workers", "", _by_op(lambda op, window: op.workers), whole=True),
    Chart("Ring occupancy", "%", _by_op(lambda op, window: 100 * gauges.output_utilization(op))),
    Chart("Ring depth", "slots", _by_op(lambda op, window: op.depth), whole=True),
    Chart("CPU", "cores", _by_op(lambda op, window: gauges.ratio(op.cpu_s, window.duration_s))),
    Chart("Memory", "MiB", _memory),
)


def _in_flight(window: Window) -> dict[str, float | None]:
    return {op.name: gauges.ratio(op.in_flight_s, window.duration_s) for op in window.ops if op.may_overlap}


def _concurrency(window: Window) -> dict[str, float | None]:
    return {op.name: op.concurrency for op in window.ops if op.may_overlap}


def charts(whole: Window) -> list[Chart]:
    """Those that apply to a pipeline, given its whole run."""
    found = list(_CHARTS)
    if any(op.may_overlap for op in whole.ops):
        found += [
            Chart("Concurrency", "", _concurrency, whole=True),
            Chart("Calls in flight", "", _in_flight),
        ]
    if any(op.cache_hits for op in whole.ops) or whole.cache_bytes:
        found.append(Chart("Cached images", "MiB", lambda window: {"decoded": window.cache_bytes / _MIB}))
    if retried := [op.name for op in whole.ops if op.retries]:

        def retries(window: Window) -> dict[str, float | None]:
            ops = (op for op in window.ops if op.name in retried)
            return {op.name: gauges.ratio(op.retries, window.duration_s) for op in ops}

        found.append(Chart("Retries", "a second", retries))
    return found


def has_gap(first: Sample, second: Sample) -> bool:
    """Whether the pipeline was closed, or the profiler off, between the two."""
    return second.window.start_s - first.end_s > _GAP_S


def points(samples: Sequence[Sample], most: int) -> list[Sample]:
    """At most `most` samples, each long enough to mean something."""
    steps = max(1, min(_SMOOTH_STEPS, sum(sample.window.steps for sample in samples) // _LEAST_POINTS))
    groups: list[list[Sample]] = []
    for sample in samples:
        group = groups[-1] if groups else []
        if group and not has_gap(group[-1], sample) and _belongs(group, sample, steps):
            group.append(sample)
        else:
            groups.append([sample])
    return thinned([joined(group) for group in groups], most)


def _belongs(group: list[Sample], sample: Sample, steps: int) -> bool:
    short = sum(each.window.steps for each in group) < steps or sample.window.duration_s < _LEAST_S
    return short and settings_of(group[-1].window) == settings_of(sample.window)

"""A profile in Chrome's JSON trace format: a process for each pipeline, and a thread for each op."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from mdpipe._report import series
from mdpipe._report.profile import PipelineProfile, Profile, Sample
from mdpipe._tune import gauges

_RANK_PIDS = 100  # so that the traces of several ranks can be joined
Event = dict[str, Any]


def render(profile: Profile) -> str:
    events: list[Event] = []
    for number, pipeline in enumerate(profile.pipelines, 1):
        pid = _RANK_PIDS * (profile.rank or 0) + number
        title = f"Pipeline {number}" + ("" if profile.rank is None else f" of rank {profile.rank}")
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        events += [{"pid": pid, **event} for event in _events(pipeline, pid * 10_000)]
    other = {"version": 1, "started": profile.started, "mdpipe_version": profile.mdpipe_version}
    return json.dumps({"traceEvents": events, "otherData": other}, separators=(",", ":")) + "\n"


def _us(seconds: float) -> int:
    return round(1e6 * seconds)


def _events(pipeline: PipelineProfile, first_tid: int) -> Iterator[Event]:
    tids = {name: tid for tid, name in enumerate(["AutoTune", "Trainer", *pipeline.captions], first_tid)}
    for name, tid in tids.items():
        yield {"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": name}}
    charts = series.charts(pipeline.whole())
    for sample in series.points(pipeline.samples, len(pipeline.samples)):
        start = _us(sample.window.start_s)
        for thread, name, figures in _spans(sample):
            span = {"ts": start, "dur": _us(sample.end_s) - start, "tid": tids[thread]}
            yield {"ph": "X", "name": name, "args": figures, **span}
        for chart in charts:
            measured = chart.measure(sample.window).items()
            if values := {name: round(value, 3) for name, value in measured if value is not None}:
                name = f"{chart.title} ({chart.unit})" if chart.unit else chart.title
                yield {"ph": "C", "name": name, "ts": start, "args": values}
    for each in pipeline.decisions:
        name = f"{each.op} {each.setting}: {each.old} to {each.new}"
        moment = {"ts": _us(each.time_s), "tid": tids["AutoTune"], "s": "t"}
        yield {"ph": "i", "name": name, "args": {"reason": each.reason}, **moment}


def _spans(sample: Sample) -> Iterator[tuple[str, str, dict[str, int]]]:
    """(thread, name, figures) for the trainer and each op that worked."""
    window = sample.window
    yield (
        "Trainer",
        f"waits {gauges.wait_share(window):.0%}",
        {"steps": window.steps, "epoch": window.epoch + 1},
    )
    for op in window.ops:
        if op.chunks:
            busy = min(1.0, gauges.ratio(op.busy_s, window.duration_s * op.workers))
            figures = {"rows": op.rows, "chunks": op.chunks, "workers": op.workers}
            if op.may_overlap or op.calls:
                figures |= {"concurrency": op.concurrency, "calls": op.calls, "retries": op.retries}
            yield op.name, f"busy {busy:.0%}", figures

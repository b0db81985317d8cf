"""A profile as one HTML page. All text is in the markup, escaped; the script only plots."""

from __future__ import annotations

import base64
import hashlib
import json
import math
from dataclasses import replace
from importlib import resources
from typing import Any

from mdpipe._metrics.text import html_table, markup, show_bytes
from mdpipe._metrics.window import Budget, Window, merge
from mdpipe._report import drawing, series
from mdpipe._report.profile import PipelineProfile, Profile
from mdpipe._tune import explain, findings, gauges
from mdpipe._tune.actions import CACHE, CONCURRENCY, DEPTH, WORKERS
from mdpipe._tune.costs import Costs, measure
from mdpipe._tune.voice import Voice, loader_arguments

_MAX_POINTS = 160
_LOADER_SETTINGS: dict[str, str] = {WORKERS: "num_workers", DEPTH: "batches kept ready"}
_EMPTY = (
    '<section><div class="verdict"><h1>Nothing was recorded</h1><p>No pipeline was read inside the '
    "profiler's block. Debug mode measures nothing.</p></div></section>"
)


def render(profile: Profile) -> str:
    licence = f"/* uPlot's licence:\n{_asset('uplot/LICENSE')}*/\n"
    script = licence + _asset("uplot/uPlot.iife.min.js") + _asset("report.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:"
    title = "mdpipe profile" + ("" if profile.rank is None else f", rank {profile.rank}")
    # The one with the most steps comes first. They keep the numbers that the trace gives them.
    pipelines = sorted(enumerate(profile.pipelines, 1), key=lambda pair: -pair[1].whole().steps)
    several = len(pipelines) > 1
    links = (
        "".join(f'<a href="#pipeline-{n}">{markup(_name(n, each))}</a>' for n, each in pipelines) * several
    )
    dropped = f" {profile.pipelines_dropped:,} more pipelines were left out." * bool(
        profile.pipelines_dropped
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{_asset("uplot/uPlot.min.css")}{_asset("report.css")}</style>
</head>
<body>
<header><b>{title}</b><nav>{links}</nav><span>{markup(profile.started.replace("T", " "))}</span></header>
<main>{"".join(_section(*pair, several) for pair in pipelines) or _EMPTY}</main>
<footer>Recorded by mdpipe {markup(profile.mdpipe_version)}. Charts by uPlot.{dropped}</footer>
<script>{script}</script>
</body>
</html>
"""


def _asset(name: str) -> str:
    return resources.files("mdpipe._report").joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _name(number: int, pipeline: PipelineProfile) -> str:
    return f"Pipeline {number}: {next(iter(pipeline.captions))}"


def _section(number: int, pipeline: PipelineProfile, named: bool) -> str:
    whole = pipeline.whole()
    judged = pipeline.verdict.window if pipeline.verdict else whole
    budget = pipeline.verdict.budget if pipeline.verdict else Budget(math.inf, 0, 0)
    costs = measure(judged, whole, budget)
    notes = findings.notes(costs, whole.ops, budget, Voice(loader=pipeline.loader))
    listed = "".join(f"<li>{markup(note)}</li>" for note in notes)
    name = f'<p class="name">{markup(_name(number, pipeline))}</p>' * named
    basis = f"Over {judged.steps:,} {'steady steps near the end' if pipeline.verdict else 'steps'}."
    data = json.dumps(_chart_data(pipeline), separators=(",", ":")).replace("<", "\\u003c")
    return f"""
<section id="pipeline-{number}">{name}
{_verdict(pipeline)}
{_figures(pipeline, whole, costs)}
<h2>The pipeline <small>{basis} The slow op has a full ring before it
and an empty one of its own.</small></h2>
{drawing.render(pipeline, costs)}
<ul class="notes">{listed}</ul>
<h2>Over time <small>{"Dashed lines are the tuner's decisions. " * bool(pipeline.decisions)}Drag to zoom,
and double-click to zoom out.</small></h2>
<div class="charts"><script type="application/json">{data}</script></div>
<h2>The tuner's decisions</h2>
{_decisions(pipeline)}
<h2>Settings to copy</h2>
{_settings(pipeline)}
</section>"""


def _verdict(pipeline: PipelineProfile) -> str:
    verdict = pipeline.verdict
    if verdict is None:
        side, headline, rest = "", "No verdict", "too few steps were measured."
    else:
        side = "network" if verdict.op is None else "data"
        headline = explain.NETWORK_BOUND if verdict.op is None else explain.DATA_BOUND
        rest = verdict.text.removeprefix(f"{headline}: ")
    detail = markup(rest[:1].upper() + rest[1:])
    return f'<div class="verdict {side}"><h1>{markup(headline)}</h1><p>{detail}</p></div>'


def _figures(pipeline: PipelineProfile, whole: Window, costs: Costs) -> str:
    judged = costs.window
    before = _untuned(pipeline) if pipeline.decisions else None
    budget = pipeline.verdict and pipeline.verdict.budget
    others = "; other programs have the rest" if budget and findings.crowded_out(costs, budget) else ""
    remote = gauges.ratio(sum(op.cpu_s for op in judged.ops if op.remote), judged.duration_s)
    peak = max(gauges.held_bytes(sample.window) + sample.window.cache_bytes for sample in pipeline.samples)
    runs = f", {pipeline.runs:,} runs" * (pipeline.runs > 1)
    figures = [
        ("Step time", _step_time(judged), f"{_step_time(before)} before tuning" if before else ""),
        (
            "Waiting for data",
            f"{gauges.wait_share(judged):.0%}",
            f"{gauges.wait_share(before):.0%} before tuning" if before else "of the trainer's time",
        ),
        (
            "Cores used",
            f"{costs.cores_used:.1f}",
            (f"of {budget.cores:.3g}" if budget else "")
            + f", and {remote:.1f} remote" * bool(remote)
            + others,
        ),
        ("Peak memory", show_bytes(peak), f"of {show_bytes(budget.memory_bytes)}" if budget else ""),
        ("Steps", f"{whole.steps:,}", f"in {_clock(whole.duration_s)}{runs}"),
    ]
    items = "".join(
        f"<div><dt>{name}</dt><dd>{value}<small>{note}</small></dd></div>" for name, value, note in figures
    )
    return f'<dl class="figures">{items}</dl>'


def _untuned(pipeline: PipelineProfile) -> Window | None:
    """The stretch before the first decision, without the start of the workers."""
    early = [sample.window for sample in pipeline.samples if sample.end_s <= pipeline.decisions[0].time_s]
    begun = next((at for at, window in enumerate(early) if window.steps), len(early))
    steady = early[begun + 1 :]
    return merge(steady) if any(window.steps for window in steady) else None


def _step_time(window: Window) -> str:
    return f"{1000 * window.duration_s / window.steps:,.1f} ms" if window.steps else "none"


def _clock(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _chart_data(pipeline: PipelineProfile) -> dict[str, Any]:
    """A value holds until the next time; None is a gap."""
    times: list[float] = []
    windows: list[Window | None] = []
    points = series.points(pipeline.samples, _MAX_POINTS)
    for sample, following in zip(points, [*points[1:], None]):
        times.append(sample.window.start_s)
        windows.append(sample.window)
        if following is None or series.has_gap(sample, following):
            times += [sample.end_s] * (2 if following else 1)
            windows += [sample.window, None] if following else [sample.window]
    charts = []
    for chart in series.charts(pipeline.whole()):
        measured = [chart.measure(window) if window else {} for window in windows]
        lines = [
            {"name": name, "values": [_short(each.get(name)) for each in measured]} for name in measured[0]
        ]
        charts.append({"title": chart.title, "unit": chart.unit, "whole": chart.whole, "lines": lines})
    return {
        "times": [round(time_s, 3) for time_s in times],
        "charts": charts,
        "ops": list(pipeline.captions),
        "decisions": [round(decision.time_s, 3) for decision in pipeline.decisions],
    }


def _short(value: float | None) -> float | None:
    return None if value is None else round(value, 0 if value >= 1000 else 2) if value % 1 else int(value)


def _decisions(pipeline: PipelineProfile) -> str:
    if pipeline.policy is None:
        switch = 'num_workers="auto"' if pipeline.loader else "ds.config.set_enable_autotune(True)"
        return f"<p>AutoTune was off. <code>{switch}</code> turns it on.</p>"
    if not pipeline.decisions:
        return f"<p>AutoTune was on, with the {markup(pipeline.policy)} policy, and changed nothing.</p>"
    rows = [
        (
            _clock(each.time_s),
            str(each.epoch + 1),
            each.op,
            _LOADER_SETTINGS.get(each.setting, each.setting) if pipeline.loader else each.setting,
            " → ".join(map(show_bytes if each.setting == CACHE else str, (each.old, each.new))),
            each.reason,
        )
        for each in pipeline.decisions
    ]
    table = html_table([("Time", "Epoch", "Op", "Setting", "Change", "Reason"), *rows])
    dropped = f"<p>{pipeline.decisions_dropped:,} more, from the middle of the run, were not kept.</p>"
    return f'<div class="decisions" tabindex="0">{table}</div>{dropped * bool(pipeline.decisions_dropped)}'


def _settings(pipeline: PipelineProfile) -> str:
    verdict, ops = pipeline.verdict, pipeline.final_ops()
    origin = "Where AutoTune ended." if pipeline.policy else "What this run used."
    if pipeline.policy is None and verdict and verdict.op:
        sizes = zip(ops, verdict.advice)
        advised = tuple(replace(op, workers=workers, depth=depth) for op, (_, workers, depth) in sizes)
        if advised != ops:
            ops, origin = advised, "Predicted from this run's costs, and not tried."
    if pipeline.loader:
        how, lines = "Give these arguments to the <code>DataLoader</code>.", [loader_arguments(ops)]
    else:
        overlap = f" and <code>{CONCURRENCY}</code>," if any(op.may_overlap for op in ops) else ""
        how = (
            f"Run these lines on a new iterator, or give each op its <code>{WORKERS}</code>{overlap} and "
            f"call <code>ds.config.set_prefetch_size({max(op.depth for op in ops)})</code>."
        )
        lines = [
            f"iterator.resize({json.dumps(op.name)}, {WORKERS}={op.workers}, {DEPTH}={op.depth}"
            + (f", {CONCURRENCY}={op.concurrency})" if op.may_overlap else ")")
            for op in ops
        ]
    code = "\n".join(map(markup, lines))
    return f'<p>{origin} {how}</p><div class="settings"><pre>{code}</pre></div>'

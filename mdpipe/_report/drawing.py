"""The pipeline as boxes and arrows, in HTML."""

from __future__ import annotations

from mdpipe._metrics.text import markup, show_seconds
from mdpipe._metrics.window import Window
from mdpipe._report.profile import PipelineProfile
from mdpipe._tune import findings, gauges
from mdpipe._tune.costs import Costs, OpCost

COLOURS = 8  # --line0 and on, in report.css
_MAX_NESTING = 32


def render(pipeline: PipelineProfile, costs: Costs) -> str:
    window, ops = costs.window, {cost.op.name: cost for cost in costs.ops}
    colours = {name: at % COLOURS for at, name in enumerate(ops)}
    verdict = pipeline.verdict

    def box(cost: OpCost) -> str:
        name = cost.op.name
        marked = verdict is not None and verdict.op == name
        unit = "batch" if pipeline.loader or cost.op.batches else "row"
        return _op_box(cost, window, pipeline.captions[name], unit, colours[name], marked)

    def chain(inputs: tuple[str, ...], nesting: int) -> str:
        boxes = []
        while len(inputs) == 1:
            boxes.append(box(ops[inputs[0]]))
            inputs = ops[inputs[0]].op.inputs
        if inputs and nesting < _MAX_NESTING:
            branches = "".join(f'<div class="chain">{chain((name,), nesting + 1)}</div>' for name in inputs)
            boxes.append(f'<div class="branches">{branches}</div>')
        return "".join(reversed(boxes))

    read = {name for op in window.ops for name in op.inputs}
    trainer = _trainer_box(window, verdict is not None and verdict.op is None)
    return f'<div class="chain">{chain(tuple(name for name in ops if name not in read), 0)}{trainer}</div>'


def _op_box(cost: OpCost, window: Window, caption: str, unit: str, colour: int, marked: bool) -> str:
    op = cost.op
    where = "remote " if op.remote else ""
    pool = f"<b>{op.workers}</b> {where}worker{'s' * (op.workers != 1)}{', by nature' * op.sequential}"
    overlap = f", concurrency <b>{op.concurrency}</b>" if op.may_overlap else ""
    time = f", {show_seconds(findings.own_time_s(cost))} a {unit}" if findings.own_time_s(cost) else ""
    return _box(
        f'<i style="background: var(--line{colour})"></i>{markup(op.name)}',
        caption,
        pool + overlap + time,
        {"Busy": cost.load, "CPU": gauges.worker_cpu(op, window), "Ring fill": gauges.output_utilization(op)},
        marked,
    )


def _trainer_box(window: Window, marked: bool) -> str:
    waits = gauges.wait_share(window)
    own_ms = 1000 * gauges.ratio(window.duration_s * (1 - waits), window.steps)
    facts = f"<b>{own_ms:,.1f}</b> ms a step"
    return _box(
        "Trainer",
        "The network, and the rest of your loop",
        facts,
        {"Busy": 1 - waits, "Waiting": waits},
        marked,
    )


def _box(title: str, caption: str, facts: str, shares: dict[str, float], marked: bool) -> str:
    bars = "".join(
        f'<span>{name}</span><span class="bar"><span style="width: {min(1.0, share):.0%}"></span></span>'
        f"<span>{min(1.0, share):.0%}</span>"
        for name, share in shares.items()
    )
    flag = '<span class="flag">Bottleneck</span>' * marked
    return (
        f'<div class="op{" bottleneck" * marked}">{flag}<h3>{title}</h3>'
        f'<p class="caption" title="{markup(caption)}">{markup(caption)}</p>'
        f'<p>{facts}</p><div class="bars">{bars}</div></div>'
    )

"""The pipeline as boxes and arrows, in HTML."""

from __future__ import annotations

from mdpipe._metrics.text import markup
from mdpipe._metrics.window import OpWindow, Window
from mdpipe._report.profile import PipelineProfile
from mdpipe._tune import gauges

COLOURS = 8  # --line0 and on, in report.css
_MAX_NESTING = 32


def render(pipeline: PipelineProfile, window: Window) -> str:
    ops = {op.name: op for op in window.ops}
    colours = {name: at % COLOURS for at, name in enumerate(ops)}
    verdict = pipeline.verdict

    def box(op: OpWindow) -> str:
        marked = verdict is not None and verdict.op == op.name
        return _op_box(op, window, pipeline.captions[op.name], colours[op.name], marked)

    def chain(inputs: tuple[str, ...], nesting: int) -> str:
        boxes = []
        while len(inputs) == 1:
            boxes.append(box(ops[inputs[0]]))
            inputs = ops[inputs[0]].inputs
        if inputs and nesting < _MAX_NESTING:
            branches = "".join(f'<div class="chain">{chain((name,), nesting + 1)}</div>' for name in inputs)
            boxes.append(f'<div class="branches">{branches}</div>')
        return "".join(reversed(boxes))

    read = {name for op in window.ops for name in op.inputs}
    trainer = _trainer_box(window, verdict is not None and verdict.op is None)
    return f'<div class="chain">{chain(tuple(name for name in ops if name not in read), 0)}{trainer}</div>'


def _op_box(op: OpWindow, window: Window, caption: str, colour: int, marked: bool) -> str:
    where = "remote " if op.remote else ""
    pool = f"<b>{op.workers}</b> {where}worker{'s' * (op.workers != 1)}{', by nature' * op.sequential}"
    cost = f", {1000 * op.busy_s / op.rows:,.3g} ms a row" if op.rows else ""
    if op.rows and op.busy_s >= op.rows:
        cost = f", {op.busy_s / op.rows:,.1f} s a row"
    busy = gauges.ratio(op.busy_s, window.duration_s * op.workers)
    return _box(
        f'<i style="background: var(--line{colour})"></i>{markup(op.name)}',
        caption,
        pool + cost,
        {"Busy": busy, "CPU": gauges.worker_cpu(op, window), "Ring fill": gauges.output_utilization(op)},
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

"""The table and verdict of `explain()`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mdpipe._metrics.window import Budget, OpWindow, Verdict
from mdpipe._tune import findings, gauges, sizing
from mdpipe._tune.actions import DEPTH, WORKERS, Key
from mdpipe._tune.costs import Costs, OpCost
from mdpipe._tune.diagnosis import diagnose
from mdpipe._tune.sizing import Bound
from mdpipe._tune.voice import Voice, prefetch_factor

NO_EVIDENCE = "Nothing has been measured yet: take a few batches first."
DATA_BOUND = "Data is the bottleneck"
NETWORK_BOUND = "The network is the bottleneck"
_KEEPS_UP = f"{NETWORK_BOUND}: the pipeline keeps up with the trainer."
_STALE = "Data was the bottleneck before the last resize, whose effect is not yet measured."


def explain(
    costs: Costs,
    totals: Sequence[OpWindow],
    budget: Budget,
    bounds: Mapping[Key, Bound],
    tuning: bool,
    voice: Voice,
) -> str:
    cluster = voice.cluster or "the cluster"
    twice = replace(budget, cores=2 * budget.cores, remote_cores=2 * budget.remote_cores)
    doubled = sizing.plan(costs, twice, bounds).limit.rate
    remote = f", and {twice.remote_cores:.3g} on {cluster}" if budget.remote_cores else ""
    alone = " to itself" if findings.crowded_out(costs, budget) else ""
    return "\n".join(
        [
            *_table(costs, voice),
            *findings.notes(costs, totals, budget, voice),
            *_remote_lines(costs, budget, cluster),
            f"The trainer took {costs.rate:,.1f} steps a second and waited {costs.waited:.0%} of its time. "
            + findings.cores(costs, budget),
            judge(costs, budget, bounds, tuning, voice).text,
            f"With twice the cores ({twice.cores:.3g}{remote}){alone}, "
            f"tuned: about {doubled:,.1f} steps a second.",
        ]
    )


def judge(
    costs: Costs, budget: Budget, bounds: Mapping[Key, Bound], tuning: bool, voice: Voice | None = None
) -> Verdict:
    """What limits the pipeline and, where tuning cannot help, what the user could change."""
    plan = sizing.plan(costs, budget, bounds)
    names = [cost.op.name for cost in costs.ops]
    advice = tuple(
        (name, plan.settings[Key(name, WORKERS)], plan.settings[Key(name, DEPTH)]) for name in names
    )
    if costs.waited < gauges.DATA_BOUND_WAIT:
        return Verdict(_KEEPS_UP, None, costs.window, budget, advice)
    found = diagnose(costs, budget, plan, tuning, voice or Voice())
    if found is None:
        return Verdict(
            _STALE, max(costs.ops, key=lambda cost: cost.load).op.name, costs.window, budget, advice
        )
    return Verdict(f"{DATA_BOUND}: {found.text}", found.op, costs.window, budget, advice)


def _remote_lines(costs: Costs, budget: Budget, cluster: str) -> list[str]:
    ops = [cost.op for cost in costs.ops if cost.op.remote]
    lines = [
        f"{op.name} runs on {cluster}{', and includes ' * bool(op.includes)}{', '.join(op.includes)}."
        for op in ops
    ]
    used = gauges.ratio(sum(op.cpu_s for op in ops), costs.window.duration_s)
    return (
        [*lines, f"The remote workers used {used:.1f} of {budget.remote_cores:.3g} cores there."]
        if ops
        else []
    )


def _table(costs: Costs, voice: Voice) -> list[str]:
    overlaps = any(cost.op.may_overlap for cost in costs.ops)
    sizes = ("num_workers", "prefetch_factor") if voice.loader else ("workers", "depth")
    unit = "ms/batch" if voice.loader else "ms/row"
    rows = [("op", *sizes, *["concurrency"] * overlaps, unit, f"cpu {unit}", "busy", "nature")]
    for cost in costs.ops:
        op = cost.op
        counts = op.workers, prefetch_factor(op) if voice.loader else op.depth, *[op.concurrency] * overlaps
        times = (f"{1000 * seconds:.3f}" for seconds in (findings.own_time_s(cost), cost.cpu_s))
        rows.append((op.name, *map(str, counts), *times, f"{cost.load:.0%}", _nature(cost)))
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]])
        for row in rows
    ]


def _nature(cost: OpCost) -> str:
    nature = ["waits" if cost.waits else "computes"] if cost.step_s else ["not measured"]
    if findings.lacks_a_core(cost):
        nature.append("starved of a core")
    if cost.op.sequential or cost.op.workers == cost.op.max_workers:
        nature.append("cannot grow")
    return ", ".join(nature)

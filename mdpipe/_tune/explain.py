"""The table and verdict of `explain()`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mdpipe._metrics.window import Budget, Verdict
from mdpipe._tune import gauges, sizing
from mdpipe._tune.actions import DEPTH, WORKERS, Key
from mdpipe._tune.costs import Costs, OpCost
from mdpipe._tune.evidence import settings_of
from mdpipe._tune.sizing import Bound, Target

NO_EVIDENCE = "Nothing has been measured yet: take a few batches first."
_KEEPS_UP = "The network is the bottleneck: the pipeline keeps up with the trainer."
_HEADINGS = ("op", "workers", "depth", "ms/row", "cpu ms/row", "busy", "nature")


def explain(costs: Costs, budget: Budget, bounds: Mapping[Key, Bound], tuning: bool, cluster: str) -> str:
    twice = replace(budget, cores=2 * budget.cores, remote_cores=2 * budget.remote_cores)
    doubled = sizing.plan(costs, twice, bounds).limit.rate
    remote = f", and {twice.remote_cores:.3g} on {cluster}" if budget.remote_cores else ""
    return "\n".join(
        [
            *_table(costs),
            *_remote_lines(costs, budget, cluster),
            f"The trainer took {costs.rate:,.1f} steps a second and waited {costs.waited:.0%} of its time. "
            f"The job used {costs.cores_used:.1f} of {budget.cores:.3g} cores.",
            verdict(costs, budget, bounds, tuning),
            f"With twice the cores ({twice.cores:.3g}{remote}), tuned: about {doubled:,.1f} steps a second.",
        ]
    )


def verdict(costs: Costs, budget: Budget, bounds: Mapping[Key, Bound], tuning: bool) -> str:
    """What limits the pipeline and, where tuning cannot help, what the user could change."""
    return _KEEPS_UP if _keeps_up(costs) else judge(costs, budget, bounds, tuning).text


def judge(costs: Costs, budget: Budget, bounds: Mapping[Key, Bound], tuning: bool) -> Verdict:
    plan = sizing.plan(costs, budget, bounds)
    names = [cost.op.name for cost in costs.ops]
    advice = tuple((name, plan.settings[name, WORKERS], plan.settings[name, DEPTH]) for name in names)
    if _keeps_up(costs):
        return Verdict(_KEEPS_UP, None, costs.window, budget, advice)
    now = settings_of(costs.window)
    op = max(costs.ops, key=lambda cost: cost.step_s * cost.activity / cost.op.workers).op.name
    if costs.stale:
        text = "Data was the bottleneck before the last resize, whose effect is not yet measured."
        return Verdict(text, op, costs.window, budget, advice)
    key: Key = (op, WORKERS)
    if plan.settings[key] > now[key] and sizing.capacity(costs, now) < 0.9 * plan.limit.rate:
        remedy = "" if tuning else " Set num_parallel_workers, or call ds.config.set_enable_autotune(True)."
        cause = (
            f"{op} has too few workers. "
            f"With {plan.settings[key]}, expect about {plan.limit.rate:,.1f} steps a second.{remedy}"
        )
    else:
        blamed, cause = _obstacle(costs, budget, plan)
        op = blamed or op
    return Verdict(f"Data is the bottleneck: {cause}", op, costs.window, budget, advice)


def _keeps_up(costs: Costs) -> bool:
    return costs.waited < gauges.DATA_BOUND_WAIT


def _obstacle(costs: Costs, budget: Budget, plan: Target) -> tuple[str | None, str]:
    """The op at fault, if one is, and what limits the pipeline."""
    name, cause = plan.limit.op, plan.limit.cause
    heaviest = max(costs.ops, key=lambda cost: 0.0 if cost.op.remote else cost.step_cpu_s)
    congested = [cost.op.name for cost in costs.ops if sizing.congested(cost, budget) and cost.load > 0.5]
    if congested and cause != "remote cores":
        return congested[0], (
            f"the tasks of {congested[0]} queue for the cluster's cores or for the network. "
            "Add nodes, or put distribute() where rows are smaller."
        )
    if costs.cores_used < 0.7 * budget.cores and not budget.strict_cores:
        starved = [cost.op.name for cost in costs.ops if cost.starved and cost.load > 0.5]
        if starved and cause in ("trainer", "cores", "no gain"):
            return starved[0], f"{starved[0]} waits for cores that other programs use. Run them elsewhere."
        cause = "trainer" if cause == "cores" else cause
    if cause == "cores":
        return heaviest.op.name, (
            f"no cores are left, and {heaviest.op.name} takes "
            f"{gauges.ratio(heaviest.step_cpu_s, costs.step_cpu_s):.0%} of the CPU time. "
            "Make that op cheaper, do its work ahead of time, or give the job more cores."
        )
    return name if cause in ("sequential", "capped", "no gain") else None, {
        "trainer": "no pool is full, so work arrives unevenly or other programs delay it. "
        "A larger prefetch_size absorbs that.",
        "remote cores": "no remote cores are left. Add nodes to the cluster.",
        "memory": f"more workers would pass the memory budget of {gauges.show_bytes(budget.memory_bytes)}. "
        "Raise it with ds.config.set_memory_budget, or make rows smaller.",
        "processes": f"the limit of {budget.processes} workers is reached. "
        "Let each call fetch several rows at once, or raise the limits on processes and open files.",
        "sequential": f"{name} runs in one process by nature, so tuning cannot speed it up. Move its work "
        "into a map that follows it or, for a generator, give the source __getitem__ and __len__.",
        "capped": f"{name} has the most workers that you allow it. Raise that cap if you can.",
        "no gain": f"more workers did not speed up {name}. "
        "Look for what they share: a disk, a lock or a rate-limited service.",
    }[cause]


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


def _table(costs: Costs) -> list[str]:
    rows = [_HEADINGS, *map(_row, costs.ops)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]])
        for row in rows
    ]


def _row(cost: OpCost) -> tuple[str, ...]:
    op = cost.op
    nature = ["waits" if cost.waits else "computes"] if cost.step_s else ["not measured"]
    if cost.starved and cost.load > 0.5:
        nature.append("starved of a core")
    if op.sequential or op.workers == op.max_workers:
        nature.append("cannot grow")
    times = (f"{1000 * seconds:.3f}" for seconds in (cost.cpu_s + cost.wait_s, cost.cpu_s))
    return op.name, str(op.workers), str(op.depth), *times, f"{cost.load:.0%}", ", ".join(nature)

"""Why the trainer waits for data, and what would cure that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from mdpipe._metrics.window import Budget
from mdpipe._tune import findings, gauges, sizing
from mdpipe._tune.actions import CONCURRENCY, WORKERS, Key
from mdpipe._tune.costs import Costs, OpCost
from mdpipe._tune.evidence import settings_of
from mdpipe._tune.sizing import Cause, Target
from mdpipe._tune.voice import Voice


class Diagnosis(NamedTuple):
    op: str
    text: str
    # Set where only the user can help. It has no measured figure, so one fault always reads the same.
    advice: str | None = None


def diagnose(costs: Costs, budget: Budget, plan: Target, tuning: bool, voice: Voice) -> Diagnosis | None:
    """None if the pipeline was resized since it was measured."""
    slowest = max(costs.ops, key=lambda cost: cost.step_s * cost.activity / cost.op.workers)
    cause = plan.limit.cause
    crowded = findings.crowded_out(costs, budget) if cause in ("trainer", "cores", "no gain") else []
    if any(not cost.waits for cost in crowded):  # no resize would change this
        return _other_programs(crowded, voice)
    if costs.stale:
        return None
    if shortage := _shortage(slowest, costs, plan, tuning, voice):
        return Diagnosis(slowest.op.name, shortage)
    congested = [c.op.name for c in costs.ops if c.congested(budget) and c.load > findings.BUSY_POOL]
    if congested and cause != "remote cores":
        text = (
            f"the tasks of {congested[0]} queue for the cluster's cores or for the network. "
            "Add nodes, or put distribute() where rows are smaller."
        )
        return Diagnosis(congested[0], text, text)
    if crowded:
        return _other_programs(crowded, voice)
    if cause == "cores" and (budget.strict_cores or not findings.leaves_cores(costs, budget)):
        return _no_cores(costs, voice)
    if cause in ("trainer", "cores"):
        text = (
            "no pool is full, so work arrives unevenly or other programs delay it. "
            f"A larger {'prefetch_factor' if voice.loader else 'prefetch_size'} absorbs that."
        )
        return Diagnosis(slowest.op.name, text)
    blamed = next((cost for cost in costs.ops if cost.op.name == plan.limit.op), slowest)
    text = _limits(blamed, budget, voice)[cause]
    if cause in ("memory", "processes") and findings.could_overlap(blamed, voice):
        text += f' If {voice.subject(blamed.op.name)} is thread-safe, concurrency="auto" needs fewer workers.'
    return Diagnosis(blamed.op.name, text, text)


def _shortage(cost: OpCost, costs: Costs, plan: Target, tuning: bool, voice: Voice) -> str | None:
    """What other settings would do for the slowest op, if they would do much."""
    op = cost.op
    workers = plan.settings[Key(op.name, WORKERS)]
    concurrency = plan.settings.get(Key(op.name, CONCURRENCY), op.concurrency)
    if workers * concurrency <= op.workers * op.concurrency and workers <= op.workers:
        return None
    if sizing.capacity(costs, settings_of(costs.window)) >= 0.9 * plan.limit.rate:
        return None
    name, expect = voice.subject(op.name), f"expect about {plan.limit.rate:,.1f} steps a second."
    argument = "num_workers" if voice.loader else WORKERS
    if concurrency > op.concurrency:
        sizes = f"{argument}={workers} and {CONCURRENCY}={concurrency}"
        return f"{name} has too few rows in flight. With {sizes}, {expect}"
    automatic = 'make it "auto"' if voice.loader else "call ds.config.set_enable_autotune(True)"
    remedy = "" if tuning else f" Set {argument}, or {automatic}."
    instead = f" A higher {CONCURRENCY} takes less memory." if op.may_overlap and cost.waits else ""
    return f"{name} has too few workers. With {workers}, {expect}{remedy}{instead}"


def _other_programs(crowded: list[OpCost], voice: Voice) -> Diagnosis:
    text = findings.other_programs(crowded, voice)
    return Diagnosis(findings.worst_hit(crowded).op.name, text, text)


def _no_cores(costs: Costs, voice: Voice) -> Diagnosis:
    heaviest = max(costs.ops, key=lambda cost: 0.0 if cost.op.remote else cost.step_cpu_s)
    # The ops of a DataLoader are copies of one dataset.
    cpu_s = sum(cost.step_cpu_s for cost in costs.ops) if voice.loader else heaviest.step_cpu_s
    name, share = voice.subject(heaviest.op.name), gauges.ratio(cpu_s, costs.step_cpu_s)
    cure = "cheaper, do its work ahead of time, or give the job more cores."
    text = f"no cores are left, and {name} takes {share:.0%} of the CPU time. Make it {cure}"
    return Diagnosis(heaviest.op.name, text, f"no cores are left. Make {name} {cure}")


def _limits(cost: OpCost, budget: Budget, voice: Voice) -> Mapping[Cause, str]:
    name = voice.subject(cost.op.name)
    more = "rows in flight" if cost.op.tunes_concurrency else "workers"
    texts: dict[Cause, str] = {
        "remote cores": "no remote cores are left. Add nodes to the cluster.",
        "memory": f"more {more} would pass the memory budget of {gauges.show_bytes(budget.memory_bytes)}. "
        "Raise it with ds.config.set_memory_budget, or make rows smaller.",
        "processes": f"the limit of {budget.processes} workers is reached. "
        "Let each call fetch several rows at once, or raise the limits on processes and open files.",
        "sequential": f"{name} runs in one process by nature, so tuning cannot speed it up. Move its work "
        "into a map that follows it or, for a generator, give the source __getitem__ and __len__.",
        "capped": f"{name} has the most workers that you allow it. Raise that cap if you can.",
        "no gain": f"more {more} did not speed up {name}. "
        "Look for what they share: a disk, a lock or a rate-limited service.",
    }
    if voice.loader:
        texts["capped"] = f'num_workers is fixed at {cost.op.workers}. Raise it, or make it "auto".'
        texts["sequential"] = (
            "an iterable dataset keeps the workers that it starts with. If it shares its rows out by "
            "get_worker_info(), raise num_workers; otherwise give it __getitem__ and __len__."
        )
    return texts

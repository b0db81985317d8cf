"""Changes to a pipeline that only its user can make: a `cache()`, and `offload=True`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mdpipe._metrics.text import show_bytes
from mdpipe._metrics.window import Budget, OpWindow
from mdpipe._tune import gauges, sizing
from mdpipe._tune.costs import Costs, OpCost

MEMORY_SHARE = 0.5  # of the budget is for caches in memory
_LEAST_GAIN = 1.2
_LEAST_SHARE = 0.2  # of the workers' time, for a change to be worth a line
# As `scripts/bench.py cache` finds them: passing a key on, and giving a stored row.
_PASS_S, _HIT_S, _HIT_S_A_BYTE = 0.5e-6, 3.5e-6, 0.4e-9
_LOOKUP_SHARE, _MOST_LOOKUP_S = 0.15, 20e-6  # a source of files still asks whether each has changed
_WRITE_S_A_BYTE = 77e-6 / 2**20


def advice(costs: Costs, totals: Sequence[OpWindow], budget: Budget) -> list[str]:
    if costs.waited < gauges.DATA_BOUND_WAIT or not budget.memory_bytes:  # a profile with no verdict
        return []
    return [_cache(costs, totals, budget), *(_offload(cost, costs) for cost in costs.ops)]


def _steady_chains(totals: Sequence[OpWindow]) -> list[list[OpWindow]]:
    """For each source, the ops from it on that a cache could follow, and that were not seen to draw."""
    chains: dict[str, list[OpWindow]] = {}
    for op in totals:
        if op.cacheable and op.rows and not op.varying_chunks and all(name in chains for name in op.inputs):
            chains[op.name] = [*(chains.pop(op.inputs[0]) if op.inputs else ()), op]
    return list(chains.values())


def _with_cache(costs: Costs, chains: list[list[OpWindow]]) -> Costs:
    cpu_s = {op.name: _PASS_S for chain in chains for op in chain}
    for source, *_ in chains:
        cpu_s[source.name] += min(_MOST_LOOKUP_S, _LOOKUP_SHARE * costs.by_name[source.name].cpu_s)
    cpu_s |= {last.name: _HIT_S + _HIT_S_A_BYTE * last.result_bytes / last.rows for *_, last in chains}
    ops = (
        replace(cost, cpu_s=min(cost.cpu_s, cpu_s[cost.op.name]), wait_s=0.0)
        if cost.op.name in cpu_s
        else cost
        for cost in costs.ops
    )
    return replace(costs, ops=tuple(ops))


def _worker_s(costs: Costs) -> float:
    return sum(cost.step_s * cost.activity for cost in costs.ops)


def _cache(costs: Costs, totals: Sequence[OpWindow], budget: Budget) -> str:
    chains = [
        chain
        for chain in _steady_chains(totals)
        if _worker_s(_with_cache(costs, [chain])) < (1 - _LEAST_SHARE) * _worker_s(costs)
    ]
    if not chains or (rate := _rate(_with_cache(costs, chains), costs, budget)) < _LEAST_GAIN * costs.rate:
        return ""
    lasts = [last for *_, last in chains]
    if all(op.distinct_rows for op in lasts):
        nbytes = sum(op.distinct_rows * op.result_bytes // op.rows for op in lasts)
        size = f"about {show_bytes(nbytes)}"
        size += ", which needs a folder" * (nbytes > MEMORY_SHARE * budget.memory_bytes)
    else:
        size = f"about {show_bytes(max(op.result_bytes / op.rows for op in lasts))} a row"
    return (
        f"A cache() after {' and '.join(op.name for op in lasts)} would hold {size}. No draw was seen up to "
        f"there. Later epochs, tuned: about {rate:,.1f} steps a second."
    )


def _rate(cached: Costs, costs: Costs, budget: Budget) -> float:
    """Quicker rows travel in longer chunks, and the supervisor's time goes by chunks."""
    supervisor_s = gauges.ratio(costs.window.supervisor_cpu_s, costs.window.steps)
    chunks = [gauges.ratio(cost.op.chunks, costs.window.steps) for cost in costs.ops]
    fewer = [count * _chunks_left(*pair) for count, pair in zip(chunks, zip(cached.ops, costs.ops))]
    saved_s = supervisor_s * (1 - gauges.ratio(sum(fewer), sum(chunks)))
    return sizing.limit(replace(cached, host_cpu_s=costs.host_cpu_s - saved_s), budget, {}).rate


def _chunks_left(cached: OpCost, cost: OpCost) -> float:
    by_size = cost.slot_bytes / gauges.CHUNK_BYTES
    return min(1.0, max(gauges.ratio(cached.step_s, cost.step_s), by_size))


def _offload(cost: OpCost, costs: Costs) -> str:
    op = cost.op
    row_bytes = gauges.ratio(op.output_bytes, op.rows)
    if not op.offloadable or cost.rows_per_step * row_bytes * _WRITE_S_A_BYTE < _LEAST_SHARE * _worker_s(
        costs
    ):
        return ""
    return (
        f"{op.name} writes {show_bytes(row_bytes)} a row. With offload=True, mdpipe.torch.tensors and "
        "mdpipe.jax.arrays would carry uint8, and leave its last transforms to the accelerator."
    )

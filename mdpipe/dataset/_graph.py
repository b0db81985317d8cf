"""A dataset's graph of ops, and the plan that is made from it when it starts."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from mdpipe._ops.buffered import BufferedOp
from mdpipe._ops.indexed_source import IndexedOp
from mdpipe._ops.op import Op
from mdpipe._ops.windowed_source import WindowedOp
from mdpipe._plan.plan import Calls, Plan, PlanNode, PoolSize, RngId
from mdpipe._plan.settings import Settings
from mdpipe._plan.traits import Traits
from mdpipe._runtime.cluster import Cluster
from mdpipe._runtime.trainer.samplers import IndexSource


@dataclass(frozen=True, eq=False)
class Node:
    label: str  # "MapOp": for people, and for serialised pipelines
    op: Op
    inputs: tuple[Node, ...] = ()
    columns: tuple[str, ...] | None = None  # None: known only from a row
    params: Mapping[str, Any] = field(default_factory=dict)  # the arguments as given
    pool: PoolSize = PoolSize()  # noqa: RUF009
    sampler: IndexSource | None = None  # the user's own; it stays in the trainer
    steps_per_epoch: int | None = None  # on a sharded source; it applies to the whole pipeline
    cluster: Cluster | None = None  # where it runs, if not on this machine
    calls: Calls = Calls()  # noqa: RUF009
    cache: Any = None  # the `_cache.CacheRequest` that keeps its rows

    @cached_property
    def traits(self) -> Traits:
        return self.op.traits()

    def walk(self) -> Iterator[Node]:
        """Sources first."""
        for child in self.inputs:
            yield from child.walk()
        yield self

    def on(self, cluster: Cluster) -> Node:
        """The same graph, with every node on a cluster."""
        return replace(self, inputs=tuple(child.on(cluster) for child in self.inputs), cluster=cluster)


def make_plan(root: Node, settings: Settings, epochs: int | None) -> tuple[Plan, list[Any]]:
    """The plan, and the op of each of its stages."""
    ops: list[Any] = []
    seen: Counter[str] = Counter()
    total = sum(node.traits.pooled for node in root.walk())

    def number(node: Node, align: int, per_step: float | None, on_branch: bool = False) -> PlanNode:
        traits = node.traits
        rows_in = traits.rows_in(len(node.inputs))
        align_below = align if traits.one_to_one and not traits.batches else traits.group
        below = align_below, per_step and rows_in and per_step * rows_in, on_branch or len(node.inputs) > 1
        inputs = tuple(number(child, *below) for child in node.inputs)  # noqa: F821 (see `del`)
        if inputs:
            rng_id = RngId(inputs[0].rng_id.source, inputs[0].rng_id.distance + traits.pooled)
        else:
            rng_id = RngId(seen["sources"], 0)
            seen["sources"] += 1
        placed = PlanNode(
            node.label, traits, inputs, seen["nodes"], rng_id=rng_id, remote=node.cluster is not None
        )
        placed = replace(placed, distinct_rows=_distinct_rows(node, inputs))
        seen["nodes"] += 1
        if not traits.pooled:
            return placed
        ops.append(copy.copy(node.op))
        most = 1 if traits.sequential else node.pool.max_workers
        workers = max(node.pool.workers or settings.workers, node.pool.min_workers)
        depth = node.pool.depth or settings.depth
        skips = traits.fallible and settings.error_mode == "skip"
        return replace(
            placed,
            name=f"{node.label}(ID:{total - len(ops) + 2})",
            traits=replace(traits, one_to_one=False) if skips else traits,
            stage=len(ops) - 1,
            pool=PoolSize(min(workers, most or workers), depth, node.pool.min_workers, most),
            calls=node.calls,
            functions=node.op.function_names(),
            align=align if traits.group == 1 else 1,
            rows_per_step=per_step,
            buffer=node.op.buffer_info() if isinstance(node.op, BufferedOp | WindowedOp) else None,
            may_share=on_branch and not settings.from_loader and _needs_no_process(node),
        )

    numbered = number(root, 1, 1.0)
    del number  # it refers to itself, and would keep the user's source until a cycle collection
    _refuse_cut_state(root, numbered, again=epochs != 1)
    return Plan(
        numbered, tuple(node for node in numbered.walk() if node.traits.pooled), settings, epochs
    ), ops


def _distinct_rows(node: Node, inputs: tuple[PlanNode, ...]) -> int:
    """0 where only a run can tell."""
    if isinstance(op := node.op, IndexedOp):
        chosen = op.selection
        if chosen is None or (op.draws_order() and chosen.num_samples):
            return op.size
        # A rank gets other rows in each shuffled epoch.
        return min(op.size, chosen.length * (chosen.num_shards if op.draws_order() else 1))
    counts = [child.distinct_rows for child in inputs]
    if not counts or not all(counts) or (node.traits.pooled and node.traits.rows_in(len(counts)) != 1):
        return 0
    return min(counts) if node.traits.pooled else sum(counts)


def _needs_no_process(node: Node) -> bool:
    """Not if it sets up its process, keeps state in it, or runs threads there."""
    return node.op.worker_init is None and not node.traits.stateful and node.calls == Calls()


def _refuse_cut_state(
    node: Node, placed: PlanNode, again: bool, cut_by: str | None = None, exactly: bool = False
) -> None:
    """Refuse a stateful function that a later op may cut short, if it will be used `again` afterwards.

    It would have seen as many more rows as were prefetched. But a `take` stops it at `exactly` the right
    row, if only one-to-one ops lie between them.
    """
    traits = placed.traits
    if traits.stateful and cut_by is not None and not (exactly and traits.one_to_one):
        raise ValueError(
            f"{placed.name} is stateful, and the {cut_by} after it may stop reading early, so its state in "
            "the next pass would depend on prefetching; put the map after that op, or run a single pass"
        )
    if again and traits.cuts_short:
        cut_by, exactly = node.label, cut_by is None or exactly
    elif again and len(node.inputs) > 1 and traits.pooled:
        cut_by, exactly = node.label, False
    else:
        exactly &= traits.direct and traits.one_to_one
    for pair in zip(node.inputs, placed.inputs):
        _refuse_cut_state(*pair, again or traits.repeats, cut_by, exactly)

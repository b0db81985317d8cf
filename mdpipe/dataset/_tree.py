"""Questions about a graph that need no run, and its description as plain data."""

from __future__ import annotations

import copy
import math
from itertools import zip_longest
from typing import Any

from mdpipe._ops.counting import RepeatOp
from mdpipe._ops.op import Length, Shard
from mdpipe._plan.plan import PlanNode
from mdpipe.dataset import _nodes
from mdpipe.dataset._graph import Node
from mdpipe.dataset._plain import encode_arguments

POOL_KEYS = {
    "num_parallel_workers": "workers",
    "connector_queue_size": "depth",
    "min_workers": "min_workers",
    "max_workers": "max_workers",
}
_MAX_ITEMS = 4096  # of a list in a tuning result


def length(node: Node) -> Length:
    return node.op.length([length(child) for child in node.inputs])


def shards(root: Node) -> list[Shard]:
    """That of each source."""
    return [node.op.shard() for node in root.walk() if not node.inputs]


def steps_per_epoch(root: Node) -> int | None:
    given = {node.steps_per_epoch for node in root.walk() if node.steps_per_epoch}
    if len(given) > 1:
        raise ValueError(f"steps_per_epoch is for the whole pipeline, and it was given as {sorted(given)}")
    return given.pop() if given else None


def with_steps_per_epoch(root: Node) -> Node:
    if (steps := steps_per_epoch(root)) is None:
        return root
    return _nodes.take(Node("RepeatOp", RepeatOp(None), (root,), root.columns), steps)


def describe(node: Node, placed: PlanNode | None = None) -> dict[str, Any]:
    """The graph in MindSpore's layout. For a tuning result, `placed` is the same node in the plan."""
    params = {key: value for key, value in node.params.items() if key not in (*POOL_KEYS, "pinned")}
    changes = {"changes": copy.deepcopy(params.pop("changes"))} if "changes" in params else {}
    arguments = encode_arguments(params, math.inf if placed is None else _MAX_ITEMS)
    described = {"op_type": node.label.removesuffix("Op"), **arguments, **changes}
    pool = {key: getattr(node.pool, field) for key, field in POOL_KEYS.items()}
    described |= {key: value for key, value in pool.items() if value and (key, value) != ("min_workers", 1)}
    if placed is not None and placed.traits.pooled:
        described["name"] = placed.name
    pairs = zip_longest(node.inputs, placed.inputs if placed else ())
    described["children"] = [describe(*pair) for pair in pairs]
    if node.cache is None:
        return described
    return {"op_type": "Cache", **node.cache.arguments(), "children": [described]}

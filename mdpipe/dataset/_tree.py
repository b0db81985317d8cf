"""Questions about a graph that need no run, and its description as plain data."""

from __future__ import annotations

import copy
import math
from itertools import zip_longest
from typing import Any

from mdpipe._ops.op import ENDLESS, Length
from mdpipe._plan.graph import POOLED, Kind, Node
from mdpipe.dataset._plain import encode_arguments

POOL_KEYS = {
    "num_parallel_workers": "workers",
    "connector_queue_size": "depth",
    "min_workers": "min_workers",
    "max_workers": "max_workers",
}
_MAX_ITEMS = 4096  # of a list in a tuning result


def length(node: Node) -> Length:
    inputs = [length(child) for child in node.inputs]
    if node.kind in POOLED:
        result: Length = node.op.length(inputs)
        return result
    rows = inputs[0]
    if node.kind is Kind.CONCAT:
        return ENDLESS if ENDLESS in inputs else None if None in inputs else sum(filter(None, inputs))
    if node.kind is Kind.REPEAT and node.count is None:
        return 0 if rows == 0 else ENDLESS
    if rows is None or node.count is None:
        return rows
    if node.kind is Kind.REPEAT:
        return rows * node.count
    return min(rows, node.count) if node.kind is Kind.TAKE else max(0, rows - node.count)


def shards(root: Node) -> list[list[int]]:
    """For each source: how many shards, which one, and whether they are exact."""
    holders = [getattr(node.op, "selection", node.op) for node in root.walk() if not node.inputs]
    return [
        [getattr(each, "num_shards", 1), getattr(each, "shard_id", 0), getattr(each, "exact", False)]
        for each in holders
    ]


def steps_per_epoch(root: Node) -> int | None:
    given = {node.steps_per_epoch for node in root.walk() if node.steps_per_epoch}
    if len(given) > 1:
        raise ValueError(f"steps_per_epoch is for the whole pipeline, and it was given as {sorted(given)}")
    return given.pop() if given else None


def with_steps_per_epoch(root: Node) -> Node:
    if (steps := steps_per_epoch(root)) is None:
        return root
    endless = Node(Kind.REPEAT, "RepeatOp", (root,), columns=root.columns)
    return Node(Kind.TAKE, "TakeOp", (endless,), columns=root.columns, params={"count": steps}, count=steps)


def describe(node: Node, placed: Node | None = None) -> dict[str, Any]:
    """The graph in MindSpore's layout. For a tuning result, `placed` is the same node in the plan."""
    params = {key: value for key, value in node.params.items() if key not in (*POOL_KEYS, "pinned")}
    changes = {"changes": copy.deepcopy(params.pop("changes"))} if "changes" in params else {}
    arguments = encode_arguments(params, math.inf if placed is None else _MAX_ITEMS)
    described = {"op_type": node.label.removesuffix("Op"), **arguments, **changes}
    pool = {key: getattr(node, field) for key, field in POOL_KEYS.items()}
    described |= {key: value for key, value in pool.items() if value and (key, value) != ("min_workers", 1)}
    if placed is not None and placed.name and not placed.fused:
        described["name"] = placed.name
    pairs = zip_longest(node.inputs, placed.inputs if placed else ())
    return described | {"children": [describe(*pair) for pair in pairs]}

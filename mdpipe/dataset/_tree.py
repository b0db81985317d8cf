"""Questions about a graph that need no run, and its description as plain data."""

from __future__ import annotations

import enum
import os
from typing import Any

from mdpipe._ops.mapping import describe_function
from mdpipe._ops.op import ENDLESS, Length
from mdpipe._plan.graph import POOLED, Kind, Node

_MAX_ITEMS = 64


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


def with_steps_per_epoch(root: Node) -> Node:
    steps = next((node.steps_per_epoch for node in root.walk() if node.steps_per_epoch), None)
    if steps is None:
        return root
    endless = Node(Kind.REPEAT, "RepeatOp", (root,), columns=root.columns)
    return Node(Kind.TAKE, "TakeOp", (endless,), columns=root.columns, count=steps)


def describe(node: Node, placed: Node) -> dict[str, Any]:
    """The tree of a saved tuning result. `placed` is the same node in the plan."""
    described = {"op_type": node.label, **{key: _plain(value) for key, value in node.params.items()}}
    if placed.name and not placed.fused:
        described["name"] = placed.name
    return described | {"children": [describe(*pair) for pair in zip(node.inputs, placed.inputs)]}


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS:
        return [_plain(each) for each in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return describe_function(value)

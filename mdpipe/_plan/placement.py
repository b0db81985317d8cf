"""Which ops run on a cluster, and which of those run inside the op that reads them.

A hop between machines is dear, so a remote indexed source or map has no pool where it can do without.
Its rows travel as a recipe, and the first op downstream that has a pool follows it. Names, salts and
cursors are untouched, so the bytes and the saved states are those of a local run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mdpipe._plan.cursor import Demand
from mdpipe._plan.graph import POOLED, Kind, Node, Plan
from mdpipe._plan.streams import Chunk, Given, Stream, Trimmed
from mdpipe._plan.work import Fused, PassId, Unread

_LISTED_UNITS = 256  # a task carries the whole of each list that it takes rows from


def distributed(node: Node, address: str) -> Node:
    """A graph with every node marked as remote. An empty address stands for the default cluster."""
    return replace(node, inputs=tuple(distributed(child, address) for child in node.inputs), cluster=address)


def _can_fuse(node: Node, reader: Node | None) -> bool:
    """A cap on either pool, which a sequential op has too, must not become the other's."""
    row_by_row = node.kind is Kind.GROUPS and len(node.inputs) == node.group == 1 and not node.batches
    return (
        (row_by_row or (node.kind is Kind.INDEXED and not node.fed))
        and node.exact
        and reader is not None
        and reader.remote
        and reader.kind is Kind.GROUPS
        and node.max_workers is reader.max_workers is None
    )


def fused_into(node: Node) -> Iterator[Node]:
    """The ops that run inside a pool, sources first."""
    for child in node.inputs:
        if child.fused or child.kind not in POOLED:
            yield from fused_into(child)
        if child.fused:
            yield child


def place(plan: Plan, ops: list[Any]) -> tuple[Plan, list[Any]]:
    """Fused ops leave `stages`, and take the last places among the ops."""
    fused: set[int] = set()

    def decide(node: Node, reader: Node | None) -> None:
        if _can_fuse(node, reader):
            fused.add(node.stage)
        for child in node.inputs:
            decide(child, node if node.kind in POOLED else reader)

    decide(plan.root, None)
    order = sorted(range(len(ops)), key=fused.__contains__)

    def rebuild(node: Node, reader: Node | None) -> Node:
        pooled = node.kind in POOLED
        node = replace(
            node, inputs=tuple(rebuild(child, node if pooled else reader) for child in node.inputs)
        )
        if not pooled:
            return node
        return replace(
            node,
            stage=order.index(node.stage),
            fused=node.stage in fused,
            stays_remote=reader is not None and reader.remote,
            workers=max(each.workers or 1 for each in (node, *fused_into(node))),
        )

    root = rebuild(plan.root, None)
    stages = tuple(node for node in root.walk() if node.kind in POOLED and not node.fused)
    return replace(plan, root=root, stages=stages), [ops[stage] for stage in order]


def open_fused(node: Node, pass_id: PassId, demand: Demand, inputs: list[Stream]) -> Stream:
    if inputs:
        return Trimmed(inputs[0], 0, None, Fused(node.stage, pass_id))
    assert node.count is not None
    runs: list[Sequence[int]] = [
        demand.want[at : at + _LISTED_UNITS] for at in range(0, len(demand.want), _LISTED_UNITS)
    ]
    if demand.start is not None:
        runs.append(range(demand.start, node.count if demand.stop is None else min(node.count, demand.stop)))
    return Given(
        Chunk(len(run), 0, (), Unread(node.stage, pass_id, run), lambda _: None) for run in runs if run
    )

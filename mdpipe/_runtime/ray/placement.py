"""Which ops on the cluster run inside the op that reads them.

A hop between machines is slow, so a remote indexed source or map gets no pool unless it needs one. A
description of its rows travels instead, and the first op downstream that has a pool makes them (`fused.py`).
Names, draws and records are untouched, so the bytes and the saved states are those of a local run.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mdpipe._plan.plan import Calls, Plan, PlanNode
from mdpipe._schedule.groups import Groups
from mdpipe._schedule.indexed import Indexed
from mdpipe._schedule.op_run import END, Chunk, Item, OpRun, Slice
from mdpipe._schedule.stage import Opening
from mdpipe._schedule.task import PassId
from mdpipe._schedule.trimming import Counted, TrimmedRun

_LISTED_UNITS = 256  # a task carries the whole of each list that it takes rows from


class Unread(NamedTuple):
    """In place of a chunk's location: the worker that gets it must read the rows from this source."""

    stage: int
    pass_id: PassId
    units: Sequence[int]


class Unmapped(NamedTuple):
    """Listed among a piece's edits: the worker that gets the piece must run this map on it."""

    stage: int
    pass_id: PassId


@dataclass(frozen=True)
class Fused(Counted):
    """The kind of an op that has lost its pool."""

    rows: int | None  # of a source

    def open(self, opening: Opening[None]) -> OpRun:
        node, request = opening.node, opening.request
        if self.rows is None:
            return TrimmedRun(opening, edit=Unmapped(node.stage, opening.pass_id))
        parts = [request.again[at : at + _LISTED_UNITS] for at in range(0, len(request.again), _LISTED_UNITS)]
        if request.start is not None:
            parts.append(
                range(request.start, self.rows if request.stop is None else min(self.rows, request.stop))
            )
        return _UnreadRun(Unread(node.stage, opening.pass_id, units) for units in parts if units)


class _UnreadRun(OpRun):
    def __init__(self, parts: Iterable[Unread]) -> None:
        self._parts = iter(parts)

    def pull(self) -> Item | None:
        if (part := next(self._parts, None)) is None:
            return END
        return Slice(Chunk(len(part.units), 0, (), part, lambda _: None), 0, len(part.units))

    def close(self) -> None:
        self._parts = iter(())

    def settled(self) -> bool:
        return True


def _fused(node: PlanNode, reader: PlanNode | None) -> Fused | None:
    """None if the op keeps its pool, as it does if either pool has a cap, which would then bind both."""
    if reader is None or not reader.remote or not isinstance(reader.traits, Groups):
        return None
    traits = node.traits
    if not traits.one_to_one or node.pool.max_workers or reader.pool.max_workers or node.calls != Calls():
        return None
    if isinstance(traits, Indexed) and traits.rows is not None:
        return Fused(traits.rows, fallible=traits.fallible)
    if isinstance(traits, Groups) and len(node.inputs) == traits.group == 1 and not traits.batches:
        return Fused(None, fallible=traits.fallible)
    return None


def _fused_before(inputs: Iterable[PlanNode]) -> Iterator[PlanNode]:
    for node in inputs:
        if not node.traits.pooled:
            yield from _fused_before(node.inputs)
        if isinstance(node.traits, Fused):
            yield node


def fuse(plan: Plan, ops: list[Any]) -> tuple[Plan, list[Any]]:
    """Fused ops leave `stages`, and take the last places among the ops."""
    fused = {node.stage: kind for node, reader in with_readers(plan.root) if (kind := _fused(node, reader))}
    order = sorted(range(len(ops)), key=fused.__contains__)

    def rebuild(node: PlanNode) -> PlanNode:
        node = replace(node, inputs=tuple(map(rebuild, node.inputs)))
        if not node.traits.pooled:
            return node
        includes = tuple(_fused_before(node.inputs))
        return replace(
            node,
            traits=fused.get(node.stage, node.traits),
            stage=order.index(node.stage),
            includes=includes,
            pool=node.pool._replace(workers=max(each.pool.workers or 1 for each in (node, *includes))),
        )

    root = rebuild(plan.root)
    stages = tuple(node for node in root.walk() if node.traits.pooled)
    return replace(plan, root=root, stages=stages), [ops[stage] for stage in order]


def with_readers(
    node: PlanNode, reader: PlanNode | None = None
) -> Iterator[tuple[PlanNode, PlanNode | None]]:
    """Each node that has a pool, and the next one downstream."""
    if node.traits.pooled:
        yield node, reader
    for child in node.inputs:
        yield from with_readers(child, node if node.traits.pooled else reader)

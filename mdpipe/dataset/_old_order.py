"""Version 0.1.0 shuffled a source's splits, and then its rows through a buffer. Its states go on that way."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mdpipe._ops.shuffle import ShuffleOp
from mdpipe._ops.split_source import SplitReaderOp
from mdpipe._ops.windowed_source import WindowedOp
from mdpipe._plan.plan import Plan
from mdpipe.dataset._graph import Node, make_plan

_BUFFER_ROWS = 10_000


class _Buffer(ShuffleOp):
    """The one that a source put after itself."""


def _as_released(node: Node, buffered: bool) -> Node:
    if not isinstance(op := node.op, WindowedOp) or op.by_file:
        return replace(node, inputs=tuple(_as_released(child, buffered) for child in node.inputs))
    node = replace(node, op=SplitReaderOp(op.reader, True, op.num_shards, op.shard_id, op.exact, op.counts))
    if not buffered:
        return node
    params = {"buffer_size": _BUFFER_ROWS}
    return Node("ShuffleOp", _Buffer(_BUFFER_ROWS), (node,), node.columns, params, cluster=node.cluster)


def graphs(root: Node) -> Iterator[Node]:
    """What that version may have run. A pipeline that it serialised has the buffer in its tree already."""
    if any(isinstance(node.op, WindowedOp) for node in root.walk()):
        yield _as_released(root, True)
        yield _as_released(root, False)


def stage_names(root: Node, plan: Plan) -> dict[str, str | None]:
    """Each op's name in that version's tuning results, and its name now, if it still has one."""
    old_plan, ops = make_plan(next(graphs(root), root), plan.settings, plan.epochs)
    now = (node.name for node in make_plan(root, plan.settings, plan.epochs)[0].stages)
    return {old.name: None if isinstance(op, _Buffer) else next(now) for old, op in zip(old_plan.stages, ops)}

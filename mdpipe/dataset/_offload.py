"""`map(offload=True)`: the graph without the transforms that a hand-off can do on its device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mdpipe._kernels import flatten
from mdpipe._kernels.offload import Finish, count_trailing, leave
from mdpipe._ops.batching import BatchOp
from mdpipe._ops.counting import EditOp, RepeatOp, SkipOp, TakeOp
from mdpipe._ops.map import MapOp
from mdpipe._ops.shuffle import ShuffleOp
from mdpipe.dataset._graph import Node


def wants_offload(node: Node) -> bool:
    return bool(node.params.get("offload"))


def offloaded(root: Node) -> tuple[Node, dict[str, Finish]]:
    """The new graph, which has the same states and draws, and what is left to do, by column."""
    finishes = {}
    for name in root.columns or ():
        path, maps, batch_axes = _follow(root, name, asked=True)
        operations = [each for node in maps for each in _operations(node)]
        if not (count := count_trailing(operations)):
            continue
        operations[-count:], finishes[name] = leave(operations[-count:], batch_axes)
        below = path[-1].inputs
        for node in reversed(path):
            op: Any = node.op
            if node in maps:
                own = len(_operations(node))
                op, operations = replace(op, operations=operations[:own]), operations[own:]
            done = {"offload": False} if node in maps else {}
            below = (replace(node, op=op, inputs=below, params={**node.params, **done}),)
        (root,) = below
    return root, finishes


def could_offload(root: Node) -> list[Node]:
    """The maps that were not given `offload=True`, and whose last transforms it would leave to a device."""
    found = (_follow(root, name, asked=False)[1][-1:] for name in root.columns or ())
    return [node for maps in found for node in maps if count_trailing(_operations(node))]


def _operations(node: Node) -> list[Any]:
    assert isinstance(node.op, MapOp)
    return flatten(node.op.operations)


def _follow(node: Node, name: str, asked: bool) -> tuple[list[Node], list[Node], int]:
    """Go towards the source for as long as nothing else reads a column.

    It gives the nodes passed; of those, the last maps of that column, in the order in which they run; and
    the number of batch axes that later ops add.
    """
    path: list[Node] = []
    maps: list[Node] = []
    batch_axes = 0
    while len(node.inputs) == 1 and node.inputs[0].columns and node.cache is None:
        op: Any = node.op
        if isinstance(op, MapOp):
            inputs = op.inputs or node.inputs[0].columns[:1]
            if name in (outputs := op.outputs or inputs):
                if len(inputs) > 1 or len(outputs) > 1 or wants_offload(node) != asked:
                    break
                maps.insert(0, node)
                name = inputs[0]
            elif name in inputs:
                break
        elif isinstance(op, EditOp):
            name = dict(zip(op.new or (), op.old)).get(name, name)
        elif (
            isinstance(op, BatchOp) and not maps and not op.collator.function and op.collator.pad_info is None
        ):
            batch_axes += 1
        elif not isinstance(op, RepeatOp | ShuffleOp | SkipOp | TakeOp):
            break
        path.append(node)
        node = node.inputs[0]
    return path, maps, batch_axes

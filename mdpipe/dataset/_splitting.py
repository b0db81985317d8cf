"""Dividing a dataset into parts that never overlap."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from mdpipe._ops.order import Listed, Selection, Sequential, Shuffled, permute
from mdpipe._ops.subset import SubsetOp
from mdpipe._seeding.draws import combine
from mdpipe._util.checks import check_int
from mdpipe.dataset import _nodes, _tree
from mdpipe.dataset._graph import Node


def part_sizes(sizes: Sequence[float], rows: int) -> list[int]:
    if not isinstance(sizes, list | tuple) or not all(isinstance(size, numbers.Real) for size in sizes):
        raise TypeError(f"sizes must be a list of ints or of fractions, not {sizes!r}")
    if rows < 0:
        raise ValueError("a dataset with no end cannot be split")
    if all(isinstance(size, numbers.Integral) for size in sizes):
        counts = [int(size) for size in sizes]
        if sum(counts) != rows:
            raise ValueError(f"sizes add up to {sum(counts)}, and the dataset has {rows} rows")
    elif abs(sum(sizes) - 1) > 1e-5:
        raise ValueError(f"fractions in sizes must add up to 1, not {sum(sizes)}")
    else:
        # As in MindSpore: the first part takes what rounding left over, or the first that can gives it up.
        counts = [round(size * rows) for size in sizes]
        over = sum(counts) - rows
        counts[next((at for at, count in enumerate(counts) if count > over), 0)] -= over
    if not counts or min(counts) < 1:
        raise ValueError(f"sizes {list(sizes)} would leave a part of {rows} rows empty")
    return counts


def split(root: Node, counts: list[int], seed: int | None) -> list[Node]:
    """`seed` is None for consecutive parts."""
    if _tree.steps_per_epoch(root):
        raise ValueError("a dataset with steps_per_epoch cannot be split: split it before shard()")
    return [
        at_source(root, seed, start, stop) or by_position(root, seed, start, stop, sum(counts))
        for start, stop in pairwise([0, *accumulate(counts)])
    ]


def _key(seed: int | None, start: int, stop: int, rows: int) -> int | None:
    check_int("start", start, 0, check_int("stop", stop, 1, rows) - 1)
    return None if seed is None else combine(check_int("seed", seed, 0, 2**32 - 1), 0x5B117)


def by_position(root: Node, seed: int | None, start: int, stop: int, rows: int) -> Node:
    _check_repeatable(root)
    op = SubsetOp(rows, _key(seed, start, stop, rows), start, stop)
    params = {"start": start, "stop": stop, "rows": rows, "seed": seed}
    return Node("SplitOp", op, (root,), root.columns, params)


def at_source(node: Node, seed: int | None, start: int, stop: int) -> Node | None:
    """The source reads only this part's rows, and goes on shuffling them if it did."""
    if node.op.row_wise or node.op.reorders:
        below = at_source(node.inputs[0], seed, start, stop)
        return below and replace(node, inputs=(below,))
    selection = getattr(node.op, "selection", None)
    if selection is None or selection.length != selection.order.length or selection.num_shards > 1:
        return None
    key = _key(seed, start, stop, selection.length)
    order, places = selection.order, np.arange(start, stop)
    places = places if key is None else permute(order.length, key, places)
    if isinstance(order, Shuffled):
        part = Listed(places, shuffle=True)
    elif isinstance(order, Sequential):
        part = Listed(order.indices(0, places))
    elif isinstance(order, Listed):
        part = order.subset(places)
    else:
        return None
    op = replace(cast(Any, node.op), selection=Selection(part))
    return _nodes.changed(node, op, "split", {"seed": seed, "start": start, "stop": stop})


def _check_repeatable(root: Node) -> None:
    for node in root.walk():
        if node.op.draws_order():
            raise ValueError(
                f"the order of {node.label} changes each epoch, so the parts would overlap; "
                "split the source itself, or pass shuffle=False and shuffle each part"
            )

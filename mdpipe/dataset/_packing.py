"""Making a `pack`, with the checks of its arguments."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from mdpipe._ops.best_fit import BestFitOp
from mdpipe._ops.pack import PackOp
from mdpipe._util.checks import check_bool, check_choice, check_int, check_names
from mdpipe.dataset import _nodes
from mdpipe.dataset._graph import Node

BUFFER_SIZE = 1000


def pack_node(
    node: Node,
    column: Any,
    length: int,
    drop_remainder: bool,
    strategy: str,
    pad_value: Any,
    segments: bool | None,
    buffer_size: int,
) -> Node:
    names = _nodes.known_columns("column", check_names("column", column), node) or ()
    size, window = check_int("length", length, 1), check_int("buffer_size", buffer_size, 1)
    best_fit = check_choice("strategy", strategy, ("concat", "best_fit")) == "best_fit"
    if segments is None:
        segments = best_fit or not isinstance(column, str)
    check_bool("segments", segments)
    pads = _pad_values(pad_value, names) if best_fit or segments or pad_value is not None else None
    params = {
        "column": column,
        "length": size,
        "drop_remainder": check_bool("drop_remainder", drop_remainder),
    }
    if pads is not None or not isinstance(column, str):
        params |= {"strategy": strategy, "pad_value": pads, "segments": segments}
    if best_fit:
        op: PackOp = BestFitOp(names, size, False, segments, pads, window)
        params["buffer_size"] = window
    else:
        op = PackOp(names, size, drop_remainder, segments, pads)
    return Node("PackOp", op, (node,), _nodes.distinct(op.output_columns()), params)


def _pad_values(given: Any, names: tuple[str, ...]) -> tuple[float, ...]:
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"pad_value names {unknown[0]!r}, and the packed columns are {list(names)}")
        given = [given.get(name, 0) for name in names]
    elif not isinstance(given, list | tuple):
        given = [0 if given is None else given] * len(names)
    if len(given) != len(names) or not all(isinstance(value, numbers.Real) for value in given):
        raise TypeError(f"pad_value must be a number, or one for each of {list(names)}, not {given!r:.80}")
    return tuple(int(value) if isinstance(value, numbers.Integral) else float(value) for value in given)

"""Making the nodes that several of the dataset's methods need, with the checks that can be made early."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mdpipe._ops.batching import PadInfo
from mdpipe._ops.counting import EditOp, TakeOp
from mdpipe._ops.op import Op
from mdpipe._plan.plan import Calls, PoolSize
from mdpipe._plan.settings import MAX_CONCURRENCY, MAX_WORKERS
from mdpipe._shm.row_batch import replaced_names
from mdpipe._util.checks import check_bool, check_callable, check_int, check_names, is_async
from mdpipe.dataset._graph import Node

_MAX_RETRIES = 1000


def pool(num_parallel_workers: int | None, max_workers: int | None = None, pinned: bool = False) -> PoolSize:
    workers = num_parallel_workers
    if workers is not None:
        workers = check_int("num_parallel_workers", workers, 1, MAX_WORKERS)
    if max_workers is not None:
        max_workers = check_int("max_workers", max_workers, workers or 1, MAX_WORKERS)
    if not check_bool("pinned", pinned):
        return PoolSize(workers, max_workers=max_workers)
    if workers is None:
        raise ValueError("pinned=True needs num_parallel_workers: the pool then keeps that size")
    return PoolSize(workers, min_workers=workers, max_workers=workers)


def calls(concurrency: Any, retries: Any, functions: Sequence[Any], stateful: bool = False) -> Calls:
    """An `async def` function overlaps its rows unless it is told otherwise."""
    if concurrency is None and any(map(is_async, functions)):
        concurrency = 1 if stateful else "auto"
    if isinstance(concurrency, str):
        if concurrency != "auto":
            raise ValueError(f'concurrency must be a number or "auto", not {concurrency!r}')
    elif concurrency is not None:
        concurrency = check_int("concurrency", concurrency, 1, MAX_CONCURRENCY)
    if stateful and concurrency not in (None, 1):
        raise ValueError("a stateful function sees its rows one at a time, so it takes no concurrency")
    return Calls(concurrency, check_int("retries", retries, 0, _MAX_RETRIES))


def optional_function(name: str, function: Any, awaited: bool = False) -> Any:
    if function is not None:
        check_callable(name, function, awaited)
    return function


def known_columns(argument: str, names: Any, node: Node) -> tuple[str, ...] | None:
    """Names that must be among a node's columns."""
    if names is None:
        return None
    checked = check_names(argument, names)
    for name in checked:
        if node.columns is not None and name not in node.columns:
            raise ValueError(f"{argument} names {name!r}, and the columns are {list(node.columns)}")
    return checked


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"there would be two columns named {name!r}; rename one first")
    return tuple(names)


def columns_after(node: Node, old: Sequence[str] | None, new: Sequence[str] | None) -> tuple[str, ...] | None:
    if node.columns is None or old is None or new is None:
        return node.columns
    return distinct(replaced_names(node.columns, old, new))


def check_pad_info(pad_info: Any, node: Node) -> PadInfo | None:
    if pad_info is None:
        return None
    if not isinstance(pad_info, Mapping):
        raise TypeError(f"pad_info must be a dict of column: (shape, value), not {pad_info!r}")
    checked = {}
    for name, entry in pad_info.items():
        known_columns("pad_info", name, node)
        if entry is not None and (not isinstance(entry, tuple | list) or len(entry) != 2):
            raise TypeError(f"pad_info[{name!r}] must be (shape, value), not {entry!r}")
        shape, value = entry or (None, None)
        if not isinstance(shape, list | tuple | None):
            raise TypeError(f"the shape in pad_info[{name!r}] must be a list or None, not {shape!r}")
        sizes = shape and [
            None if n is None else check_int(f"a size in pad_info[{name!r}]", n, 1) for n in shape
        ]
        checked[name] = sizes or None, value
    return checked


def changed(source: Node, op: Op, change: str, arguments: Mapping[str, Any]) -> Node:
    """A source that reads other rows than its own arguments say. The change is kept for `serialize`."""
    params = {**source.params, "changes": [*source.params.get("changes", ()), [change, arguments]]}
    return replace(source, op=op, params=params)


def take(node: Node, count: int) -> Node:
    return Node("TakeOp", TakeOp(count), (node,), node.columns, {"count": count})


def shown(node: Node) -> Node:
    """Without the column that `extra_metadata` adds, which MindSpore shows only under another name."""
    names = tuple(name for name in node.columns or () if name != "_meta-filename")
    hides = 0 < len(names) < len(node.columns or ())
    return (
        project(node, names)
        if hides and any(each.params.get("extra_metadata") for each in node.walk())
        else node
    )


def project(node: Node, names: tuple[str, ...]) -> Node:
    known_columns("columns", names, node)
    return Node("ProjectOp", EditOp(names), (node,), names, {"columns": names})


def with_roles(functions: list[Any], roles: Any, inputs: Sequence[str] | None, batched: bool) -> list[Any]:
    from mdpipe._kernels.roles import check_roles
    from mdpipe._kernels.transform import give_roles

    if batched:
        raise ValueError("roles is for transforms of one row, so it cannot go with batched=True")
    return list(give_roles(functions, check_roles(roles, inputs)))

"""A dataset's graph, for people to read. Nothing here runs the pipeline or a user's `__repr__`."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterator
from numbers import Real
from typing import Any

from mdpipe._metrics.text import markup, printable
from mdpipe._ops.rowwise import describe_function
from mdpipe._plan.plan import Plan, PlanNode
from mdpipe._plan.settings import Settings
from mdpipe.dataset._graph import Node, make_plan

_MAX_ITEMS = 12
_MAX_TEXT = 120
_MAX_CAPTION = 400
_UNNAMED = ("operations", "predicate", "func", "dataset_dir", "dataset_files", "source")
_UNSHOWN = ("num_parallel_workers", "data", "op_type", "changes")


def caption(node: Node) -> str:
    """The arguments that say what an op does."""
    parts = [
        _show(value, bare=True) if name in _UNNAMED else f"{name}={_show(value)}"
        for name, value in node.params.items()
        if value is not None and value is not False and name not in _UNSHOWN
    ]
    if node.cache is not None:
        parts.append("cached in " + (_show(node.cache.folder) if node.cache.folder else "memory"))
    return _shortened(printable(", ".join(parts)), _MAX_CAPTION)


def stage_captions(root: Node, plan: Plan) -> tuple[str, ...]:
    """For each pool, with the remote ops that run inside it."""
    texts = [caption(node) for node in root.walk()]
    return tuple(
        "; ".join([texts[stage.number], *(f"runs {op.name}: {texts[op.number]}" for op in stage.includes)])
        for stage in plan.stages
    )


def _show(value: Any, bare: bool = False, nested: bool = False) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str | os.PathLike):
        return repr(_shortened(os.fsdecode(value), _MAX_TEXT))
    if isinstance(value, list | tuple) and not nested and len(value) <= _MAX_ITEMS:
        items = ", ".join(_show(each, nested=True) for each in value)
        return items if bare else f"[{items}]"
    return str(value) if isinstance(value, Real) else describe_function(value)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


def _lines(root: Node) -> Iterator[tuple[str, str, str]]:
    """(the drawing to its left, name, caption) for each op, from the last one to the sources."""

    def walk(node: Node, placed: PlanNode, first: str, rest: str) -> Iterator[tuple[str, str, str]]:
        yield first, placed.name, caption(node)
        for at, pair in enumerate(zip(node.inputs, placed.inputs), 1):
            last = at == len(node.inputs)
            yield from walk(*pair, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  "))

    return walk(root, make_plan(root, Settings(), None)[0].root, "", "")


def _heading(root: Node) -> str:
    return printable(f"Dataset with columns {list(root.columns)}") if root.columns else "Dataset"


def as_text(root: Node) -> str:
    return "\n".join(
        [_heading(root), *(f"{left}{name}  {text}".rstrip() for left, name, text in _lines(root))]
    )


def as_html(root: Node) -> str:
    lines = "\n".join(
        f'{left}<b>{markup(name)}</b>  <span style="opacity: 0.7">{markup(text)}</span>'
        for left, name, text in _lines(root)
    )
    return f"<pre>{markup(_heading(root))}\n{lines}</pre>"

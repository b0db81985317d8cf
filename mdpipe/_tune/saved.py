"""A tuning result as a JSON document: MindSpore's `remark`, `summary` and `tree`, and a version.

The top level is the process's main pipeline. `other_pipelines` holds the rest, such as the validation one.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mdpipe._metrics.window import Budget, OpWindow
from mdpipe._tune import gauges, log
from mdpipe._tune.actions import MAX_CONCURRENCY, MAX_DEPTH

VERSION = 2  # version 1 lacks "tuned_concurrency" and "image_cache"
MAX_FILE_BYTES = 4 * 2**20
MAX_PIPELINES = 16
_MAX_SETTING = 2**31 - 1
_COMPUTES = 0.5  # an op whose workers are on a core for more than this share of their work
_TUNED = ("num_parallel_workers", "connector_queue_size", "tuned_concurrency", "measured")
_REMARK = "Saved by mdpipe's AutoTune. Start a run from it with ds.config.load_autotune(path)."

Tree = Mapping[str, Any]


@dataclass(frozen=True)
class SavedOp:
    name: str
    workers: int
    depth: int
    cpu_share: float = 1.0  # of the time that a worker spends on a chunk
    slot_bytes: int = 0
    worker_bytes: int = 0
    concurrency: int | None = None  # where it was "auto"


@dataclass(frozen=True)
class SavedPipeline:
    ops: tuple[SavedOp, ...]  # sources first
    cores: float  # the budget that it was tuned for
    identity: str
    cached_images: tuple[int, int] = (0, 0)  # their bytes and their number

    def fit(self, budget: Budget) -> dict[str, SavedOp]:
        """The settings by op name, cut to `budget`. Fewer cores cut only the ops that compute."""
        ops = [replace(op, depth=min(op.depth, MAX_DEPTH)) for op in self.ops]
        load = sum(op.workers * op.cpu_share for op in ops if op.cpu_share > _COMPUTES and op.workers > 1)
        if budget.cores < min(self.cores, load):
            scale = budget.cores / load
            ops = [_scaled(op, scale) if op.cpu_share > _COMPUTES else op for op in ops]
        while True:
            short_of_memory = sum(map(_bytes, ops)) > budget.memory_bytes
            if short_of_memory and any(op.depth > 2 for op in ops):
                ops = [replace(op, depth=min(op.depth, max(2, op.depth // 2))) for op in ops]
            elif (short_of_memory or sum(op.workers for op in ops) > budget.processes) and any(
                op.workers > 1 for op in ops
            ):
                ops = [replace(op, workers=max(1, op.workers * 15 // 16)) for op in ops]
            else:
                return {op.name: replace(op, depth=1) if short_of_memory else op for op in ops}


@dataclass(frozen=True)
class Saved:
    path: str
    pipelines: tuple[SavedPipeline, ...]

    def match(self, names: Sequence[str], tree: Tree | None = None) -> SavedPipeline:
        """The saved pipeline with these ops; of several, the one whose arguments are those of `tree`."""
        alike = [each for each in self.pipelines if {op.name for op in each.ops} == set(names)]
        if not alike:
            held = "; ".join(" > ".join(op.name for op in each.ops) for each in self.pipelines)
            raise ValueError(
                f"{self.path} was saved for another pipeline: it holds {held}, "
                f"and this one is {' > '.join(names)}"
            )
        wanted = None if tree is None else identity(tree)
        return next((each for each in alike if each.identity == wanted), alike[0])


def render(
    tree: Tree, ops: Sequence[OpWindow], budget: Budget, steps: int = 0, cached: tuple[int, int] = (0, 0)
) -> dict[str, Any]:
    """The document for one pipeline, which delivered `steps` batches."""
    return {
        "version": VERSION,
        "remark": _REMARK,
        "summary": log.summary(ops),
        "cores": budget.cores,
        "steps": steps,
        **({"image_cache": {"max_bytes": cached[0], "images": cached[1]}} if cached[0] else {}),
        "tree": _filled(tree, {op.name: op for op in ops}),
    }


def combine(documents: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One document for a process's rendered pipelines, oldest first.

    The latest run of each pipeline counts, and the one with the most steps is the main one.
    """
    latest = {identity(document["tree"]): document for document in documents}
    main, *others = sorted(latest.values(), key=lambda document: -document["steps"])[:MAX_PIPELINES]
    rest = [{key: other[key] for key in other if key not in ("version", "remark")} for other in others]
    return {**main, "other_pipelines": rest} if rest else dict(main)


def identity(tree: Tree) -> str:
    """What tells two pipelines apart: their ops and arguments, without the tuned settings."""

    def untuned(node: Tree) -> dict[str, Any]:
        kept = {key: value for key, value in node.items() if key not in _TUNED}
        return {**kept, "children": [untuned(child) for child in node.get("children", ())]}

    return json.dumps(untuned(tree), sort_keys=True, default=str)


def parse(text: bytes, path: object) -> Saved:
    """Read a saved result. Callers need read no more than MAX_FILE_BYTES + 1 bytes of the file."""
    try:
        if len(text) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {gauges.show_bytes(MAX_FILE_BYTES)}")
        if not text.strip():
            raise ValueError("it is empty")
        try:
            document = json.loads(text)  # finds UTF-8, -16 and -32, with or without a byte order mark
        except ValueError as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        if not isinstance(document, dict) or "version" not in document:
            raise ValueError('it has no "version", so mdpipe did not save it')
        if document["version"] not in range(1, VERSION + 1):
            raise ValueError(
                f"its version is {document['version']!r:.40}, and this mdpipe reads 1 to {VERSION}"
            )
        others = document.get("other_pipelines", [])
        if not isinstance(others, list):
            raise ValueError('"other_pipelines" is not a list')
        return Saved(str(path), tuple(_pipeline(each) for each in (document, *others)))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"Cannot load the AutoTune result {path}: {cause}") from None


def _filled(node: Tree, ops: Mapping[str, OpWindow]) -> dict[str, Any]:
    filled = {key: value for key, value in node.items() if key != "children"}
    if op := ops.get(node.get("name", "")):
        cpu_share = min(1.0, gauges.ratio(op.cpu_s, op.busy_s - (op.run_delay_s or 0.0)))
        filled["num_parallel_workers"] = op.workers
        filled["connector_queue_size"] = op.depth
        if op.tunes_concurrency:
            filled["tuned_concurrency"] = op.concurrency
        filled["measured"] = {
            "cpu_share": 0.0 if op.remote else round(cpu_share, 3),
            "slot_bytes": op.slot_bytes,
            "worker_bytes": 0 if op.remote else op.worker_bytes,
        }
    return {**filled, "children": [_filled(child, ops) for child in node.get("children", ())]}


def _pipeline(document: Any) -> SavedPipeline:
    if not isinstance(document, dict) or "tree" not in document:
        raise ValueError('it has no "tree"')
    ops = tuple(_ops(document["tree"]))
    if not ops:
        raise ValueError("its tree names no op")
    if not isinstance(cache := document.get("image_cache", {}), dict):
        raise ValueError('"image_cache" is not an object')
    nbytes, images = (int(_number(cache, key, '"image_cache"', 2**62)) for key in ("max_bytes", "images"))
    cores = _number(document, "cores", "the file", _MAX_SETTING)
    return SavedPipeline(ops, cores, identity(document["tree"]), (nbytes, images))


def _ops(node: Any) -> Iterator[SavedOp]:
    if not isinstance(node, dict) or not isinstance(node.get("children", []), list):
        raise ValueError('a node of its tree is not an object with a list of "children"')
    for child in node.get("children", []):
        yield from _ops(child)
    if "name" not in node:
        return
    name, measured = node["name"], node.get("measured", {})
    if not isinstance(name, str) or not isinstance(measured, dict):
        raise ValueError(f'the op {name!r:.40} has a damaged "name" or "measured"')
    yield SavedOp(
        name,
        _count(node, "num_parallel_workers", name),
        _count(node, "connector_queue_size", name),
        _number(measured, "cpu_share", name, 1.0, default=1.0),
        int(_number(measured, "slot_bytes", name, 2**62)),
        int(_number(measured, "worker_bytes", name, 2**62)),
        min(_count(node, "tuned_concurrency", name), MAX_CONCURRENCY)
        if "tuned_concurrency" in node
        else None,
    )


def _count(node: Tree, key: str, owner: str) -> int:
    value = node.get(key)
    if type(value) is not int or not 1 <= value <= _MAX_SETTING:
        raise ValueError(f'"{key}" of {owner} must be an int from 1 to {_MAX_SETTING}, not {value!r:.40}')
    return value


def _number(node: Tree, key: str, owner: str, high: float, default: float = 0.0) -> float:
    value = node.get(key, default)
    if type(value) not in (int, float) or not 0 <= value <= high:
        raise ValueError(f'"{key}" of {owner} must be a number from 0 to {high}, not {value!r:.40}')
    return float(value)


def _scaled(op: SavedOp, scale: float) -> SavedOp:
    return replace(op, workers=max(1, math.ceil(op.workers * scale - 0.1)))


def _bytes(op: SavedOp) -> int:
    return op.slot_bytes * (op.depth + op.workers) + op.worker_bytes * op.workers

"""Starting a pipeline from what AutoTune saved, and saving what it finds."""

from __future__ import annotations

import json
from dataclasses import replace
from logging import INFO, WARNING
from typing import Any

from mdpipe._plan.plan import Plan
from mdpipe._plan.settings import MAX_DEPTH, MAX_WORKERS, Settings
from mdpipe._runtime import limits, ranks
from mdpipe._runtime.log import log
from mdpipe._runtime.messages import Sizes, Tuned
from mdpipe._tune import saved
from mdpipe._util.files import write_atomically
from mdpipe.dataset import _old_order
from mdpipe.dataset._graph import Node

_results: dict[str, dict[str, Any]] = {}  # by path, then by pipeline: a file holds all of the process's


def starting_from(loaded: saved.Saved, plan: Plan, tree: dict[str, Any], root: Node) -> tuple[Plan, Sizes]:
    names: dict[str, str | None] = _old_order.stage_names(root, plan)
    if not any({op.name for op in each.ops} == names.keys() for each in loaded.pipelines) or plan.cluster:
        names = {node.name: node.name for node in plan.stages}
    saved_as = {now: old for old, now in names.items()}
    try:
        found = loaded.match(list(names), tree)
    except ValueError as error:
        log(WARNING, f"{error}; it starts from its own settings")
        return plan, {}
    settings = plan.settings
    fitted = found.fit(limits.detect(settings.cpu_budget, settings.memory_budget, settings.local_ranks))
    sizes: Sizes = {}
    for node in plan.stages:
        op = fitted[saved_as[node.name]]
        workers = max(node.pool.min_workers, min(op.workers, node.pool.max_workers or MAX_WORKERS))
        concurrency = op.concurrency if node.calls.concurrency == "auto" else None
        sizes[node.name] = workers, min(op.depth, MAX_DEPTH), concurrency
    cut = ", fitted to this machine's budget" if tuple(fitted.values()) != found.ops else ""
    log(INFO, f"Starting from the AutoTune result {loaded.path}{cut}")
    return replace(plan, cached_images=found.cached_images), sizes


def save(settings: Settings, tree: dict[str, Any], tuned: Tuned) -> None:
    if not tuned.steps:
        return
    launch = ranks.detect()
    path = f"{settings.autotune_prefix}_{launch.rank if launch else 0}.json"
    results = _results.setdefault(path, {})
    results[saved.identity(tree)] = saved.render(tree, *tuned)
    try:
        write_atomically(path, json.dumps(saved.combine(list(results.values())), indent=2) + "\n")
    except OSError as error:
        log(WARNING, f"Cannot save the AutoTune result to {path}: {error}")
    else:
        log(INFO, f"The AutoTune result is saved in {path}", final=True)

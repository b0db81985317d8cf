"""From a graph and the settings to a run on the right back end."""

from __future__ import annotations

import json
import secrets
from dataclasses import replace
from functools import partial
from logging import INFO, WARNING
from typing import Any

from mdpipe import config
from mdpipe._backends.contract import Backend
from mdpipe._backends.feeding import Feeder
from mdpipe._backends.inline import InlineBackend
from mdpipe._backends.local import LocalBackend
from mdpipe._backends.run import Run
from mdpipe._metrics.window import Budget
from mdpipe._plan.files import write_atomically
from mdpipe._plan.graph import MAX_DEPTH, MAX_WORKERS, Node, Plan, Settings, make_plan
from mdpipe._runtime import limits, ranks
from mdpipe._runtime.log import log
from mdpipe._runtime.messages import Sizes
from mdpipe._tune import saved
from mdpipe.dataset import _cluster, _display, _tree

_results: dict[str, dict[str, Any]] = {}  # by path, then by pipeline: a file holds all of the process's


def start(root: Node, settings: Settings, epochs: int | None, quiet: bool = False) -> Run:
    """A `quiet` run answers a question about the dataset: it is not tuned, and logs nothing of its own."""
    plan, ops = make_plan(root, replace(settings, autotune=False) if quiet else settings, epochs)
    seed = settings.seed
    if seed is None:
        # Ranks must agree on the shuffle without talking.
        seed = 0 if any(count > 1 for count, _, _ in _tree.shards(root)) else secrets.randbits(32)
        if not quiet:
            log(INFO, f"No seed is set, so this run uses {seed}; config.set_seed({seed}) repeats it")
    backend: Backend
    if settings.debug:
        backend = InlineBackend(plan, ops)
    else:
        plan, ops = _cluster.placed(plan, ops)
        plan = replace(plan, captions=_display.stage_captions(root, plan), quiet=quiet)
        tree = _tree.describe(root, plan.root)
        sizes = {} if quiet else _loaded_sizes(plan, tree)
        backend = LocalBackend(plan, ops, sizes, partial(_save, plan.settings, tree))
    feeds = {number: node.feed for number, node in enumerate(root.walk()) if node.fed}
    return Run(plan, backend, Feeder(feeds), seed)


def _loaded_sizes(plan: Plan, tree: dict[str, Any]) -> Sizes:
    if config._loaded is None:
        return {}
    try:
        found = config._loaded.match([node.name for node in plan.stages], tree)
    except ValueError as error:
        log(WARNING, f"{error}; it starts from its own settings")
        return {}
    settings = plan.settings
    fitted = found.fit(limits.detect(settings.cpu_budget, settings.memory_budget, settings.local_ranks))
    sizes = {}
    for node in plan.stages:
        op = fitted[node.name]
        workers = max(node.min_workers, min(op.workers, node.max_workers or MAX_WORKERS))
        sizes[node.name] = workers, min(op.depth, MAX_DEPTH)
    cut = ", fitted to this machine's budget" if tuple(fitted.values()) != found.ops else ""
    log(INFO, f"Starting from the AutoTune result {config._loaded.path}{cut}")
    return sizes


def _save(settings: Settings, tree: dict[str, Any], ops: Any, budget: Budget, steps: int) -> None:
    if not settings.autotune or settings.autotune_prefix is None or not steps:
        return
    launch = ranks.detect()
    path = f"{settings.autotune_prefix}_{launch.rank if launch else 0}.json"
    results = _results.setdefault(path, {})
    results[saved.identity(tree)] = saved.render(tree, ops, budget, steps)
    try:
        write_atomically(path, json.dumps(saved.combine(list(results.values())), indent=2) + "\n")
    except OSError as error:
        log(WARNING, f"Cannot save the AutoTune result to {path}: {error}")
    else:
        log(INFO, f"The AutoTune result is saved in {path}", final=True)

"""From a graph and the settings to a run on the right back end."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from logging import INFO

from mdpipe import config
from mdpipe._plan.plan import Plan
from mdpipe._plan.settings import Settings
from mdpipe._runtime.log import log
from mdpipe._runtime.messages import Sizes, Tuned
from mdpipe._runtime.trainer.backend import Backend
from mdpipe._runtime.trainer.inline import InlineBackend
from mdpipe._runtime.trainer.local import LocalBackend
from mdpipe._runtime.trainer.run import Run
from mdpipe._runtime.trainer.samplers import UserSamplers
from mdpipe.dataset import _cache, _display, _offload, _ranks, _tree
from mdpipe.dataset._graph import Node, make_plan


def start(
    root: Node, settings: Settings, epochs: int | None, quiet: bool = False, lookahead: bool = True
) -> Run:
    """A `quiet` run answers a question about the dataset: it is not tuned, and logs nothing of its own."""
    if not settings.autotune and any(node.calls.concurrency == "auto" for node in root.walk()):
        root, settings = _given_sizes_pinned(root), replace(settings, autotune=True, autotune_implied=True)
    plan, ops = make_plan(root, replace(settings, autotune=False) if quiet else settings, epochs)
    plan, ops = _cache.applied(root, plan, ops)
    seed = settings.seed
    if seed is None:
        # Ranks must agree on the shuffle without talking.
        seed = 0 if _ranks.must_agree(root) else secrets.randbits(32)
        if not quiet:
            log(INFO, f"No seed is set, so this run uses {seed}; config.set_seed({seed}) repeats it")
    backend: Backend
    if settings.debug:
        backend = InlineBackend(plan, ops)
    else:
        if clusters := [node.cluster for node in root.walk() if node.cluster is not None]:
            plan, ops = clusters[0].place(plan, ops, clusters[1:])
        elif not quiet and not settings.from_loader:
            plan = _with_options(root, plan)
        plan = replace(plan, captions=_display.stage_captions(root, plan), quiet=quiet)
        plan, sizes, finished = _tuning(root, plan)
        backend = LocalBackend(plan, ops, sizes, finished)
    samplers = {number: node.sampler for number, node in enumerate(root.walk()) if node.sampler}
    return Run(plan, backend, UserSamplers(samplers), seed, lookahead)


def _with_options(root: Node, plan: Plan) -> Plan:
    """What `explain` may suggest."""

    def stages(nodes: Collection[Node]) -> frozenset[int]:
        return frozenset(placed.stage for node, placed in zip(root.walk(), plan.root.walk()) if node in nodes)

    return replace(
        plan, cacheable=stages(_cache.could_be_cached(root)), offloadable=stages(_offload.could_offload(root))
    )


def _given_sizes_pinned(node: Node) -> Node:
    """`concurrency="auto"` starts the tuner, but does not let it change a pool whose size the user chose."""
    pool = node.pool
    if pool.workers is not None and pool.max_workers is None:
        pool = pool._replace(min_workers=pool.workers, max_workers=pool.workers)
    return replace(node, inputs=tuple(map(_given_sizes_pinned, node.inputs)), pool=pool)


def _tuning(root: Node, plan: Plan) -> tuple[Plan, Sizes, Callable[[Tuned], None] | None]:
    """The cache and sizes to start from, and what saves the result."""
    loaded = None if plan.quiet else config._loaded
    saves = plan.settings.autotune and plan.settings.autotune_prefix is not None
    if loaded is None and not saves:
        return plan, {}, None
    from mdpipe.dataset import _tuned

    tree = _tree.describe(root, plan.root)
    plan, sizes = (plan, {}) if loaded is None else _tuned.starting_from(loaded, plan, tree, root)
    return plan, sizes, partial(_tuned.save, plan.settings, tree) if saves else None

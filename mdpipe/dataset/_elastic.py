"""Going on from a position that another rank saved, perhaps in a job of another size.

Each of N shards takes every Nth row of one shared order. So with batches of b, the ranks' step k covers the
N * b rows from place k * N * b of that order. A row's random draws depend on its place alone. The rows of
a step and their draws therefore stay the same as long as N * b does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from logging import WARNING
from typing import Any

from mdpipe._kernels import compile_chain, flatten, is_builtin
from mdpipe._ops.counting import ConcatOp, RepeatOp, SkipOp, TakeOp
from mdpipe._ops.map import MapOp
from mdpipe._ops.windowed_source import WindowedOp
from mdpipe._plan.plan import Plan
from mdpipe._runtime.log import log
from mdpipe._schedule import handover
from mdpipe._schedule.resume import Cursor, Records
from mdpipe.dataset import _ranks, _reshard, _tree
from mdpipe.dataset._graph import Node

Sharding = Mapping[str, Any]  # a state's "shards", each as (count, number, exact), and its "batch_sizes"


def translate(root: Node, plan: Plan, theirs: Sharding, ours: Sharding, saved: Cursor) -> Records:
    """One rank's records as this rank needs them. `root` is the plan's graph with its ops."""
    try:
        if handover.is_pending(saved.records):
            raise ValueError("its rank was still reading what the ranks of an earlier job had left")
        if not saved.step:  # of a mix, only changed weights are kept: its counts are one rank's
            return {
                run: {"weights": each["weights"]} for run, each in saved.records.items() if "weights" in each
            }
        _check_indexed(root, plan)
        if _counts(theirs) == _counts(ours) and theirs["batch_sizes"] == ours["batch_sizes"]:
            _check_alike(root, theirs, ours)
            return saved.records
        return _resized(root, theirs, ours, saved.records)
    except ValueError as error:
        raise ValueError(
            f"the state is from {_describe(theirs)}, and cannot go on as {_describe(ours)}: {error}. "
            "More can be continued from a list with the states of all the ranks"
        ) from None


def translate_all(
    root: Node, plan: Plan, theirs: Sharding, ours: Sharding, saved: Sequence[Cursor]
) -> Cursor:
    """From the cursors of all the old ranks. Where one serves, the global batches even stay the same."""
    first = saved[0]
    if first.step and all(
        (each.seed, each.epoch, each.step) == (first.seed, first.epoch, first.step) for each in saved
    ):
        with suppress(ValueError):
            return replace(first, records=translate(root, plan, theirs, ours, first))
    try:
        if any(len({tuple(shard[:2]) for shard in each["shards"]}) > 1 for each in (theirs, ours)):
            raise ValueError("the sources are not all sharded alike")
        return _reshard.reshard(root, plan, saved, theirs["batch_sizes"])
    except ValueError as error:
        raise ValueError(
            f"the states are from {len(saved)} ranks, and cannot go on as {_describe(ours)}: {error}"
        ) from None


def in_rank_order(states: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """One state for each shard. Ranks that hold one model have the same shard, and may each give theirs."""
    jobs = [
        (each["pipeline"]["ops"], each["pipeline"]["batch_sizes"], _counts(each["pipeline"]))
        for each in states
    ]
    if not jobs or any(job != jobs[0] for job in jobs):
        raise ValueError("the list must hold the states of the ranks of one job")
    by_shard: dict[int, dict[str, Any]] = {}
    for state in states:
        count, number, _ = max(state["pipeline"]["shards"])
        first = by_shard.setdefault(number, state)
        if any(first[key] != state[key] for key in ("seed", "epoch", "step")):
            raise ValueError(f"two of the states are from shard {number}, and they are at different places")
    if missing := [number for number in range(count) if number not in by_shard]:
        raise ValueError(
            f"the list needs the states of all {count} shards, and lacks that of shard {missing[0]}"
        )
    return [by_shard[number] for number in range(count)]


def _counts(sharding: Sharding) -> list[int]:
    return [count for count, _, _ in sharding["shards"]]


def _batch_size(sharding: Sharding) -> int:
    return next(iter(sharding["batch_sizes"]), 1)


def _describe(sharding: Sharding) -> str:
    count, number, _ = max(sharding["shards"])
    return f"shard {number} of {count} with batches of {_batch_size(sharding)}"


def _check_indexed(root: Node, plan: Plan) -> None:
    for node, placed in zip(root.walk(), plan.root.walk()):
        own = "; give each rank the state that it saved"
        if node.traits.one_to_one and not placed.traits.one_to_one:
            raise ValueError(f"ErrorSamplesMode.SKIP moves the rows of {placed.name} within each shard{own}")
        if not (node.traits.one_to_one or node.op.reorders) or node.sampler or node.traits.stateful:
            raise ValueError(f"the position of {placed.name} depends on the shard's own rows{own}")


def _check_alike(root: Node, theirs: Sharding, ours: Sharding) -> None:
    """Shards of one length have the same records, so one rank's state serves them all."""
    for node, old, new in zip(root.walk(), _as_on(root, theirs).walk(), _as_on(root, ours).walk()):
        if not node.inputs and (before := _tree.length(old)) != (now := _tree.length(new)):
            raise ValueError(f"the two shards of {node.label} have {before} and {now} rows")


def _as_on(root: Node, sharding: Sharding) -> Node:
    """The graph as a rank with this sharding has it."""
    shards, sizes = iter(sharding["shards"]), iter(sharding["batch_sizes"])

    def rebuilt(node: Node) -> Node:
        node = replace(node, inputs=tuple(map(rebuilt, node.inputs)))
        op: Any = node.op
        if node.traits.batches:
            return replace(node, op=replace(op, size=next(sizes)))
        if node.inputs:
            return node
        count, number, exact = next(shards)
        if isinstance(op, WindowedOp):
            return replace(node, op=replace(op, num_shards=count, shard_id=number, exact=exact))
        selection = replace(op.selection, num_shards=count, shard_id=number, exact=exact)
        return replace(node, op=replace(op, selection=selection))

    return rebuilt(root)


def _resized(root: Node, theirs: Sharding, ours: Sharding, saved: Records) -> Records:
    nodes = list(root.walk())
    batches = [node for node in nodes if node.traits.batches]
    rows = list(batches[0].inputs[0].walk()) if batches else nodes
    if len(batches) > 1 or any(node not in rows for node in nodes if not node.inputs):
        raise ValueError("all rows must pass through one BatchOp, and no other")
    size, old_size = _batch_size(ours), _batch_size(theirs)
    for old_count, count in zip(_counts(theirs), _counts(ours)):
        if old_count * old_size != count * size:
            raise ValueError(f"the global batch would change from {old_count * old_size} to {count * size}")
    for node in nodes:
        if node.traits.holds_rows:
            raise ValueError(f"{node.label} holds rows of each shard; let the source shuffle instead")
        if node in rows and isinstance(node.op, TakeOp | SkipOp):
            raise ValueError(f"{node.label} counts each rank's rows; put it after batch, or before shard")
        if node in rows and isinstance(node.op, RepeatOp | ConcatOp):
            _check_unpadded(node, {*_counts(theirs), *_counts(ours)})
    old_steps, steps = (
        _tree.length(next(n for n in _as_on(root, each).walk() if n.traits.batches))
        for each in (theirs, ours)
    )
    if old_steps != steps:
        raise ValueError(f"a pass through BatchOp would have {steps} steps, not {old_steps}")
    _check_draws([node for node in nodes if node not in rows])
    records = {}
    for (number, pass_id), record in saved.items():
        record = {key: value for key, value in record.items() if key != "length"}  # of the old shard
        if "parts" in record and nodes[number] in rows:
            record["parts"] = [[part, first * size // old_size] for part, first in record["parts"]]
        records[number, pass_id] = record
    return records


def _check_unpadded(join: Node, counts: set[int]) -> None:
    for source in (node for node in join.walk() if not node.inputs):
        rows = _ranks.shared_length(source)
        if rows is None:
            raise ValueError(f"{source.label} has a num_samples for each shard, before {join.label}")
        if any(rows % count for count in counts):
            raise ValueError(
                f"the ranks do not divide the {rows} rows of {source.label} evenly, so "
                f"{join.label} would shift the rows after them; put it after batch"
            )


def _check_draws(after_rows: list[Node]) -> None:
    """An op on whole batches draws once for each, and the batches are no longer the same."""
    for node in after_rows:
        operations = flatten(node.op.operations) if isinstance(node.op, MapOp) else []
        for each in operations:
            if is_builtin(each) and compile_chain([each]).draws:
                raise ValueError(
                    f"{type(each).__name__} draws for a whole batch, and the batches would change"
                )
    if names := [node.label for node in after_rows if node.op.user_code()]:
        log(
            WARNING,
            f"The size of each rank's batch has changed. The rows stay the same, but a function that "
            f"{names[0]} calls on whole batches gets other random draws",
        )

"""Making a `mix`, changing its weights while it runs, and counting what its inputs gave."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from logging import WARNING
from typing import Any

from mdpipe._metrics.stats import Stats
from mdpipe._ops.counting import RepeatOp
from mdpipe._ops.mix import MixOp, check_schedule, check_weights
from mdpipe._ops.op import ENDLESS
from mdpipe._plan.plan import Plan, PlanNode
from mdpipe._runtime.log import log
from mdpipe._runtime.trainer.run import Run
from mdpipe._schedule import mixing
from mdpipe._schedule.resume import STANDING, Records
from mdpipe._util.checks import check_callable, check_choice
from mdpipe.dataset import _ranks, _tree
from mdpipe.dataset._graph import Node


def mix_op(count: int, weights: Any, on_end: str) -> tuple[MixOp, dict[str, Any]]:
    """The op for `count` datasets, and its arguments to show and serialise."""
    params = (
        {} if check_choice("on_end", on_end, ("stop", "continue", "repeat")) == "stop" else {"on_end": on_end}
    )
    if callable(weights):
        check_callable("weights", weights)
        return MixOp(weights, on_end, [True] * count), {"weights": weights} | params
    if isinstance(weights, Mapping):
        schedule = check_schedule(weights, count)
        return MixOp(schedule, on_end, [True] * count), {"schedule": schedule} | params
    shares = [1.0] * count if weights is None else check_weights(weights, count)
    kept = [share for share in shares if share]
    return MixOp([(0, kept)], on_end, list(map(bool, shares))), {"weights": kept} | params


def mix_node(op: MixOp, params: Mapping[str, Any], inputs: Sequence[Node], columns: Any) -> Node:
    if op.on_end == "repeat":
        inputs = list(map(_repeated, inputs))
    return _ranks.own_draws(Node("MixOp", op, tuple(inputs), columns, params))


def _repeated(node: Node) -> Node:
    if not (isinstance(node.op, RepeatOp) and node.op.count is None):
        node = Node("RepeatOp", RepeatOp(None), (node,), node.columns, {"count": None})
    if _tree.length(node.inputs[0]) == ENDLESS:
        raise ValueError(
            f'on_end="repeat" runs until every dataset has ended once, and {node.inputs[0].label} has no end'
        )
    return node


def _mixes(root: Node, plan: Plan) -> list[tuple[MixOp, PlanNode]]:
    pairs = zip(root.walk(), plan.root.walk())
    return [(node.op, placed) for node, placed in pairs if isinstance(node.op, MixOp)]


def set_weights(root: Node, run: Run, weights: Any, name: str | None) -> None:
    found = {placed.name: (op, placed) for op, placed in _mixes(root, run.plan)}
    if not found:
        raise ValueError("this pipeline has no mix")
    if name is None and len(found) == 1:
        (name,) = found
    if name not in found:
        raise ValueError(f"op must name one of this pipeline's mixes, {list(found)}, not {name!r}")
    op, placed = found[name]
    schedule = [] if weights is None else check_schedule(weights, len(op.included))
    for at, included in enumerate(op.included):
        if not included and any(shares[at] for _, shares in schedule):
            raise ValueError(
                f"dataset {at} was left out of {name}, since its weight was 0. To keep it in reserve, give "
                "mix() its weights as a schedule, such as {0: [1, 0]}"
            )
    own = [[row, [w for w, included in zip(shares, op.included) if included]] for row, shares in schedule]
    position = run.position()
    cursor = position.cursor()
    standing = cursor.records.get((placed.number, STANDING), {})
    if own != standing.get("weights", []):
        _check_changeable(root, run.plan, placed, cursor.records)
        records = cursor.records | {(placed.number, STANDING): standing | {"weights": own}}
        run.move_to(replace(cursor, records=records), position.origin)


def with_own_weights(root: Node, plan: Plan, mix: PlanNode, saved: Records) -> Records:
    """The records of a pipeline that was built with other weights than this one, whose own now hold."""
    for (number, _), record in saved.items():
        if number == mix.number and len(record.get("next", mix.inputs)) != len(mix.inputs):
            raise ValueError(f"the state is from another pipeline: {mix.name} had other inputs")
    _check_changeable(root, plan, mix, saved)
    log(
        WARNING, f"{mix.name} has other weights than when the state was saved. The new ones hold from here on"
    )
    standing = saved.get((mix.number, STANDING), {})
    return saved | {(mix.number, STANDING): {key: each for key, each in standing.items() if key != "weights"}}


def _check_changeable(root: Node, plan: Plan, mix: PlanNode, records: Records) -> None:
    nodes, ends = list(plan.root.walk()), _tree.length(list(root.walk())[mix.number]) != ENDLESS
    for node in nodes:
        if node.traits.stateful:
            raise ValueError(
                f"the weights of {mix.name} cannot change, since the stateful {node.name} is brought back by "
                "running the pipeline again from its start; give mix() a schedule"
            )
    for (number, _), record in records.items():
        node = nodes[number]
        inside_unit = record.get("at") and record["at"][2] and not record.get("whole")
        may_have_ended = ends and len(node.inputs) == 1 and record.get("start") and "ended" not in record
        if (inside_unit or may_have_ended) and node is not mix and mix in node.walk():
            raise ValueError(
                f"the weights of {mix.name} cannot change yet: an earlier release did not save enough about "
                f"{node.name}. Go on for some steps with the old weights first"
            )


def lasting(root: Node, run: Run) -> Records:
    """What outlasts a jump to another epoch: changed weights, and the counts."""
    mixes = [placed for _, placed in _mixes(root, run.plan)]
    records = run.position().cursor().records if mixes and run.plan.settings.ordered else {}
    kept: Records = {}
    for mix in mixes if records else ():
        weights = records.get((mix.number, STANDING), {}).get("weights", [])
        kept[mix.number, STANDING] = {"weights": weights, "gave": mixing.totals(mix, records)}
    return kept


def with_counts(root: Node, run: Run, stats: Stats) -> Stats:
    mixes = _mixes(root, run.plan)
    if not mixes or not run.plan.settings.ordered or (position := run.position()).journal is None:
        return stats
    records, drawn = position.cursor().records, {}
    for op, mix in mixes:
        counts = iter(mixing.totals(mix, records))
        drawn[mix.name] = tuple(next(counts) if included else 0 for included in op.included)
    return replace(stats, ops=tuple(replace(op, drawn=drawn.get(op.name, ())) for op in stats.ops))

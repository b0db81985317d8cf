"""Giving each rank its share of a dataset. The shard is pushed down, so no rank reads another's rows."""

from __future__ import annotations

from dataclasses import replace
from logging import WARNING
from typing import Any, cast

from mdpipe._ops.counting import SkipOp, TakeOp
from mdpipe._ops.generator_source import GeneratorOp
from mdpipe._ops.mix import MixOp
from mdpipe._ops.op import ENDLESS
from mdpipe._ops.order import Selection, Subrange
from mdpipe._ops.split_source import SplitReaderOp
from mdpipe._ops.subset import SubsetOp
from mdpipe._ops.windowed_source import WindowedOp
from mdpipe._ops.zip import ZipOp
from mdpipe._plan.settings import Settings
from mdpipe._runtime import ranks
from mdpipe._runtime.log import log
from mdpipe._util.checks import check_bool, check_int
from mdpipe.dataset import _nodes, _tree
from mdpipe.dataset._graph import Node


def shard(
    root: Node,
    num_shards: int | None = None,
    shard_id: int | None = None,
    exact: bool = False,
    steps_per_epoch: int | None = None,
    by_group: bool = False,
) -> Node:
    if (num_shards is None) != (shard_id is None):
        raise ValueError("give both num_shards and shard_id, or neither to take them from the launcher")
    count, number = _from_launcher() if num_shards is None else (num_shards, shard_id)
    count = check_int("num_shards", count, 1)
    place = {"num_shards": count, "shard_id": check_int("shard_id", number, 0, count - 1)}
    check_bool("exact", exact)
    if steps_per_epoch is not None:
        steps_per_epoch = check_int("steps_per_epoch", steps_per_epoch, 1, 2**62)
        if exact:
            raise ValueError("steps_per_epoch repeats or leaves out rows, so it cannot go with exact=True")
    # What the launcher said is not recorded, so that one serialized pipeline serves every rank.
    given = {"exact": exact, "steps_per_epoch": steps_per_epoch} | ({} if num_shards is None else place)
    given |= {"by_group": True} if by_group else {}

    def push(node: Node) -> Node:
        if not node.inputs:
            op = _sharded_op(node, place | {"exact": exact})
            return replace(_nodes.changed(node, op, "shard", given), steps_per_epoch=steps_per_epoch)
        if isinstance(node.op, TakeOp | SkipOp) and (narrowed := _narrowed(node)):
            return push(narrowed)
        _check_passable(node)
        return own_draws(replace(node, inputs=tuple(map(push, node.inputs))))

    return push(root)


def place_in(group: Any, num_shards: int | None, shard_id: int | None) -> tuple[int, int]:
    """The size of a process group of torch's, and this rank's number in it."""
    if num_shards is not None or shard_id is not None:
        raise ValueError("give either group, or num_shards and shard_id")
    if hasattr(group, "get_group"):  # a DeviceMesh
        if group.ndim != 1:
            raise ValueError(
                f'the mesh has {group.ndim} axes; give the data-parallel one, such as mesh["dp"]'
            )
        group = group.get_group()
    if not all(callable(getattr(group, name, None)) for name in ("size", "rank")):
        raise TypeError(
            f"group must be a process group that this rank belongs to, or a DeviceMesh, not {group!r:.80}"
        )
    return group.size(), group.rank()


def must_agree(root: Node) -> bool:
    """Whether other ranks read the same order: in other shards, or in this one, for one model."""
    changes = (change for node in root.walk() for change in node.params.get("changes", ()))
    return any(count > 1 for count, _, _ in _tree.shards(root)) or any(
        "by_group" in given for _, given in changes
    )


def shared_length(source: Node) -> int | None:
    """The rows of a source's order, if each of N ranks takes every Nth of it, and can go to any of those."""
    op: Any = source.op
    if isinstance(op, WindowedOp):
        return int(op.count_rows().sum())
    selection: Selection | None = getattr(op, "selection", None)
    if selection is None or (selection.num_samples and selection.num_shards > 1):
        return None
    return selection.length if selection.num_samples else selection.order.length


def _from_launcher() -> tuple[int, int]:
    rank, size = ranks.detect(strict=True) or (0, 1)
    if doubt := ranks.doubt():
        log(
            WARNING,
            f"shard() cannot be sure of this job's ranks, and takes shard {rank} of {size}: {doubt}. "
            "Call it after the process group has started, or give it num_shards and shard_id",
        )
    return size, rank


def _sharded_op(source: Node, place: dict[str, Any]) -> Any:
    op: Any = source.op
    if source.sampler:
        raise ValueError(
            f"cannot shard {source.label}: your sampler chooses its rows, so shard in the sampler"
        )
    if op.shard().count > 1:
        raise ValueError(f"cannot shard {source.label}: it is already sharded")
    if isinstance(op, SplitReaderOp | GeneratorOp):
        op = replace(op, **place)
        if isinstance(op, SplitReaderOp) and op.num_shards > 1:
            op.count_rows()  # once here, and not again in each worker
        return op
    whole: Selection = op.selection
    order = whole.order if whole.length == whole.order.length else Subrange(whole.order, 0, whole.length)
    return replace(op, selection=Selection(order, **place))


def _narrowed(node: Node) -> Node | None:
    """The same rows with no take or skip, if the source can leave out the others."""
    if not isinstance(node.op, TakeOp | SkipOp):
        return node
    below = _narrowed(node.inputs[0])
    bounds = (0, node.op.count) if isinstance(node.op, TakeOp) else (node.op.count, None)
    return below and window(below, *bounds)


def window(node: Node, start: int, stop: int | None) -> Node | None:
    if node.op.row_wise:
        below = _narrowed(node.inputs[0])
        below = below and window(below, start, stop)
        return below and replace(node, inputs=(below,))
    whole = getattr(node.op, "selection", None)
    if whole is None or whole.num_shards > 1:
        return None
    last = whole.length if stop is None else min(check_int("stop", stop, 0, 2**62), whole.length)
    order = Subrange(whole.order, check_int("start", start, 0, 2**62), max(0, last - start))
    op = replace(cast(Any, node.op), selection=Selection(order))
    return _nodes.changed(node, op, "window", {"start": start, "stop": stop})


def _check_passable(node: Node) -> None:
    """Refuse an op that would mean something else if each rank ran it on its own share."""
    advice = "put shard() before it"
    if isinstance(node.op, TakeOp | SkipOp):
        reason = "it would count each rank's rows, not all rows"
        advice += "; in place of a stream's num_samples, put take() after shard()"
    elif node.traits.stateful:
        reason = "it is stateful, and would no longer see every row"
    elif isinstance(node.op, SubsetOp):
        reason, advice = "it picks rows by their place", "split the source itself"
    elif isinstance(node.op, ZipOp) and (len(ways := set(map(_division, node.inputs))) > 1 or None in ways):
        reason = "its inputs are not sources of one kind and length, so other rows would be paired"
        advice = "zip such sources first, or shard each input"
    else:
        return
    raise ValueError(f"cannot shard after {node.label}: {reason}; {advice}")


def _division(node: Node) -> tuple[bool, float] | None:
    """How an input is divided: whether in consecutive rows (files) or in strides, and how many rows it has.

    Two inputs stay paired after sharding if this is the same for both. None means that it is not known.
    """
    plain = _narrowed(node)
    if plain is None or (rows := _tree.length(plain)) is None:
        return None
    if plain.op.row_wise or isinstance(plain.op, ZipOp):
        return _division(plain.inputs[0])
    runs = isinstance(plain.op, SplitReaderOp)
    return None if plain.inputs or (runs and plain.op.draws_order()) else (runs, rows)


def own_draws(node: Node) -> Node:
    """Let each rank of an endless mix draw its own inputs, so that a global batch is mixed too.

    A mix that ends keeps the same draws on all ranks, so that they all end at the same step.
    """
    if not isinstance(node.op, MixOp):
        return node
    shards = _tree.shards(node)
    number = max(shard.number for shard in shards) if _tree.length(node) == ENDLESS else 0
    return replace(node, op=replace(node.op, shard_id=number, num_shards=max(each.count for each in shards)))


def keeps_steps_equal(root: Node) -> bool:
    """Whether the ranks take equally many steps just because their shares are equally long."""
    exact = any(shard.exact for shard in _tree.shards(root))
    return not exact and _tree.length(root) != ENDLESS and not _unequal(root, Settings())


def warn_of_unequal_steps(root: Node, settings: Settings) -> None:
    """A rank that runs out of steps first leaves the others waiting for it in an all-reduce."""
    _warn_of_early_shard(root)
    if _tree.steps_per_epoch(root):
        return
    shards = [shard for shard in _tree.shards(root) if shard.count > 1]
    if shards and not any(exact for _, _, exact in shards) and (cause := _unequal(root, settings)):
        log(
            WARNING,
            f"The ranks may get different numbers of steps, which hangs distributed training: {cause}. "
            "Give each the same with shard(steps_per_epoch=...), or pass exact=True if they need not agree",
        )


def _warn_of_early_shard(root: Node) -> None:
    """`shard()` may have run before the job had ranks, as at the top of a script that Lightning launches."""
    launch = ranks.detect()
    sources = [node for node in root.walk() if not node.inputs]
    for source, (count, number, _) in zip(sources, _tree.shards(root)):
        if launch and launch != (number, count) and _asked_launcher(source):
            log(
                WARNING,
                f"shard() took shard {number} of {count}, and this process has since become rank "
                f"{launch.rank} of {launch.world_size}, so the ranks' rows overlap or some are left out. "
                "Call shard() after the process group has started: under Lightning, in train_dataloader()",
            )
            return


def _asked_launcher(source: Node) -> bool:
    changes = source.params.get("changes", ())
    return any(change == "shard" and "num_shards" not in given for change, given in changes)


def _unequal(node: Node, settings: Settings) -> str | None:
    if _tree.length(node) == ENDLESS:
        return None
    repeats = isinstance(node.op, MixOp) and node.op.on_end == "repeat"
    for child in node.inputs:
        if cause := _unequal(child.inputs[0] if repeats else child, settings):
            return cause
    if node.traits.fallible and settings.error_mode == "skip":
        return f"{node.label} skips bad rows (ErrorSamplesMode.REPLACE would keep the count)"
    if not node.traits.pooled or isinstance(node.op, MixOp):
        return None
    if node.op.length([1] * len(node.inputs)) is None:
        return f"only a run can tell how many rows {node.label} gives"
    return None

"""`use_sampler` on a part of a `split`, and on a `concat`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from mdpipe._ops.counting import ConcatOp
from mdpipe._ops.op import ENDLESS
from mdpipe._ops.order import Listed, Nested, Sequential, Shuffled
from mdpipe.dataset import _nodes, _plain, _ranks, _tree
from mdpipe.dataset._graph import Node
from mdpipe.samplers import DistributedSampler, _BuiltIn


def sampled(root: Node, sampler: Any) -> Node:
    if isinstance(root.op, ConcatOp):
        return _concat_shard(root, sampler)
    if not isinstance(sampler, _BuiltIn):
        raise TypeError(f"only a source takes a sampler that is not built in, such as {sampler!r:.80}")
    if (node := at_source(root, _plain.encode_arguments({"sampler": sampler})["sampler"])) is None:
        raise TypeError(
            f"a sampler cannot choose among the rows of {root.label}: it needs an unsharded random-access "
            "source, a part of its split, or a concat. To give each rank its rows, use shard()"
        )
    return node


def at_source(node: Node, sampler: Any) -> Node | None:
    """The source's rows, unshuffled, as a sampler chooses them. That is given as `serialize` writes it."""
    if node.op.row_wise:
        below = at_source(node.inputs[0], sampler)
        return below and replace(node, inputs=(below,))
    whole = getattr(node.op, "selection", None)
    if whole is None or whole.num_shards > 1 or whole.length != whole.order.length:
        return None
    if isinstance(whole.order, Shuffled):
        whole = replace(whole, order=Sequential(whole.length))
    elif isinstance(whole.order, Listed):
        whole = replace(whole, order=whole.order.unshuffled())
    outer = _plain.decode_arguments({"sampler": sampler})["sampler"]._selection(range(whole.length))
    op = replace(cast(Any, node.op), selection=replace(outer, order=Nested(outer.order, whole)))
    return _nodes.changed(node, op, "sample", {"sampler": sampler})


def _concat_shard(root: Node, sampler: Any) -> Node:
    """Every `num_shards`-th row of the whole, so each input begins with the shard that is next in turn."""
    if not isinstance(sampler, DistributedSampler):
        raise TypeError(
            f"a concat takes only a DistributedSampler, not {sampler!r:.80}; to shuffle its inputs "
            "together, use mix"
        )
    if sampler.shuffle or sampler.get_num_samples() is not None or sampler.child_sampler is not None:
        raise ValueError(
            "the DistributedSampler of a concat needs shuffle=False, and no num_samples or child"
        )
    count, inputs, before = sampler.num_shards, [], 0
    for child in root.inputs:
        if (rows := _tree.length(child)) is None or rows == ENDLESS:
            raise ValueError(f"the length of {child.label} is not known, so use shard() on this concat")
        own = DistributedSampler(count, sampler.shard_id, False, offset=before % count)
        plain = not child.inputs and at_source(child, _plain.encode_arguments({"sampler": own})["sampler"])
        inputs.append(plain or _ranks.shard(child, count, (sampler.shard_id - before) % count, exact=True))
        before += int(rows)
    return replace(root, inputs=tuple(inputs))

"""How often an op has been through its rows, and whether it will be again: what a cache's worth rests on."""

from __future__ import annotations

import math
from collections import deque

from mdpipe._plan.plan import Plan, PlanNode
from mdpipe._schedule.chain import Repeat
from mdpipe._schedule.task import PassId


def _repeats_above(node: PlanNode, wanted: PlanNode) -> list[float] | None:
    """The count of each `repeat` on the way from `node` down to `wanted`. None if it is not there."""
    if node.number == wanted.number:
        return []
    for child in node.inputs:
        if (below := _repeats_above(child, wanted)) is not None:
            return [node.traits.count or math.inf, *below] if isinstance(node.traits, Repeat) else below
    return None


class Passes:
    def __init__(self, plan: Plan, node: PlanNode) -> None:
        self.begun = 0
        self.more_to_come = False
        self.rows = node.distinct_rows  # where the plan cannot tell, 0 until a pass has been counted
        self._plan, self._node = plan, node
        self._recent: deque[PassId] = deque(maxlen=4)  # the end of one overlaps the start of the next
        self._counted = 0

    def count(self, pass_id: PassId, rows: int) -> None:
        if pass_id not in self._recent:
            self._begin(pass_id)
        self._counted += rows

    def _begin(self, pass_id: PassId) -> None:
        self._recent.append(pass_id)
        self.begun += 1
        self.rows, self._counted = self._node.distinct_rows or max(self.rows, self._counted), 0
        # An iterator with no `num_epochs` is often read once, so only a second pass shows that it is not.
        epochs = self._plan.epochs or (math.inf if self.begun > 1 else 0)
        counts = epochs, *(_repeats_above(self._plan.root, self._node) or ())
        self.more_to_come = any(done + 1 < count for done, count in zip(pass_id, counts))

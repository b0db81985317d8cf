"""`mix`: a buffered op whose weights may change while it runs, and whose draws are counted.

A change of weights is a rewind with new weights in the op's standing record. Rows that a later buffer holds
are remade from their recipes, so only rows that nothing had drawn can differ. For that, no op after a mix
lets its record run ahead of what was delivered: see `PlanNode.follows_mix`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.buffered import Buffered, BufferedEntry, BufferedInput, BufferedRecord, BufferedRun
from mdpipe._schedule.chain import ChainRun
from mdpipe._schedule.groups import Groups
from mdpipe._schedule.op_run import OpRun
from mdpipe._schedule.resume import STANDING, Advanced, Records, ResumeRequest
from mdpipe._schedule.stage import Opening, Task
from mdpipe._schedule.task import PassId
from mdpipe._schedule.trimming import Edit, Skip, Take

Schedule = list[tuple[int, list[float]]]
"""Weights, each with the row from which they hold. Rows are counted over all ranks."""


@dataclass(frozen=True, kw_only=True)
class Mixed(Buffered):
    mixes = True

    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: BufferedRecord,
        entries: Sequence[BufferedEntry],
    ) -> Advanced[BufferedRecord, BufferedEntry]:
        done = super().advance(node, pass_id, request, record, entries)
        if request.start is None:  # the request no longer says how far the pass got
            done.record["gave"] = gave(node, record, entries, request.stop)
        return done

    def open(self, opening: Opening[BufferedRecord]) -> OpRun:
        return MixRun(opening)


class MixRun(BufferedRun):
    def cut(self) -> Task | None:
        if (task := super().cut()) is not None:
            rounds = [
                each.run.first_round if isinstance(each.run, ChainRun) else math.inf for each in self.inboxes
            ]
            task.detail = cast(BufferedInput, task.detail)._replace(first_rounds=rounds)
        return task


def gave(node: PlanNode, record: Any, entries: Sequence[Any] = (), stop: int | None = None) -> list[int]:
    """The rows that each input has given in one pass, up to the end of the entries or to row `stop`."""
    ports = len(node.inputs)
    counts = list(record.get("gave") or record.get("next") or [0] * ports)
    for entry in entries:
        for name in entry.picks.ids[: None if stop is None else max(0, stop - entry.first_row)]:
            counts[name % ports] = max(counts[name % ports], name // ports + 1)
    return counts


def mixes(node: PlanNode, stop: int | None = None) -> list[tuple[PlanNode, int | None]]:
    """Each mix, and the number of its rows at which a later `take` ends its pass, if arithmetic tells."""
    kind, below = node.traits, None
    if isinstance(kind, Take):
        below = kind.count if stop is None else min(kind.count, stop)
    elif stop is not None and isinstance(kind, Skip):
        below = stop + kind.count
    elif stop is not None and isinstance(kind, Edit | Groups) and kind.one_to_one:
        below = stop * kind.group
    found = [
        each
        for child in node.inputs
        if child.follows_mix or child.traits.mixes
        for each in mixes(child, below)
    ]
    return [*found, (node, stop)] if kind.mixes else found


def add_to_total(records: Records, node: PlanNode, counts: Sequence[int]) -> None:
    """Count a pass that is over in the mix's standing record."""
    standing = records.get((node.number, STANDING), {})
    before = standing.get("gave") or [0] * len(counts)
    records[node.number, STANDING] = standing | {"gave": [a + b for a, b in zip(before, counts)]}


def totals(node: PlanNode, records: Records) -> list[int]:
    """The rows that each input has given, in all passes."""
    passes = [gave(node, record) for (number, _), record in records.items() if number == node.number]
    return [sum(counts) for counts in zip([0] * len(node.inputs), *passes)]

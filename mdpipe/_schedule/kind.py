"""The two things that the scheduler asks of every kind of op."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, cast

from mdpipe._plan.plan import PlanNode
from mdpipe._plan.traits import Traits
from mdpipe._schedule.op_run import OpRun
from mdpipe._schedule.resume import Advanced, Entry, Record, ResumeRequest
from mdpipe._schedule.stage import Opening
from mdpipe._schedule.task import PassId


class Kind(Traits, ABC, Generic[Record, Entry]):
    @abstractmethod
    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: Record,
        entries: Sequence[Entry],
    ) -> Advanced[Record, Entry]:
        """Bring a record up to the request, and say what the inputs must give. It changes no argument.

        A new pass has an empty record. The trainer calls this with the entries since the record was made.
        The scheduler calls it again with none, just before `open`.
        """

    @abstractmethod
    def open(self, opening: Opening[Record]) -> OpRun:
        """Start one pass, at the place that `advance` found."""


def kind_of(node: PlanNode) -> Kind[Any, Any]:
    return cast("Kind[Any, Any]", node.traits)

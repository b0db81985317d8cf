"""The ops that the scheduler does by counting rows. They never reach a worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mdpipe._ops.op import ENDLESS, Length, Op
from mdpipe._plan.traits import Traits
from mdpipe._schedule.chain import Concat, Repeat
from mdpipe._schedule.interleave import Interleave
from mdpipe._schedule.trimming import Edit, Skip, Take


@dataclass(eq=False)
class TakeOp(Op):
    count: int

    def traits(self) -> Traits:
        return Take(self.count)

    def length(self, inputs: Sequence[Length]) -> Length:
        return None if inputs[0] is None else min(inputs[0], self.count)


@dataclass(eq=False)
class SkipOp(Op):
    count: int

    def traits(self) -> Traits:
        return Skip(self.count)

    def length(self, inputs: Sequence[Length]) -> Length:
        return None if inputs[0] is None else max(0, inputs[0] - self.count)


@dataclass(eq=False)
class RepeatOp(Op):
    count: int | None

    def traits(self) -> Traits:
        return Repeat(self.count)

    def length(self, inputs: Sequence[Length]) -> Length:
        if self.count is None:
            return 0 if inputs[0] == 0 else ENDLESS
        return None if inputs[0] is None else inputs[0] * self.count


@dataclass(eq=False)
class ConcatOp(Op):
    count: int

    def traits(self) -> Traits:
        return Concat(self.count)

    def length(self, inputs: Sequence[Length]) -> Length:
        return ENDLESS if ENDLESS in inputs else None if None in inputs else sum(filter(None, inputs))


@dataclass(eq=False)
class EditOp(Op):
    """Rename, or with no new names, project."""

    row_wise = True
    old: tuple[str, ...]
    new: tuple[str, ...] | None = None

    def traits(self) -> Traits:
        return Edit(self.old, self.new)


class InterleaveOp(Op):
    def traits(self) -> Traits:
        return Interleave()

"""Going on from the states of all the ranks of another job, with no document lost or repeated.

Each old rank has used some places of each source's shared order. The rest are dealt to the new ranks as a
whole order would be: rank j of M gets the places that leave j when divided by M. To find them, the rows that
no delivered item had used are followed from the last op down to the sources, through each rank's records.
All buffers then start empty. `_schedule/handover.py` has the form of the result.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from logging import WARNING
from typing import Any, NamedTuple, cast

import numpy as np

from mdpipe._ops.batched_map import BatchedMapOp
from mdpipe._ops.batching import BatchOp
from mdpipe._ops.bucket import BucketOp
from mdpipe._ops.context import pass_key
from mdpipe._ops.counting import ConcatOp, EditOp, RepeatOp, SkipOp, TakeOp
from mdpipe._ops.filter import FilterOp
from mdpipe._ops.indexed_source import row_hashes
from mdpipe._ops.map import MapOp
from mdpipe._ops.mix import MixOp
from mdpipe._ops.op import ENDLESS
from mdpipe._ops.pack import PackOp
from mdpipe._ops.shuffle import ShuffleOp
from mdpipe._ops.zip import ZipOp
from mdpipe._plan.plan import Plan, PlanNode
from mdpipe._runtime.log import log
from mdpipe._schedule import handover, mixing
from mdpipe._schedule.chain import Chained
from mdpipe._schedule.handover import Handed, Numbering
from mdpipe._schedule.resume import STANDING, Cursor, Records, ResumeRequest, RunId
from mdpipe._schedule.task import PassId
from mdpipe._schedule.trimming import Counted
from mdpipe.dataset import _ranks, _tree
from mdpipe.dataset._graph import Node

Spans = list[tuple[int, int | None]]
"""Parts of a document, in order. A stop of None is its end."""

_WHOLE: Spans = [(0, None)]
_ROW_WISE = MapOp, EditOp
_FOLLOWED = (
    *(*_ROW_WISE, BatchedMapOp, FilterOp, ZipOp, TakeOp, SkipOp, RepeatOp, ConcatOp),
    *(BatchOp, BucketOp, ShuffleOp, MixOp, PackOp),
)
_TOO_OLD = "an earlier release did not save enough about {}; go on for some steps on the old ranks first"


class _Left(NamedTuple):
    """The rows of one op's pass that one old rank had not used: these, and all from `start` on."""

    rows: dict[int, Spans]
    start: int | None


class _Place(NamedTuple):
    """What a visit to an op knows of the ops after it."""

    pass_id: PassId
    begin: int | None  # the row that the new rank will ask for first
    pack: RunId | None
    equal: bool  # the new ranks need equally many rows here, or they would take unequal steps


def reshard(root: Node, plan: Plan, olds: Sequence[Cursor], batch_sizes: Sequence[int]) -> Cursor:
    """This rank's cursor. `olds` has one for each old rank, in order, and `batch_sizes` are theirs."""
    epoch = min(old.epoch for old in olds)
    if len({old.seed for old in olds}) > 1:
        raise ValueError("they were saved under different seeds, so the old ranks had no order in common")
    if any((old.epoch, old.step) > (epoch + 1, 0) for old in olds):
        raise ValueError("they were saved in different epochs")
    step = max(old.step for old in olds)
    dealer = _Dealer(root, plan, olds, batch_sizes)
    if step or any(old.epoch > epoch or handover.is_pending(old.records) for old in olds):
        _check_followed(root, plan)
        lefts = [_Left({}, old.step if old.epoch == epoch else None) for old in olds]
        dealer.visit(plan.root, lefts, _Place((epoch,), step, None, _ranks.keeps_steps_equal(root)))
    return Cursor(olds[0].seed, epoch, step, dealer.records())


def _check_followed(root: Node, plan: Plan) -> None:
    if plan.settings.error_mode == "skip":
        raise ValueError("ErrorSamplesMode.SKIP moves the rows within each shard; REPLACE would not")
    for node, placed in zip(root.walk(), plan.root.walk()):
        before = list(node.walk())[:-1]
        if not node.inputs and _ranks.shared_length(node) is None:
            raise ValueError(
                f"{placed.name} has no order that all ranks share; random-access sources have one, without "
                "your own sampler or a num_samples for each shard, and so do files that are shuffled"
            )
        if node.traits.stateful:
            raise ValueError(f"{placed.name} is stateful")
        if node.inputs and not isinstance(node.op, _FOLLOWED):
            raise ValueError(
                f"the rows of {placed.name} cannot be traced back to the documents that made them"
            )
        if isinstance(node.op, PackOp) and any(n.traits.batches or isinstance(n.op, PackOp) for n in before):
            raise ValueError(f"{placed.name} packs rows that are each made of several documents")
        if isinstance(node.op, ZipOp):
            plain = all(isinstance(each.op, (*_ROW_WISE, ZipOp)) for each in before if each.inputs)
            if not plain or len({_ranks.shared_length(each) for each in before if not each.inputs}) > 1:
                raise ValueError(f"{placed.name} would pair other rows; zip sources of one length first")


class _Dealer:
    def __init__(self, root: Node, plan: Plan, olds: Sequence[Cursor], batch_sizes: Sequence[int]) -> None:
        self._nodes = list(root.walk())
        self._mixes = [node for node, _ in mixing.mixes(plan.root)]
        self._seed = olds[0].seed
        self._olds = [old.records for old in olds]
        batches = [number for number, node in enumerate(self._nodes) if node.traits.batches]
        self._old_sizes = dict(zip(batches, batch_sizes))
        self._count, self._number, _ = _tree.shards(root)[0]
        self._handed: dict[RunId, Handed] = defaultdict(Handed)
        self._gave = {
            mix.number: np.sum([mixing.totals(mix, old) for old in self._olds], axis=0) for mix in self._mixes
        }
        self._repeated = 0

    def records(self) -> Records:
        standing: dict[int, dict[str, Any]] = defaultdict(dict)
        for (number, pass_id), handed in self._handed.items():
            standing[number].setdefault("handed", {})[handover.name_of(pass_id)] = handed
        for mix in self._mixes:
            # Divided up, so that the counts of all ranks still add up to the job's.
            own = (self._gave[mix.number] + self._count - 1 - self._number) // self._count
            standing[mix.number]["gave"] = own.tolist()
            old = self._olds[self._number % len(self._olds)].get((mix.number, STANDING), {})
            if "weights" in old:
                standing[mix.number]["weights"] = old["weights"]
        if self._repeated:
            log(
                WARNING,
                f"This rank reads {self._repeated} of the epoch's rows a second time, so that all ranks take "
                "as many steps. With shard(exact=True) or steps_per_epoch it would read none twice",
            )
        return {(number, STANDING): record for number, record in standing.items()}

    def visit(self, node: PlanNode, lefts: list[_Left], place: _Place) -> None:
        if place.begin is None:
            return
        op, run = self._nodes[node.number].op, (node.number, place.pass_id)
        lefts = [_renumbered(handover.handed_to(old, run), left) for old, left in zip(self._olds, lefts)]
        records = [handover.record_of(old, run) for old in self._olds]
        if not node.inputs:
            return self._deal(node, lefts, place)
        if isinstance(op, TakeOp | SkipOp):
            return self._count_on(node, lefts, place)
        if isinstance(op, (*_ROW_WISE, ZipOp)):
            for port, child in enumerate(node.inputs):
                self.visit(child, lefts, place._replace(pack=None) if port else place)
            return None
        if isinstance(op, BatchOp):
            size = self._old_sizes[node.number]
            below = [_ungrouped(left, size, record) for left, record in zip(lefts, records)]
            return self.visit(node.inputs[0], below, place._replace(begin=place.begin * op.size))
        if place.begin:  # the ops after it keep their count of steps, and this one begins anew
            self._handed[run]["numbering"] = Numbering(count=place.begin, rows=[], start=0, stop=None)
            place = place._replace(begin=0)
        if isinstance(node.traits, Chained):
            return self._parts(node, lefts, records, place)
        if isinstance(op, FilterOp | BatchedMapOp):
            return self.visit(node.inputs[0], [_located(node, *pair) for pair in zip(lefts, records)], place)
        if isinstance(op, PackOp):
            place = place._replace(pack=run)
        by_rank = [_unbuffered(node, *pair) for pair in zip(lefts, records)]
        if isinstance(op, MixOp):
            self._count_draws(node, run, by_rank, records)
        for port, child in enumerate(node.inputs):
            repeats = (
                isinstance(op, MixOp) and op.on_end == "repeat"
            )  # its first round says when the mix ends
            equal = place.equal and (repeats or _tree.length(self._nodes[child.number]) != ENDLESS)
            self.visit(child, [ports[port] for ports in by_rank], place._replace(equal=equal))
        return None

    def _count_on(self, node: PlanNode, lefts: list[_Left], place: _Place) -> None:
        """A `take` or `skip` can go on counting only if every rank's count is the same, and stays so."""
        last = all(
            isinstance(each.op, (*_ROW_WISE, BatchOp, TakeOp, SkipOp))
            for each in self._nodes[node.number :]
            if self._nodes[node.number] in each.walk()
        )
        if not last:
            raise ValueError(f"{node.name} counts each rank's rows; put it last, or before shard")
        if any(left.start != place.begin for left in lefts):
            raise ValueError(f"the ranks would differ in their count for {node.name}; save all at one step")
        begin = cast(Counted, node.traits).request_below(node, ResumeRequest((), place.begin)).start
        endless = _tree.length(self._nodes[node.inputs[0].number]) == ENDLESS
        below = place._replace(begin=begin, equal=place.equal and not endless)
        self.visit(node.inputs[0], [_Left({}, begin)] * len(lefts), below)

    def _count_draws(self, mix: PlanNode, run: RunId, by_rank: list[list[_Left]], records: list[Any]) -> None:
        """Rows that waited in a buffer will be drawn again, so neither a schedule nor stats counts them."""
        waiting = np.sum([[len(left.rows) for left in ports] for ports in by_rank], axis=0)
        self._gave[mix.number] -= waiting
        drawn = sum(sum(mixing.gave(mix, record)) for record in records) - int(waiting.sum())
        self._handed[run]["drawn"] = drawn + handover.handed_to(self._olds[0], run).get("drawn", 0)

    def _parts(self, node: PlanNode, lefts: list[_Left], records: list[Any], place: _Place) -> None:
        """The old ranks may have been in different rounds of a repeat, or inputs of a concat."""
        kind, run = cast(Chained, node.traits), (node.number, place.pass_id)
        rows: list[dict[int, dict[int, Spans]]] = []
        reading: list[tuple[float, int]] = []  # for each rank: a part, and the first unused row of it
        last = handover.handed_to(self._olds[0], run).get("last_part", 0)
        for left, record in zip(lefts, records):
            parts = record.get("parts", [(0, 0)])
            firsts = [first for _, first in parts]
            rows.append(defaultdict(dict))
            for row, spans in left.rows.items():
                part, first = parts[bisect_right(firsts, row) - 1]
                rows[-1][part][row - first] = spans
            reading.append((math.inf, 0) if left.start is None else (parts[-1][0], left.start - firsts[-1]))
            last = max(last, parts[-1][0] if left.start is not None or kind.count is None else kind.count)
        first = int(min(last, *(part for part, _ in reading), *(part for each in rows for part in each)))
        self._handed[run]["record"] = {"parts": [(first, 0)]}
        self._handed[run]["last_part"] = last
        for part in range(first, last + (last != kind.count)):
            below = [
                _Left(own.get(part, {}), start if part == now else 0 if part > now else None)
                for own, (now, start) in zip(rows, reading)
            ]
            port, pass_id = kind.part(place.pass_id, part)
            self.visit(node.inputs[port], below, place._replace(pass_id=pass_id))

    def _deal(self, source: PlanNode, lefts: list[_Left], place: _Place) -> None:
        total = cast(int, _ranks.shared_length(self._nodes[source.number]))
        old_count, count, own = len(lefts), self._count, self._number
        begins = [
            total + old_count if left.start is None else left.start * old_count + rank
            for rank, left in enumerate(lefts)
        ]
        # No place from `clear` on was used. Those past `total` only filled up short shares.
        clear = min(total, max(0, max(begins) - old_count + 1))
        unused = np.concatenate(
            [np.arange(begin, clear, old_count) for begin in begins]
            + [np.array(list(left.rows), np.int64) * old_count + rank for rank, left in enumerate(lefts)]
        )
        unused = np.sort(unused[unused < total])
        starts, stops = (-((np.arange(count) - end) // count) for end in (clear, total))
        rows, start, stop = unused[unused % count == own] // count, int(starts[own]), int(stops[own])
        if place.equal:
            sizes = np.bincount(unused % count, minlength=count) + stops - starts
            missing = int(sizes.max() - sizes[own])
            self._repeated += missing
            if missing and stop < stops[0]:
                stop, missing = stop + 1, missing - 1
            used = np.setdiff1d(np.arange(min(start, len(rows) + missing)), rows)
            rows = np.union1d(rows, used[:missing])
        listed = rows.tolist()
        while listed and listed[-1] == start - 1:
            start = listed.pop()
        numbering = Numbering(count=(place.begin or 0) + len(listed), rows=listed, start=start, stop=stop)
        self._handed[source.number, place.pass_id]["numbering"] = numbering
        if place.pack is not None:
            self._hand_spans(source, lefts, place.pass_id, place.pack, total)

    def _hand_spans(
        self, source: PlanNode, lefts: list[_Left], pass_id: PassId, pack: RunId, total: int
    ) -> None:
        """Tell the pack, by their keys, of the documents of which only a part is left."""
        key, handed = pass_key(self._seed, pass_id), self._handed[source.number, pass_id]
        for rank, (left, old) in enumerate(zip(lefts, self._olds)):
            earlier = dict(handover.handed_to(old, pack).get("spans", ()))
            # One that was handed on before may not have been reached yet, and so is not among the rows.
            waiting = handover.handed_to(old, (source.number, pass_id)).get("cut", ())
            rows = {
                row: _WHOLE for row in waiting if left.start is not None and row >= left.start
            } | left.rows
            places = np.array(list(rows), np.int64) * len(lefts) + rank
            hashes = row_hashes(key, source.rng_id.source, places).tolist()
            for at, name, spans in zip(places.tolist(), hashes, rows.values()):
                spans = _within(earlier[name], spans) if name in earlier else spans
                if spans != _WHOLE and at < total and at % self._count == self._number:
                    self._handed[pack].setdefault("spans", []).append((name, spans))
                    handed.setdefault("cut", []).append(at // self._count)


def _renumbered(handed: Handed, left: _Left) -> _Left:
    if "numbering" not in handed:
        return left
    rows = sorted(left.rows)
    own = handover.own_request(handed, ResumeRequest(rows, left.start))
    return _Left(
        dict.fromkeys(own.again, _WHOLE) | dict(zip(own.again, map(left.rows.__getitem__, rows))), own.start
    )


def _cut_short(left: _Left, record: Any) -> _Left:
    """Without the rows past the end of the input, if a short last group has shown where that is."""
    length = record.get("length", math.inf)
    start = None if left.start is None or left.start >= length else left.start
    return _Left({row: spans for row, spans in left.rows.items() if row < length}, start)


def _ungrouped(left: _Left, size: int, record: Any) -> _Left:
    rows = {row: _WHOLE for batch in left.rows for row in range(batch * size, (batch + 1) * size)}
    return _cut_short(_Left(rows, None if left.start is None else left.start * size), record)


def _located(node: PlanNode, left: _Left, record: Any) -> _Left:
    """For a filter or a batched map, whose record says in which unit each row lies, and where in it."""
    size, inputs = node.traits.group, {}
    for row, unit, offset in record.get("want", ()):
        if row in left.rows or (left.start is not None and row >= left.start):
            inputs[unit * size + offset] = left.rows.get(row, _WHOLE)
    if left.start is None:
        return _Left(inputs, None)
    _, unit, offset = record.get("at") or (0, 0, 0)
    start = unit * size + offset
    if record.get("whole"):
        inputs |= dict.fromkeys(range(start, (unit + 1) * size), _WHOLE)
        start = (unit + 1) * size
    elif offset and not node.inputs[0].seekable():
        raise ValueError(_TOO_OLD.format(node.name))
    return _cut_short(_Left(inputs, start), record)


def _unbuffered(node: PlanNode, left: _Left, record: Any) -> list[_Left]:
    """For each input of a buffered op: the rows in its buffer, and those that made its unused outputs."""
    ports, cuts = len(node.inputs), dict(record.get("cuts", ()))
    cuts_rows = cast(Any, node.traits).cuts_rows
    found: dict[int, Spans] = defaultdict(list)
    for row, ids, mark in record.get("recipes", ()):
        if row not in left.rows:
            continue
        if cuts_rows and row not in cuts:
            raise ValueError(_TOO_OLD.format(node.name))
        for name in ids:
            span = mark if name == ids[0] else 0, cuts.get(row) or None if name == ids[-1] else None
            found[name] += [span] if cuts_rows else left.rows[row]
    for at, name in enumerate(() if left.start is None else record.get("held", ())):
        found[name].append((0 if at else record["mark"], None))
    over = left.start is None or record.get("ended")
    return [
        _Left(
            {name // ports: _joined(spans) for name, spans in found.items() if name % ports == port},
            None if over else start,
        )
        for port, start in enumerate(record.get("next", [0] * ports))
    ]


def _joined(spans: Spans) -> Spans:
    joined: Spans = []
    for start, stop in sorted(spans, key=lambda span: span[0]):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined


def _within(outer: Sequence[Sequence[Any]], inner: Spans) -> Spans:
    """In the whole document: the parts `inner` of what was left of it, which was `outer`."""
    found: Spans = []
    offset: Any = 0  # of the outer span, in what was left
    for low, high in outer:
        end = math.inf if high is None else offset + high - low
        for start, stop in inner:
            first, last = max(start, offset), min(math.inf if stop is None else stop, end)
            if first < last:
                found.append((low + first - offset, None if last == math.inf else low + last - offset))
        offset = end
    return found

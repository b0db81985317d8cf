"""From the number of rows delivered to what every op must do to continue.

Rows are named by their ordinal in a node's output for one pass. A `Demand` says which earlier rows
are wanted again, because some buffer downstream held them, and where the stream goes on. Each node
turns a demand on itself into demands on its inputs. Most do that by arithmetic. A node whose output
depends on the data sends notes to the trainer, which folds them into a small JSON record as rows
are delivered. Those records are the whole saved state.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from mdpipe._plan.graph import Kind, Node
from mdpipe._plan.work import PassId

Place = tuple[int, PassId]  # a node's number and a pass
Saved = dict[str, Any]

_FOLD_EVERY = 32  # notes


@dataclass(frozen=True)
class Demand:
    want: Sequence[int] = ()  # ascending, all below start; they come first
    start: int | None = 0  # None: nothing follows them
    stop: int | None = None  # a hint: no later row will be used


@dataclass(frozen=True)
class Cursor:
    seed: int
    epoch: int
    step: int
    saved: dict[Place, Saved]


class FanNote(NamedTuple):
    """Which units gave the rows from ordinal `out` on; the first unit's rows count from `sub`."""

    out: int
    rows: int
    unit: int
    sub: int
    counts: list[int] | None  # None: one row each
    after: tuple[int, int]  # unit and sub of whatever comes next
    memo: Any = None


class SequenceNote(NamedTuple):
    """Which inputs made the rows from ordinal `out` on. An input's id is ordinal * ports + port."""

    out: int
    ids: list[int]
    ends: list[int]  # of each row's ids
    marks: list[int]  # not 0: the row's last input is used only so far, and stays held


class Folded(NamedTuple):
    saved: Saved
    notes: list[Any]  # those about rows that are still to come
    inputs: list[tuple[int, PassId, Demand]]
    units: Demand | None = None  # its own units to do, where they are not its rows


def fold(node: Node, pass_id: PassId, demand: Demand, saved: Saved, notes: list[Any]) -> Folded:
    return _FOLDS[node.kind](node, pass_id, demand, saved, notes)


def _through(node: Node, pass_id: PassId, demand: Demand, saved: Saved, notes: list[Any]) -> Folded:
    return Folded({}, [], [(port, pass_id, demand) for port in range(len(node.inputs))])


def _take(node: Node, pass_id: PassId, demand: Demand, saved: Saved, notes: list[Any]) -> Folded:
    assert node.count is not None
    start = None if demand.start is None or demand.start >= node.count else demand.start
    stop = node.count if demand.stop is None else min(node.count, demand.stop)
    return Folded({}, [], [(0, pass_id, Demand(demand.want, start, stop))])


def _skip(node: Node, pass_id: PassId, demand: Demand, saved: Saved, notes: list[Any]) -> Folded:
    assert node.count is not None
    shift = node.count
    start = None if demand.start is None else demand.start + shift
    if demand.start == 0 and not node.inputs[0].seekable():
        start = 0
    stop = None if demand.stop is None else demand.stop + shift
    return Folded({}, [], [(0, pass_id, Demand([x + shift for x in demand.want], start, stop))])


def _join(node: Node, pass_id: PassId, demand: Demand, saved: Saved, notes: list[Any]) -> Folded:
    """Repeat and concat. A note is a part's number and its first ordinal."""
    parts = [*saved.get("parts", [[0, 0]]), *notes]
    firsts = [first for _, first in parts]
    wanted: dict[int, list[int]] = defaultdict(list)
    for x in demand.want:
        at = bisect_right(firsts, x) - 1
        wanted[at].append(x - firsts[at])
    last = max(wanted, default=0) if demand.start is None else bisect_right(firsts, demand.start) - 1
    used = sorted({*wanted, last})
    inputs = []
    for at in used:
        part = parts[at][0]
        start = demand.start - firsts[at] if demand.start is not None and at == last else None
        if part != node.count:
            inputs.append((*part_of(node, pass_id, part), Demand(wanted[at], start)))
    return Folded({"parts": [list(parts[at]) for at in used]}, parts[last + 1 :], inputs)


def part_of(node: Node, pass_id: PassId, part: int) -> tuple[int, PassId]:
    """The input and the pass that make one part of a repeat or a concat."""
    return (0, (*pass_id, part)) if node.kind is Kind.REPEAT else (part, pass_id)


def turns_taken(inputs: int, rows: int, lengths: dict[int, int]) -> list[int]:
    """How many of an interleave's first `rows` each input gave. `lengths` is of those known to end."""
    limits = [lengths.get(port, rows) for port in range(inputs)]
    rounds = bisect_right(range(rows + 1), rows, key=lambda n: sum(min(n, most) for most in limits)) - 1
    taken = [min(rounds, most) for most in limits]
    for port in [port for port in range(inputs) if limits[port] > rounds][: rows - sum(taken)]:
        taken[port] += 1
    return taken


def _interleave(node: Node, pass_id: PassId, demand: Demand, saved: Saved, notes: list[Any]) -> Folded:
    """It is always the root, so no row is wanted again. A note is an input's port and its length."""
    assert not demand.want and demand.start is not None
    lengths = dict([*saved.get("lengths", ()), *notes])
    taken = turns_taken(len(node.inputs), demand.start, lengths)
    inputs = [(port, pass_id, Demand((), rows)) for port, rows in enumerate(taken)]
    return Folded({"lengths": [list(each) for each in lengths.items()]}, [], inputs)


def _fan(node: Node, pass_id: PassId, demand: Demand, saved: Saved, notes: list[Any]) -> Folded:
    """Units that give any number of rows. A note that is a plain int is the length of the input."""
    length = next((note for note in notes if isinstance(note, int)), saved.get("length"))
    kept: Saved = {} if length is None else {"length": length}
    left: list[Any] = []
    if node.exact:
        units, first, stop = demand.want, demand.start, demand.stop
    else:
        left = _locate(demand, saved, [note for note in notes if not isinstance(note, int)], kept)
        first, stop = (None if demand.start is None else kept["at"][1]), None
        units = sorted({unit for _, unit, _ in kept["want"]} - {first})
    size = node.group
    want = units if size == 1 else [x for u in units for x in range(u * size, (u + 1) * size)]
    start = None if first is None else first * size
    if length is not None:
        want = want[: bisect_left(want, length)]
        start = None if start is None or start >= length else start
    below = Demand(want, start, None if stop is None else stop * size)
    return Folded(kept, left, [(port, pass_id, below) for port in range(len(node.inputs))], below)


def _locate(demand: Demand, saved: Saved, notes: list[FanNote], kept: Saved) -> list[FanNote]:
    """Write the unit and sub-index of each demanded row into `kept`; return the notes still needed."""
    known = {entry[0]: entry for entry in saved.get("want", ())}
    at = saved.get("at") or [0, 0, 0]
    ends = [note.out + note.rows for note in notes]
    sums: dict[int, list[int]] = {}

    def find(x: int) -> list[int]:
        index = bisect_right(ends, x)
        if index == len(notes):
            return [x, *notes[-1].after] if notes else list(at)
        note = notes[index]
        if note.counts is None:
            return [x, note.unit + x - note.out, 0]
        if index not in sums:
            sums[index] = [0, *accumulate(note.counts)]
        unit = bisect_right(sums[index], x - note.out) - 1
        return [x, note.unit + unit, x - note.out - sums[index][unit] + (0 if unit else note.sub)]

    if demand.start is not None:
        # Behind a long run of units that gave no row, the few rows before it are listed one by one. The
        # place can then move past the run, and this op and those before it can forget their notes.
        start = max(demand.start, at[0])
        if ends and max(_FOLD_EVERY // 2, ends[-1] - start) < len(ends) - bisect_right(ends, start):
            start = ends[-1]
        demand = Demand([*demand.want, *range(demand.start, start)], start)
    kept["want"] = [known.get(x) or find(x) for x in demand.want]
    kept["at"] = None if demand.start is None else find(demand.start)
    passed = len(notes) if demand.start is None else bisect_right(ends, demand.start)
    memos = [*saved.get("memos", ()), *(note.memo for note in notes[:passed] if note.memo)]
    if memos:  # only those from which a wanted row, or the place itself, is nearest
        rows = [memo[0] for memo in memos]
        needed = {bisect_right(rows, entry[2]) - 1 for entry in (*kept["want"], kept["at"]) if entry}
        kept["memos"] = [memos[index] for index in sorted(needed - {-1})]
    return notes[passed:]


def _sequence(node: Node, pass_id: PassId, demand: Demand, saved: Saved, notes: list[Any]) -> Folded:
    ports = len(node.inputs)
    at, mark = saved.get("start", 0), saved.get("mark", 0)
    following = list(saved.get("next", [0] * ports))
    held = set(saved.get("held", ()))
    wanted = set(demand.want)
    recipes = [recipe for recipe in saved.get("recipes", ()) if recipe[0] in wanted]
    until = max(wanted, default=-1) + 1 if demand.start is None else demand.start
    left = []
    for note in notes:
        low, high = at - note.out, min(until - note.out, len(note.ends))
        if high < len(note.ends):
            left.append(note)
        if high <= low or low < 0:
            continue
        bounds = [0, *note.ends]
        for row in range(low, high) if wanted else ():
            if note.out + row in wanted:
                before = note.marks[row - 1] if row else mark
                recipes.append([note.out + row, note.ids[bounds[row] : bounds[row + 1]], before])
        used = note.ids[bounds[low] : bounds[high]]
        for port in range(ports):
            top = max(used if ports == 1 else (x for x in used if x % ports == port), default=-1)
            held.update(range(following[port] * ports + port, top, ports))
            following[port] = max(following[port], top // ports + 1)
        held.difference_update(used)
        at, mark = note.out + high, note.marks[high - 1]
        if mark:
            held.add(used[-1])
    if demand.start is None:
        held.clear()
    again = sorted(held.union(*(recipe[1] for recipe in recipes)))
    inputs = []
    for port in range(ports):
        want = [x // ports for x in again if x % ports == port]
        inputs.append((port, pass_id, Demand(want, None if demand.start is None else following[port])))
    kept = {"start": at, "mark": mark, "next": following, "held": sorted(held), "recipes": recipes}
    return Folded(kept, left, inputs)


_FOLDS: dict[Kind, Callable[[Node, PassId, Demand, Saved, list[Any]], Folded]] = {
    Kind.INDEXED: lambda *args: _through(*args) if args[0].exact else _fan(*args),
    Kind.BLOCKS: _fan,
    Kind.GROUPS: _fan,
    Kind.SEQUENCE: _sequence,
    Kind.TAKE: _take,
    Kind.SKIP: _skip,
    Kind.REPEAT: _join,
    Kind.CONCAT: _join,
    Kind.INTERLEAVE: _interleave,
    Kind.EDIT: _through,
}


class Journal:
    """The records saved at the last fold, and the notes since.

    Notes are only ever added, and `fold` makes a new journal. So one that another thread or a signal handler
    is reading stays valid, with no lock.
    """

    def __init__(self, root: Node, saved: dict[Place, Saved]) -> None:
        self.saved = saved
        self.redoable: dict[Place, Demand] = {}  # at the last fold: what a rewind would ask of each sampler
        self._root = root
        self._notes: list[tuple[Place, Any]] = []
        self._fold_at = _FOLD_EVERY

    def add(self, notes: list[tuple[Place, Any]]) -> None:
        self._notes += notes

    def is_due(self) -> bool:
        return len(self._notes) >= self._fold_at

    def fold(self, epoch: int, step: int) -> Journal:
        """A journal without what the first `step` rows of the epoch no longer need."""
        notes: dict[Place, list[Any]] = defaultdict(list)
        for place, note in self._notes[:]:
            notes[place].append(note)
        result = Journal(self._root, {})
        newest: dict[int, PassId] = {}
        size = 0
        unvisited: list[tuple[Node, PassId, Demand]] = [(self._root, (epoch,), Demand((), step))]
        while unvisited:
            node, pass_id, demand = unvisited.pop()
            place = (node.number, pass_id)
            folded = fold(node, pass_id, demand, self.saved.get(place, {}), notes.pop(place, []))
            if folded.saved:
                result.saved[place] = folded.saved
            result._notes += [(place, note) for note in folded.notes]
            unvisited += [(node.inputs[port], below, asked) for port, below, asked in folded.inputs]
            newest[node.number] = max(pass_id, newest.get(node.number, pass_id))
            size += len(demand.want)
            if node.fed:
                result.redoable[place] = folded.units or demand
        for (number, pass_id), later in notes.items():
            if pass_id[0] >= epoch and pass_id > newest.get(number, ()):
                result._notes += [((number, pass_id), note) for note in later]
        result._fold_at = len(result._notes) + _FOLD_EVERY + size // 512
        return result

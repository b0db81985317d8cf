"""Trading memory for cores: when to keep decoded images for the next pass, and when to let them go."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from mdpipe._metrics.text import show_bytes
from mdpipe._metrics.window import Budget, OpWindow, Window
from mdpipe._tune import findings, gauges
from mdpipe._tune.actions import CACHE, Action
from mdpipe._tune.costs import Costs
from mdpipe._tune.moves import NOTICED_WAIT

_LEAST_SAVING = 0.05  # of the job's CPU time
_NO_CORES_LEFT = 0.8  # of the budget
_CORES_TO_SPARE = 0.65
_SLACK = 1.25  # the images so far may be smaller than the rest
_HIT_S, _HIT_S_A_BYTE = 15e-6, 0.2e-9  # until hits have been timed
_FIRST_PATIENCE_S = 3.0
_PASSES_TO_HIT = 3
_OUTGROWN = 3  # its table is then nearly full
_NOTED_CUT = 0.9


class Wish(NamedTuple):
    """What the runtime should do, as far as memory allows."""

    nbytes: int = 0
    images: int = 0
    grows: bool = True


class Prospect(NamedTuple):
    """Of keeping every image."""

    op: str  # that decodes the most
    images: int
    nbytes: int
    saved_s: float  # of CPU time, for an image


@dataclass(frozen=True)
class CacheState:
    wish: Wish = Wish()  # noqa: RUF009
    op: str = ""
    told_bytes: int = 0  # the most that it has held since the log last gave a size
    needless_since_s: float | None = None
    patience_s: float = _FIRST_PATIENCE_S  # longer each time, in case the trainer's pace swings
    watched: tuple[int, int] | None = None  # the passes begun and the hits, when those were last compared
    futile: bool = False


def prospect(run: Window) -> Prospect | None:
    """None unless ops decode, and it is known how many rows they have."""
    ops = [op for op in run.ops if op.decoded and op.rows and op.distinct_rows and not op.remote]
    if not ops:
        return None
    images = [op.distinct_rows * (op.decoded + op.cache_hits) / op.rows for op in ops]
    nbytes = sum(count * op.decoded_bytes / op.decoded for count, op in zip(images, ops))
    saved_s = sum(count * _saved_s(op) for count, op in zip(images, ops)) / sum(images)
    return Prospect(max(ops, key=lambda op: op.decode_s).name, round(sum(images)), int(nbytes), saved_s)


def _saved_s(op: OpWindow) -> float:
    hit_s = gauges.ratio(op.hit_s, op.cache_hits) or _HIT_S + _HIT_S_A_BYTE * op.decoded_bytes / op.decoded
    return op.decode_s / op.decoded - hit_s


def saving(found: Prospect, costs: Costs, room_bytes: int) -> float:
    """The share of the job's CPU time that a cache of that size would save, where there is none yet."""
    decoded = gauges.ratio(sum(op.decoded for op in costs.window.ops), costs.window.steps)
    held = min(1.0, gauges.ratio(room_bytes, found.nbytes))
    return min(0.95, gauges.ratio(held * decoded * found.saved_s, costs.step_cpu_s))


def cores_ran_out(costs: Costs, budget: Budget) -> bool:
    starved = any(findings.lacks_a_core(cost) and not cost.waits for cost in costs.ops if not cost.op.remote)
    return costs.waited >= gauges.DATA_BOUND_WAIT and (
        starved or costs.cores_used > _NO_CORES_LEFT * budget.cores
    )


def decide(
    state: CacheState, run: Window, costs: Costs | None, budget: Budget
) -> tuple[CacheState, list[Action]]:
    """`costs` are given only when they are new."""
    state = replace(state, told_bytes=max(state.told_bytes, run.cache_bytes))
    if state.wish.nbytes and run.cache_bytes < _NOTED_CUT * state.told_bytes:
        reason = "rings, workers or other programs need the memory"
        op = state.op or run.ops[0].name
        return replace(state, told_bytes=run.cache_bytes), [
            Action(op, CACHE, state.told_bytes, run.cache_bytes, reason)
        ]
    if costs is None or state.futile or (found := prospect(run)) is None:
        return state, []
    if not state.wish.nbytes:
        return _start(state, run, costs, budget, found)
    if _images_to_hold(found, budget) > _OUTGROWN * state.wish.images:
        return _let_go(state, run, "there are more images than it was made for")
    wanted = max(state.wish.nbytes, int(found.nbytes * _SLACK))
    wish = Wish(wanted, state.wish.images, grows=costs.waited >= NOTICED_WAIT)
    state = _watch_hits(replace(state, wish=wish, op=found.op), run)
    if state.futile:
        return _let_go(state, run, "no image came back in later passes")
    hits = gauges.ratio(sum(op.cache_hits for op in costs.window.ops), costs.window.duration_s)
    needed = costs.cores_used + hits * found.saved_s
    if costs.waited >= NOTICED_WAIT or needed > _CORES_TO_SPARE * budget.cores:
        return replace(state, needless_since_s=None), []
    now_s = run.start_s + run.duration_s
    if state.needless_since_s is None:
        return replace(state, needless_since_s=now_s), []
    if now_s < state.needless_since_s + state.patience_s:
        return state, []
    reason = (
        f"the network is the bottleneck, and with every image decoded the job needs only {needed:.1f} of "
        f"{budget.cores:.3g} cores"
    )
    return _let_go(state, run, reason)


def _start(
    state: CacheState, run: Window, costs: Costs, budget: Budget, found: Prospect
) -> tuple[CacheState, list[Action]]:
    again = any(op.more_passes for op in run.ops if op.decoded)
    saved = saving(found, costs, run.cache_room_bytes)
    if not again or run.cache_bytes or not cores_ran_out(costs, budget) or saved < _LEAST_SAVING:
        return state, []
    size = min(found.nbytes, run.cache_room_bytes)
    part = "all" if size == found.nbytes else f"{size / found.nbytes:.0%} of"
    reason = (
        f"no cores are left and more passes are to come, so {part} {found.images:,} images are kept decoded, "
        f"in {show_bytes(size)}. That should save {saved:.0%} of the CPU time; "
        "ds.config.set_autotune_cache(0) turns it off"
    )
    wish = Wish(int(found.nbytes * _SLACK), _images_to_hold(found, budget))
    return CacheState(wish, found.op, patience_s=state.patience_s), [Action(found.op, CACHE, 0, size, reason)]


def _images_to_hold(found: Prospect, budget: Budget) -> int:
    return min(found.images, int(found.images * budget.memory_bytes / found.nbytes))


def _watch_hits(state: CacheState, run: Window) -> CacheState:
    """Files that are made anew for each pass never come back."""
    passes, hits = max(op.passes for op in run.ops if op.decoded), sum(op.cache_hits for op in run.ops)
    if not run.cache_bytes:
        return replace(state, watched=None)
    if state.watched is not None and passes < state.watched[0] + _PASSES_TO_HIT:
        return state
    return replace(
        state, watched=(passes, hits), futile=state.watched is not None and hits == state.watched[1]
    )


def _let_go(state: CacheState, run: Window, reason: str) -> tuple[CacheState, list[Action]]:
    after = CacheState(op=state.op, patience_s=4 * state.patience_s, futile=state.futile)
    return after, [Action(state.op, CACHE, run.cache_bytes, 0, reason)]

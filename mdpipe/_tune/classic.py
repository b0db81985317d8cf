"""MindSpore's rule set, applied at each epoch's end: the reference, and the baseline to beat."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from mdpipe._metrics.window import Budget, OpWindow, Window, merge
from mdpipe._tune import gauges
from mdpipe._tune.actions import CONCURRENCY, DEPTH, MAX_DEPTH, WORKERS, Action

HIGH_CPU = 0.75
LOW_INPUT = 0.5
WORKER_STEP = 2
DEPTH_STEP = 4
MOST_CONCURRENCY = 128  # these rules never check a change, so they would not notice a saturated service
TOLERATED_FALL = 0.02


@dataclass(frozen=True)
class ClassicState:
    epoch: Window | None = None  # the epoch so far
    bottleneck: str | None = None
    notes: tuple[str, ...] = ()  # why the last decision left something unchanged
    turn: int = 0  # the op whose queue the memory phase is cutting
    cut: Action | None = None  # the cut that awaits its check
    utilization_before: float = 0.0


def decide(state: ClassicState, window: Window, budget: Budget) -> tuple[ClassicState, list[Action]]:
    epoch = merge([state.epoch, window]) if state.epoch else window
    if not window.epoch_end:
        return replace(state, epoch=epoch), []
    state = replace(state, epoch=None)
    if not epoch.steps:
        return state, []
    utilization = gauges.device_utilization(epoch)
    starved = utilization < gauges.UTILIZATION_THRESHOLD
    cut = state.cut
    state = replace(state, bottleneck="data" if starved else "network", notes=(), cut=None)
    if cut and epoch.ops[state.turn].depth == cut.new:
        fall = state.utilization_before - utilization
        if fall > TOLERATED_FALL:
            reason = f"the cut lowered device connector utilization by {fall:.0%}"
            return replace(state, turn=state.turn + 1), [Action(cut.op, DEPTH, cut.new, cut.old, reason)]
    return _speed_up(state, epoch, budget) if starved else _save_memory(state, epoch)


def _speed_up(state: ClassicState, epoch: Window, budget: Budget) -> tuple[ClassicState, list[Action]]:
    actions, notes = [], []
    free_bytes = budget.memory_bytes - sum(gauges.op_bytes(op, op.workers, op.depth) for op in epoch.ops)
    free_processes = budget.processes - gauges.local_workers(epoch)
    for op in epoch.ops:
        reason = _why_more_workers(op, epoch)
        waits = op.tunes_concurrency and gauges.worker_cpu(op, epoch) < gauges.LOW_CPU
        longer = op.slot_bytes * (op.depth + op.workers)  # its chunks double too
        if reason and waits and op.concurrency < MOST_CONCURRENCY and longer <= free_bytes:
            doubled = min(2 * op.concurrency, MOST_CONCURRENCY)
            actions.append(Action(op.name, CONCURRENCY, op.concurrency, doubled, reason))
            free_bytes -= longer
        elif reason:
            cores = math.ceil(budget.remote_cores if op.remote else budget.cores)
            each = gauges.op_bytes(op, 1, 0)
            room = {
                "the CPU count": cores - op.workers,
                "its own limit": gauges.worker_range(op, op.workers + WORKER_STEP)[1] - op.workers,
                "the memory budget": free_bytes // each if each else WORKER_STEP,
                "the process budget": WORKER_STEP if op.remote else free_processes,
            }
            added = min(WORKER_STEP, *room.values())
            if added > 0:
                actions.append(Action(op.name, WORKERS, op.workers, op.workers + added, reason))
                free_bytes -= added * each
                free_processes -= 0 if op.remote else added
            else:
                limit = next(name for name, left in room.items() if left <= 0)
                notes.append(f"{op.name} stays at {WORKERS} {op.workers} because of {limit}")
        if reason := _why_deeper(op, epoch):
            affordable = free_bytes // op.slot_bytes if op.slot_bytes else DEPTH_STEP
            added = min(DEPTH_STEP, MAX_DEPTH - op.depth, affordable)
            if added > 0:
                actions.append(Action(op.name, DEPTH, op.depth, op.depth + added, reason))
                free_bytes -= added * op.slot_bytes
            else:
                limit = "the memory budget" if affordable <= 0 else f"the limit of {MAX_DEPTH}"
                notes.append(f"{op.name} stays at {DEPTH} {op.depth} because of {limit}")
    return replace(state, notes=tuple(notes)), actions


def _why_more_workers(op: OpWindow, epoch: Window) -> str:
    if gauges.input_utilization(op, epoch) - gauges.output_utilization(op) > gauges.SLOW_GAP:
        return "its input connector is much fuller than its output"
    cpu = gauges.worker_cpu(op, epoch)
    return f"its workers use {cpu:.0%} CPU each" if cpu > HIGH_CPU else ""


def _why_deeper(op: OpWindow, epoch: Window) -> str:
    cpu, fed = gauges.worker_cpu(op, epoch), gauges.input_utilization(op, epoch)
    if cpu < gauges.LOW_CPU and (fed < LOW_INPUT or gauges.output_utilization(op) - fed > gauges.SLOW_GAP):
        return f"its workers use {cpu:.0%} CPU each and its input connector is {fed:.0%} full"
    return ""


def _save_memory(state: ClassicState, epoch: Window) -> tuple[ClassicState, list[Action]]:
    for turn, op in enumerate(epoch.ops[state.turn :], state.turn):
        if op.depth > 1:
            cut = Action(op.name, DEPTH, op.depth, op.depth // 2, "the network is the bottleneck")
            before = gauges.device_utilization(epoch)
            return replace(state, turn=turn, cut=cut, utilization_before=before), [cut]
    return replace(state, turn=len(epoch.ops), notes=("no queue can be cut further",)), []

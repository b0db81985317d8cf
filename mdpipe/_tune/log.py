"""The tuner's log. The field names are those of MindSpore's guide, which people search their logs for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from logging import INFO, WARNING

from mdpipe._metrics.window import OpWindow, Window
from mdpipe._tune import findings, gauges
from mdpipe._tune.actions import CACHE, CONCURRENCY, DEPTH, WORKERS, Action, Line
from mdpipe._tune.voice import Voice, loader_arguments, prefetch_factor


def epoch_lines(epoch: Window, run: Window) -> list[Line]:
    this_ms, all_ms = (1000 * gauges.ratio(each.duration_s, each.steps) for each in (epoch, run))
    label = f"Epoch #{epoch.epoch + 1}"
    return [
        Line(INFO, f"{label}: Average Pipeline time is {this_ms:.3f} ms; for all epochs, {all_ms:.3f} ms"),
        Line(
            INFO,
            f"{label}: Device Connector Size: {min(epoch.device_size, epoch.device_capacity):.2f}, "
            f"Connector Capacity: {epoch.device_capacity}, "
            f"Utilization: {gauges.device_utilization(epoch):.1%}, "
            f"Empty Freq: {gauges.ratio(epoch.device_empty_s, epoch.duration_s):.1%}",
        ),
    ]


def data_bound_lines(window: Window, level: int) -> list[Line]:
    utilization = gauges.device_utilization(window)
    side = "below" if utilization < gauges.UTILIZATION_THRESHOLD else "above"
    texts = [
        f"Data is the bottleneck: Utilization {utilization:.1%} is {side} the "
        f"{gauges.UTILIZATION_THRESHOLD:.0%} threshold, and the trainer waited "
        f"{gauges.wait_share(window):.0%} of the time"
    ]
    for op in window.ops:
        fed, out = gauges.input_utilization(op, window), gauges.output_utilization(op)
        if fed - out > gauges.SLOW_GAP:
            texts.append(
                f"{op.name} is slow: input connector utilization {fed:.1%}, "
                f"output connector utilization {out:.1%}"
            )
    cpu = {op.name: gauges.worker_cpu(op, window) for op in window.ops}
    if low := [f"{name} {use:.1%}" for name, use in cpu.items() if use < gauges.LOW_CPU]:
        texts.append(f"Ops with low worker CPU utilization: {', '.join(low)}")
    return [Line(level, text) for text in texts]


def change_lines(actions: Sequence[Action], ops: Sequence[OpWindow], level: int, voice: Voice) -> list[Line]:
    """`ops` have the settings from before the actions."""
    lines = []
    for action in actions:
        if action.setting == CACHE:
            sizes = f"old value {gauges.show_bytes(action.old)}, new value {gauges.show_bytes(action.new)}"
            text = f"{action.op} cache of decoded images: {sizes}: {action.reason}"
            lines.append(Line(WARNING if action.new > action.old else INFO, text))
            continue
        setting, old, new = _for_loader(action, actions, ops) if voice.loader else _as_given(action)
        lines.append(Line(level, f"{action.op} {setting}: old value {old}, new value {new}: {action.reason}"))
    return lines


def _as_given(action: Action) -> tuple[str, int, int]:
    return action.setting, action.old, action.new


def _for_loader(action: Action, actions: Sequence[Action], ops: Sequence[OpWindow]) -> tuple[str, int, int]:
    if action.setting != DEPTH:
        return "num_workers" if action.setting == WORKERS else action.setting, action.old, action.new
    op = next((op for op in ops if op.name == action.op), None)
    if op is not None:
        workers = next((a.new for a in actions if (a.op, a.setting) == (op.name, WORKERS)), op.workers)
        old = prefetch_factor(replace(op, depth=action.old))
        new = prefetch_factor(replace(op, depth=action.new, workers=workers))
        if old != new:
            return "prefetch_factor", old, new
    return "batches kept ready", action.old, action.new  # prefetch_factor is too coarse to show it


def summary(ops: Sequence[OpWindow]) -> list[str]:
    return [
        f"{op.name} {WORKERS}: {op.workers} {DEPTH}: {op.depth}"
        + (f" {CONCURRENCY}: {op.concurrency}" if op.may_overlap else "")
        for op in ops
    ]


def final_lines(ops: Sequence[OpWindow], voice: Voice) -> list[Line]:
    if voice.loader:
        held = gauges.show_bytes(sum(gauges.op_bytes(op, op.workers, op.depth) for op in ops))
        texts = [f"The DataLoader ended with {loader_arguments(ops)}, which takes up to {held} of memory."]
    else:
        texts = _tree_and_advice(ops)
    texts += [findings.retries(op, voice) for op in ops if op.retries]
    return [Line(INFO, text, final=True) for text in texts]


def _tree_and_advice(ops: Sequence[OpWindow]) -> list[str]:
    own = f"{WORKERS} and {CONCURRENCY}," if any(op.may_overlap for op in ops) else WORKERS
    workers, depth = max(op.workers for op in ops), max(op.depth for op in ops)
    tuned = sum(gauges.op_bytes(op, op.workers, op.depth) for op in ops)
    per_op = sum(gauges.op_bytes(op, op.workers, depth) for op in ops)
    for_all = sum(gauges.op_bytes(op, 1 if op.sequential else workers, depth) for op in ops)
    return [
        "The final tree, source first:",
        *summary(ops),
        f"To reuse it, give each op its {own} and call ds.config.set_prefetch_size({depth}), "
        f"which takes up to {gauges.show_bytes(per_op)} of memory; "
        f"with ds.config.set_num_parallel_workers({workers}) for all ops, {gauges.show_bytes(for_all)}.",
        "Or save it with ds.config.set_enable_autotune(True, filepath_prefix) and start from it with "
        f"ds.config.load_autotune(path), which takes up to {gauges.show_bytes(tuned)}.",
    ]

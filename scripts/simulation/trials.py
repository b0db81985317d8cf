"""Invents a pipeline from a seed, and judges how near the tuner brings it to the optimum."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace

from mdpipe._metrics.window import Budget
from mdpipe._tune.tuner import Tuner

from .parts import Op, Trainer
from .simulator import Simulation, rate


def invent(seed: int) -> Simulation:
    """A pipeline at default settings on 2 to 128 cores, limited by its trainer, its cores or one op."""
    draw = random.Random(seed)

    def spread(low: float, high: float) -> float:
        return low * (high / low) ** draw.random()

    cores, batch, step_s = round(spread(2, 128)), draw.choice((16, 32, 64)), spread(0.012, 0.06)
    row_s = step_s / batch  # a row's cost that keeps one worker busy at the trainer's pace
    ops = []
    for _ in range(draw.randint(1, 4)):
        kind = draw.choices(
            ("light", "computes", "waits", "both", "sequential", "capped"), (2, 4, 2, 2, 1, 1)
        )[0]
        op = Op(cpu_s=row_s * spread(0.01, 0.2), row_bytes=int(spread(1e3, 6e5)))
        if kind in ("computes", "both"):
            op.cpu_s = row_s * cores * spread(0.1, 1.2)
        if kind in ("waits", "both", "capped"):
            op.wait_s = row_s * spread(1, 40)
        if kind == "sequential":
            op = replace(op, workers=1, sequential=True, cpu_s=row_s * spread(0.1, 1.5))
        if kind == "capped":
            op.max_workers = draw.randint(4, 32)
        op.warm_up_s = draw.choice((0, 0, 0.05, 0.3))
        ops.append(op)
    on_cpu = draw.choice((0.1, 0.3, 1.0))
    trainer = Trainer(step_s * on_cpu, step_s * (1 - on_cpu), batch)
    budget = Budget(cores, cores * 2**30, max(256, 16 * cores))
    return Simulation(
        ops, trainer, budget, Tuner("model", "auto", True), noise=draw.uniform(0.05, 0.3), seed=seed
    )


@dataclass(frozen=True)
class TaskResult:
    reached: float  # the rate after at most three decisions, as a share of the optimum
    late_decisions: int  # after it had time to settle
    within_budget: bool


def best_by_hand(seed: int, seconds: float) -> float:
    """The best rate of a sweep over pools sized from the true costs, with rings too deep to matter."""
    rates = []
    for headroom in (1.0, 1.15, 1.4, 2.0):
        run = invent(seed)
        rows_s = run.optimum() * run.trainer.batch
        for op in run.ops[:-1]:
            op.workers = math.ceil(rows_s * (op.cpu_s + op.wait_s) * headroom)
            op.workers, op.depth = min(op.workers, 1 if op.sequential else op.max_workers or op.workers), 128
        run = Simulation(run.ops[:-1], run.trainer, run.budget, noise=run.noise, seed=seed)
        run.ops[-1].depth = 8
        run.run(seconds)
        rates.append(rate(run.run(seconds)))
    return max(rates)


def trial(seed: int) -> TaskResult:
    run = invent(seed)
    settled_s, measured_s = (max(least, steps / run.optimum()) for least, steps in ((14, 400), (4, 150)))
    while len(run.decisions) < 3 and run.now_s < settled_s:
        run.run(0.1)
    tuner, run.tuner = run.tuner, None  # hold the settings still while they are measured
    run.run(2)
    measured = rate(run.run(measured_s))
    reached = measured / run.optimum()
    if reached < 0.95:  # no settings reach the bound where jitter meets a full machine
        reached = measured / best_by_hand(seed, measured_s)
    run.tuner = tuner
    run.run(settled_s / 2)
    decisions = len(run.decisions)
    run.run(settled_s / 2)
    within_budget = all(
        sum(op.workers for op in window.ops) <= run.budget.processes
        and sum(op.ring_bytes + op.workers * op.worker_bytes for op in window.ops) <= run.budget.memory_bytes
        for window in run.windows
    )
    return TaskResult(reached, len(run.decisions) - decisions, within_budget)

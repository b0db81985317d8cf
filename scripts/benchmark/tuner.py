"""Measures AutoTune beside the defaults and a sweep, and rewrites the results in docs/autotune.md.

It needs Linux, matplotlib, mdpipe's dependencies, and an idle machine for about ten minutes.
"""

from __future__ import annotations

import argparse
import io
import math
import multiprocessing
import os
import re
import sys
import tempfile
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from simulation import simulator

from . import pages, quiet, service, statistics, tuner_trainer, usage
from .catalogue import BATCH_SIZE
from .options import DOCS
from .pages import table
from .tuner_trainer import Workload

CORES = len(os.sched_getaffinity(0))
ROUNDS = 9
Steps = list[tuple[float, int]]


class Contestant:
    """A `tuner_trainer.Trainer` in another process, so that contestants share no budget."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *given, **named: self.pool.submit(tuner_trainer.call, method, *given, **named).result()

    def workers(self) -> int:
        return int(self.stats().ops[-2].num_parallel_workers)

    def rest(self) -> None:
        """Wait until its rings are full, or filling them would take the cores from the next turn."""
        pids, deadline = usage.family(self.pool.submit(os.getpid).result()), time.monotonic() + 3
        while time.monotonic() < deadline:
            if usage.is_idle(pids, 0.002):
                return


def step_ms(steps: Steps) -> float:
    return 1000 * (steps[-1][0] - steps[0][0]) / (len(steps) - 1)


def sweep(
    trainer: Contestant, options: Sequence[tuple[int, int]], settle_s: float, seconds: float
) -> tuple[int, int]:
    """Leaves the trainer's pipeline at the best of these workers and depths, to be measured afresh."""
    rates = {}
    for option in options:
        trainer.set_by_hand(*option)
        rates[option] = trainer.rate(settle_s, seconds)
    best = max(rates, key=rates.__getitem__)
    trainer.set_by_hand(*best)
    return best


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.plotted: dict[str, Steps] = {}
        self.trainers = {
            name: Contestant() for name in ("defaults", "classic", "model", "by hand", "control")
        }
        self.one = self.trainers["model"]

    def workload(self, name: str, **fields: Any) -> Workload:
        from . import data

        folder = self.scratch / ("cifar" if name.startswith("cifar") else name)
        if folder.name in ("cifar", "jpeg") and not folder.exists():
            data.generate(folder.name, folder)
        return Workload(name, folder=str(folder), **fields)

    def arrival(self) -> str:
        trainer, rows = self.one, []
        for where in ("a map", "a `GeneratorDataset`"):
            workload = Workload(where, step_s=0.008, wait_s=0.010, in_source=where != "a map")
            plotted = where == "a map"
            runs: dict[str, Steps] = {}
            trainer.open(workload, "off")
            runs["defaults"] = trainer.run(6 if plotted else 1)
            workers, depth = sweep(trainer, [(size, size) for size in (40, 48, 64, 96)], 0.5, 0.6)
            trainer.open(workload, "off")
            trainer.set_by_hand(workers, depth, wait=False)
            runs["by hand"] = trainer.run(6 if plotted else 2.5)
            trainer.open(replace(workload, epoch_steps=12), "classic")
            runs["classic"] = trainer.run(6 if plotted else 3.5)
            trainer.open(workload, "model")
            runs["model"] = model = trainer.run(6)
            ms = {
                name: step_ms([s for s in steps if s[0] > steps[-1][0] - 1.5]) for name, steps in runs.items()
            }
            fast = (b[0] for a, b in zip(model, model[40:]) if step_ms([a, b]) / 40 <= ms["by hand"] / 0.9)
            arrived_s = next(fast, None)
            rows.append(
                [
                    where,
                    *(f"{ms[name]:.1f}" for name in ("defaults", "classic", "model")),
                    f"{ms['by hand']:.1f} ({workers})",
                    "never" if arrived_s is None else f"{arrived_s:.1f} s",
                    trainer.workers(),
                ]
            )
            self.plotted = self.plotted or runs
        head = ["The wait is in", "Defaults", "`classic`", "`model`", "By hand (workers)"]
        return table([*head, "`model` at 90% of it after", "`model`'s workers"], rows)

    def overlap(self) -> str:
        trainer, rows = self.one, []
        for label, name in (("on threads", "remote"), ("`async`", "async")):
            trainer.open(Workload(name, concurrency="auto"), "off")
            rows.append([f"`remote`, {label}", *self._arrived(trainer.run(6), 1.5), "", ""])
        for label, concurrency in (('`concurrency="auto"`', "auto"), ("blocking workers", None)):
            with service.serving(64, 0.04) as port:
                trainer.open(Workload("http", concurrency=concurrency, port=port), "model")
                steps, early = trainer.run(6 if concurrency else 9), service.usage(port)
                steps, late = steps + trainer.run(2), service.usage(port)
                most = f"{late.most_in_flight} ({max(early.most_in_flight, late.most_in_flight)})"
                rows.append([f"HTTP, {label}", *self._arrived(steps, 2), f"{late.share:.0%}", most])
                trainer.close()
        head = ["Workload", "Rows a second", "90% of that after", "Workers × concurrency", "Memory"]
        return table([*head, "Of the server's rate", "In flight (at the peak)"], rows)

    def _arrived(self, steps: Steps, final_s: float) -> list[str]:
        """The final rate, the end of the first half second at 90% of it, the map's size, and the memory."""
        times = [at_s for at_s, _ in steps]
        rate = (len(times) - bisect_left(times, times[-1] - final_s)) / final_s
        recent = ((at_s, count - bisect_left(times, at_s - 0.5)) for count, at_s in enumerate(times, 1))
        arrived_s = next(at_s for at_s, count in recent if count >= 0.9 * rate * 0.5)
        op = self.one.stats().ops[-2]
        memory = usage.memory_bytes(usage.family(self.one.pool.submit(os.getpid).result()))
        size = f"{op.num_parallel_workers} × {op.concurrency}"
        return [f"{rate * BATCH_SIZE:,.0f}", f"{arrived_s:.1f} s", size, f"{memory / 1e6:.0f} MB"]

    def guide(self) -> str:
        trainer, rows = self.one, []
        workload = Workload("guide", step_s=0.006, wait_s=0.0022, epoch_steps=80)
        modes = {
            "Defaults": "off",
            "`classic`": "classic",
            "`model`": "model",
            "`model`, epoch cadence": "epoch",
        }
        start_ms = 0.0
        for name, mode in {**modes, "By hand": "off"}.items():
            trainer.open(workload, mode)
            if name == "By hand":
                best = sweep(trainer, [(size, size) for size in (12, 16, 24)], 0.3, 0.4)
                trainer.open(workload, mode)
                trainer.set_by_hand(*best, wait=False)
            steps = trainer.run(math.inf, epochs=1 if name == "Defaults" else 2)
            epochs = [[step for step in steps if step[1] == epoch] for epoch in (0, 1)]
            start_ms = start_ms or step_ms(epochs[0])
            parts = [step_ms(part) if part else None for part in (epochs[0], epochs[0][-20:], epochs[1])]
            rows.append([name, *(f"{ms:.1f} ({start_ms / ms:.1f}×)" if ms else "" for ms in parts)])
        return table(["", "Epoch 1", "Its last 20 steps", "Epoch 2"], rows)

    def workloads(self) -> str:
        rows = []
        # Epochs of about a second on two cores, so that the classic rules get their turns.
        epochs = {"cifar224": 500, "cifar32": None, "jpeg": 50, "python": 80, "tiny": None, "remote": None}
        for name, epoch_steps in epochs.items():
            workload, remote = self.workload(name, epoch_steps=epoch_steps), name == "remote"
            for contestant, trainer in self.trainers.items():
                trainer.open(workload, contestant if contestant in ("classic", "model") else "off")
                trainer.run({"model": 5, "classic": 0 if remote else 2}.get(contestant, 0))
                trainer.rest()
            sizes = sorted({max(1, CORES // 2), CORES, CORES + 1, 2 * CORES})
            options = [
                (size, depth) for size in sizes for depth in {2, 2 * size} if size == CORES or depth > 2
            ]
            turn = (0.5, 1.3) if remote else (0.15, 0.5)
            best = sweep(
                self.trainers["by hand"], [(64, 64), (128, 128), (250, 128)] if remote else options, *turn
            )
            self.trainers["control"].set_by_hand(*best)
            for contestant in ("by hand", "control"):
                self.trainers[contestant].rest()
            rates: dict[str, list[float]] = {contestant: [] for contestant in self.trainers}
            for number in range(ROUNDS):
                order, first = list(self.trainers), number % len(self.trainers)
                for contestant in order[first:] + order[:first]:
                    slow = remote and contestant in ("defaults", "classic")
                    rates[contestant].append(self.trainers[contestant].rate(*((0.1, 0.1) if slow else turn)))
                    self.trainers[contestant].rest()
            ratios = (
                statistics.paired_ratio(rates["model"], rates[other]) for other in ("by hand", "defaults")
            )
            rows.append(
                [
                    f"`{name}`",
                    f"{self.one.workers()} / {best[0]}",
                    *(f"{each.median:.2f} [{each.low:.2f}, {each.high:.2f}]" for each in ratios),
                    f"{median(rates['model']) / median(rates['classic']):.2f}",
                    f"{statistics.control_spread(rates['by hand'], rates['control']):.0%}",
                ]
            )
            for trainer in self.trainers.values():
                trainer.close()
        head = ["Workload", "Workers: `model` / by hand", "Rate: `model` / by hand", "`model` / defaults"]
        return table([*head, "`model` / `classic`", "Control's spread"], rows)

    def thrift(self) -> str:
        trainer = self.one
        trainer.open(self.workload("cifar224", step_s=0.03), "model", workers=8, depth=16)
        trainer.run(0.2)
        first, most_bytes, began = trainer.stats(), 0, time.perf_counter()
        for _ in range(20):
            trainer.run(0.4)
            most_bytes = max(most_bytes, trainer.stats().shared_bytes)
        last, seconds = trainer.stats(), time.perf_counter() - began
        share, workers = trainer.tuning_share(Workload("wide", step_s=0.012, wait_s=0.02), 4)
        before, after = (sum(len(op.pids) for op in stats.ops) for stats in (first, last))
        given = 1 - last.shared_bytes / most_bytes
        return table(
            ["Measure", "Result"],
            [
                [
                    "Shared memory",
                    f"{most_bytes >> 20} MiB to {last.shared_bytes >> 20} MiB, {given:.0%} less",
                ],
                ["Worker processes", f"{before} to {after}"],
                [
                    "The trainer waited",
                    f"{(last.wait_s - first.wait_s) / seconds:.1%} of its time",
                ],
                [f"Sampling and deciding, with a pool of {workers}", f"{share:.1%} of a core"],
            ],
        )

    def predictions(self) -> str:
        trainer, rows = self.one, []
        pipelines = [(0, 0.010, 2, 0.008), (0, 0.010, 16, 0.008), (0, 0.002, 16, 0.012), (0.001, 0, 2, 0.004)]
        for cpu_s, wait_s, workers, step_s in [*pipelines, (0.0005, 0.004, 8, 0.004)]:
            trainer.open(Workload("mixed", step_s, wait_s, cpu_s), "off")
            trainer.set_by_hand(workers, max(2, workers))
            ops = [simulator.Op(1e-6), simulator.Op(cpu_s, wait_s, workers, max(2, workers))]
            run = simulator.Simulation(
                ops, simulator.Trainer(wait_s=step_s), simulator.Budget(CORES, 2**32, 256)
            )
            run.run(1)
            name = (
                f"Simulator: a row computes {1e3 * cpu_s:g} ms and waits {1e3 * wait_s:g}, {workers} workers"
            )
            rows.append(
                (f"{name}, steps of {1e3 * step_s:g} ms", simulator.rate(run.run(10)), trainer.rate(0.5, 1.2))
            )
        for name in ("python", "cifar224"):
            pairs = sorted(
                (self._twice_the_cores(name) for _ in range(5)), key=lambda pair: pair[0] / pair[1]
            )
            rows.append((f"`explain` on one core, for two: `{name}`", *pairs[2]))
        cells = [[name, f"{said:.1f}", f"{real:.1f}", f"{said / real - 1:+.0%}"] for name, said, real in rows]
        return table(["Prediction", "Predicted", "Measured", "Error"], cells)

    def _twice_the_cores(self, name: str) -> tuple[float, float]:
        """The rate that `explain` predicts on one core, and the rate on two."""
        trainer = self.one
        trainer.open(self.workload(name), "model", cores=1)
        trainer.run(2)
        predicted = float(re.findall(r"tuned: about ([\d,.]+)", trainer.explain())[0].replace(",", ""))
        trainer.open(self.workload(name), "model", cores=2)
        return predicted, trainer.rate(0.8, 1.5)


def plot(runs: dict[str, Steps]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.add_subplot()
    styles = {"defaults": ("#8c959f", "-"), "classic": ("#bf8700", "--"), "by hand": ("#24292f", ":")}
    for name, steps in runs.items():
        points, start = [], 0
        for end, (at_s, _) in enumerate(steps):
            if at_s - steps[start][0] >= 0.25:
                points.append((at_s, step_ms(steps[start : end + 1])))
                start = end
        colour, dashes = styles.get(name, ("#1f6feb", "-"))
        axes.plot(*zip(*points), dashes, color=colour, label=name, linewidth=2)
    axes.set(yscale="log", xlim=(0, None), xlabel="seconds since the iterator was made", ylabel="ms a step")
    axes.set_yticks([8, 20, 50, 160], ["8", "20", "50", "160"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mdpipe"}):
        figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()


def main() -> int:
    sections = ["arrival", "overlap", "guide", "workloads", "thrift", "predictions"]
    parser = argparse.ArgumentParser(prog="bench.py tuner", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--dry-run", action="store_true", help="print the results, and leave the docs alone")
    arguments = parser.parse_args()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{CORES} cores" + (f" ({processor[1]})" if processor else "")
    refused = False
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        for section in arguments.only:
            began, watch = time.monotonic(), usage.Watch()
            text = f"{getattr(bench, section)()}\nMeasured on {machine}."
            bench.one.close()
            print(f"{section}, {time.monotonic() - began:.0f} s\n\n{text}\n", flush=True)
            if arguments.dry_run:
                continue
            if not quiet.record(DOCS / "autotune.md", section, text, watch):
                refused = True
            elif section == "arrival":
                pages.write_atomically(DOCS / "autotune.svg", plot(bench.plotted))
    return int(refused)


if __name__ == "__main__":
    sys.exit(main())

"""Run a tuned pipeline for a long time, and check that no process grows.

    python scripts/soak.py --minutes 10

The map's cost swings, so that AutoTune keeps resizing. The first fifth of the run is warm-up; the peaks of
the next two fifths are compared with those of the last two. Then the trainer pauses, to measure idle CPU.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import psutil

import mdpipe as ds

ROWS, BATCH, STEP_S = 960, 16, 0.04
SAMPLES = 200
SWINGS = 10
MEMORY_SLACK_BYTES, MEMORY_SLACK_SHARE = 2 << 20, 0.05
MAX_IDLE_CORES = 0.01


class Usage(NamedTuple):
    private_bytes: int
    descriptors: int
    threads: int


class Sample(NamedTuple):
    roles: dict[str, Usage]  # the largest process of each role
    workers: int
    shared_bytes: int


def pipeline(swing_s: float) -> ds.Dataset:
    def load(index: Any) -> tuple[Any, Any]:
        time.sleep(0.008 if time.time() // (swing_s / 2) % 2 else 0.001)  # simulated storage
        return np.full((64, 64, 3), index % 256, np.uint8), {"name": "x" * int(ds.rng().integers(200))}

    dataset = ds.NumpySlicesDataset(np.arange(ROWS), "index").map(load, "index", ["image", "meta"])
    dataset = dataset.filter(lambda meta: len(meta["name"]) > 5, "meta").shuffle(32)
    return dataset.map([ds.vision.RandomHorizontalFlip(), ds.vision.HWC2CHW()], "image").batch(BATCH)


def private_bytes(process: psutil.Process) -> int:
    """Without pages of the rings, which count as private while one process alone has touched them."""
    return sum(each.private_dirty for each in process.memory_maps() if "mdpipe-rings" not in each.path)


def sample(stats: ds.Stats) -> Sample:
    trainer = psutil.Process()
    names = {pid: op.name for op in stats.ops for pid in op.pids}
    workers = len(names)
    names |= {child.pid: "template" for child in trainer.children()}
    names |= {trainer.pid: "trainer", stats.supervisor_pid: "supervisor"}
    found = defaultdict(list)
    for pid, role in names.items():
        with contextlib.suppress(psutil.Error):  # a worker that has just been retired
            process = psutil.Process(pid)
            found[role].append(Usage(private_bytes(process), process.num_fds(), process.num_threads()))
    return Sample({role: peak(usages) for role, usages in found.items()}, workers, stats.shared_bytes)


def peak(usages: list[Usage]) -> Usage:
    return Usage(*map(max, zip(*usages)))


def growth(early: list[Sample], late: list[Sample]) -> list[str]:
    """Print both halves' peaks, and return what grew."""
    grown = []
    workers = [max(each.workers for each in half) for half in (early, late)]
    print(f"{'process':16}{'private MiB':>16}{'descriptors':>14}{'threads':>10}")
    for role in sorted(early[0].roles):
        old, new = (peak([s.roles[role] for s in half if role in s.roles]) for half in (early, late))
        memory = f"{old.private_bytes / 2**20:.1f} > {new.private_bytes / 2**20:.1f}"
        print(f"{role:16}{memory:>16}{f'{old[1]} > {new[1]}':>14}{f'{old[2]} > {new[2]}':>10}")
        allowed = Usage(
            int(old.private_bytes * (1 + MEMORY_SLACK_SHARE)) + MEMORY_SLACK_BYTES,
            old.descriptors + (role != "trainer") * 2 * max(0, workers[1] - workers[0]),  # two a worker
            old.threads,
        )
        grown += [f"{role} {name}" for name, got, most in zip(Usage._fields, new, allowed) if got > most]
    shared = [max(each.shared_bytes for each in half) for half in (early, late)]
    print(f"workers {workers[0]} > {workers[1]}; rings {shared[0] / 2**20:.1f} > {shared[1] / 2**20:.1f} MiB")
    return grown + ["rings"] * (shared[1] > 1.5 * shared[0] + MEMORY_SLACK_BYTES)


def idle_cores(seconds: float) -> float:
    def used_s() -> float:
        trainer = psutil.Process()
        return sum(sum(each.cpu_times()[:2]) for each in [trainer, *trainer.children(recursive=True)])

    time.sleep(2)  # the rings fill
    before = used_s()
    time.sleep(seconds)
    return (used_s() - before) / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--idle-seconds", type=float, default=20)
    options = parser.parse_args()
    seconds = options.minutes * 60
    ds.config.set_seed(0)
    ds.config.set_enable_autotune(True)
    samples: list[Sample] = []
    with pipeline(seconds / SWINGS).create_tuple_iterator(output_numpy=True) as iterator:
        began = time.monotonic()
        while len(samples) < SAMPLES:
            if next(iterator, None) is not None:
                time.sleep(STEP_S)
            if time.monotonic() - began >= seconds * len(samples) / SAMPLES:
                samples.append(sample(iterator.stats()))
        idle, steps = idle_cores(options.idle_seconds), iterator.stats().steps
    changes = sum(one.workers != other.workers for one, other in pairwise(samples))
    print(f"{steps} steps; the number of workers changed {changes} times; peaks, early > late:")
    faults = growth(samples[SAMPLES // 5 : 3 * SAMPLES // 5], samples[3 * SAMPLES // 5 :])
    print(f"idle: {idle:.2%} of a core")
    faults += ["idle CPU"] * (idle >= MAX_IDLE_CORES)
    print(f"NOT LEVEL: {', '.join(faults)}" if faults else "level")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

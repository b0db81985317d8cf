"""What `bench.py ray` runs inside its network namespace."""

from __future__ import annotations

import argparse
import gc
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import mdpipe as ds

from . import loopback, pages, quiet, race, report, statistics, usage
from .catalogue import BATCH_SIZE, Job
from .consumer import Consumer
from .loaders import with_mdpipe_on_ray

TARGET = 2
_STORE_BYTES = 1 << 30
_WARM_S = 6  # a new actor takes over a second of CPU to start
_FREE_LIMIT_S = 15
_TUNING_LIMIT_S = 25
_FAST_STEP_S, _SLOW_STEP_S = 0.06, 0.4
_FED_WAIT = 0.02


def _loopback_bytes() -> int:
    """In this namespace they are all Ray's."""
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    return int(line.partition(":")[2].split()[0])


def _turn(ray: Any, consumer: Consumer, job: Job, seconds: float) -> dict[str, float]:
    """Each loader starts afresh, since an idle one would still hold the CPUs that it has reserved."""
    consumer.open(**vars(job))
    consumer.consume(_WARM_S, read_all=False)
    before = usage.cpu_seconds(usage.family(os.getpid()))
    sent = _loopback_bytes()
    turn = consumer.consume(seconds, read_all=False)
    turn["cpu_s"] = usage.cpu_between(before, usage.cpu_seconds(usage.family(os.getpid())))
    turn["sent"] = _loopback_bytes() - sent
    consumer.close()
    gc.collect()
    deadline = time.monotonic() + _FREE_LIMIT_S
    while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:
        if time.monotonic() > deadline:
            raise SystemExit("a loader that was closed still holds CPUs of the cluster")
        time.sleep(0.05)
    return turn


def _race(ray: Any, chosen: argparse.Namespace, job: Job) -> list[str]:
    consumers = [Consumer("with_mdpipe_on_ray"), Consumer("with_ray_data")]
    turns: list[list[dict[str, float]]] = [[], []]
    for number in range(chosen.rounds):
        for which in (number % 2, 1 - number % 2):
            turns[which].append(turn := _turn(ray, consumers[which], job, chosen.seconds))
            print(
                job.pipeline, ("mdpipe", "Ray Data")[which], f"{turn['rows'] / turn['seconds']:,.0f} rows/s"
            )
    ours, theirs = map(report.rates, turns)
    ratio = statistics.paired_ratio(ours, theirs)
    cpu = [f"{median(1000 * turn['cpu_s'] / turn['rows'] for turn in each):.2f}" for each in turns]
    return [
        f"`{job.pipeline}`",
        f"{median(ours):,.0f}",
        f"{median(theirs):,.0f}",
        f"{ratio.median:.2f}× ({ratio.low:.2f}–{ratio.high:.2f})",
        "met" if ratio.median >= TARGET else "missed",
        " / ".join(cpu),
        f"{median(turn['sent'] / turn['rows'] for turn in turns[0]) / 1000:,.0f}",
    ]


def _train_until(iterator: Any, step_s: float, reached: Callable[[int, float], bool]) -> list[str]:
    """Stretches of two seconds, until one has the actors and the share of waiting that are looked for."""
    began = time.monotonic()
    while True:
        start, waited_s = time.monotonic(), iterator.stats().wait_s
        while time.monotonic() < start + 2:
            next(iterator)
            time.sleep(step_s)
        stats, now = iterator.stats(), time.monotonic()
        actors, share = len(stats.ops[0].actors), (stats.wait_s - waited_s) / (now - start)
        if reached(actors, share) or now > began + _TUNING_LIMIT_S:
            return [f"{1000 * step_s:.0f} ms", f"{now - began:.0f} s", str(actors), f"{share:.1%}"]


def _remote() -> list[list[str]]:
    ds.config.set_cpu_budget(1)
    with with_mdpipe_on_ray.start(Job("remote", "", "auto")) as iterator:
        next(iterator)
        first = _train_until(iterator, _FAST_STEP_S, lambda actors, share: True)
        grown = _train_until(iterator, _FAST_STEP_S, lambda actors, share: share < _FED_WAIT)
        shrunk = _train_until(iterator, _SLOW_STEP_S, lambda actors, share: actors <= 2)
    return [["at the start", *first], ["once it has grown", *grown], ["after the trainer slows", *shrunk]]


def main(chosen: argparse.Namespace) -> int:
    folders = {"jpeg": race.data_folder(chosen, "jpeg"), "cifar224": race.data_folder(chosen, "cifar")}
    cores, watch = len(os.sched_getaffinity(0)), usage.Watch()
    with loopback.cluster([-(-cores // 2), max(1, cores // 2)], _STORE_BYTES) as cluster:
        import ray.data

        ray.init(cluster.address, logging_level=logging.ERROR)
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        logging.getLogger("mdpipe").addHandler(logging.NullHandler())
        races = [_race(ray, chosen, Job(name, folder, "auto")) for name, folder in folders.items()]
        tuning = _remote()
    head = ["Workload", "mdpipe, rows/s", "Ray Data, rows/s", "Ratio (range)", f"Target of {TARGET}×"]
    parts = [
        pages.table([*head, "CPU ms a row, mdpipe / Ray Data", "mdpipe's KB between nodes, a row"], races),
        f"On `remote`, with batches of {BATCH_SIZE} and a local budget of one core:\n",
        pages.table(["When", "Trainer's step", "Took", "Actors", "Trainer waits"], tuning),
        f"Ray {ray.__version__} on {race.machine()}; "
        f"medians of {chosen.rounds} turns of {chosen.seconds:g} s.",
    ]
    print(text := "\n".join(parts))
    return int(not quiet.record(chosen.page, "results", text, watch))

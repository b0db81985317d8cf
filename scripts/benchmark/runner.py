"""Sweeps, interleaved rounds and checks."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from . import environments, options, report, store
from .catalogue import BATCH_SIZE, LOADERS, WORKLOADS, Job, settings
from .contestant import Contestant, LoaderFailed
from .statistics import DISTURBED_SHARE

_CORES = len(os.sched_getaffinity(0))
_PACKAGES = ("mindspore", "torch", "datasets", "spdl", "grain", "tensorflow_cpu", "tokenizers", "numpy")


def data_folder(chosen: argparse.Namespace, name: str, given: Path | None = None) -> str:
    if given is not None and name != "text":
        return str(given.resolve())
    source = [str(given.resolve())] if given else []
    folder = (
        chosen.envs
        / "data"
        / "-".join([name, *(hashlib.sha256(os.fsencode(s)).hexdigest()[:8] for s in source)])
    )
    if not folder.exists():
        print(f"Preparing {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "benchmark.data", name, folder, *source], check=True)
    return str(folder)


def _versions(environment: Path) -> dict[str, str]:
    found = (path.stem.split("-") for path in environment.glob("lib/*/site-packages/*.dist-info"))
    return {name: version for name, version, *_ in sorted(found) if name in _PACKAGES}


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"{_CORES} cores of {model or os.uname().machine}, Linux, Python {sys.version.split()[0]}"


class Race:
    """One workload."""

    def __init__(self, name: str, chosen: argparse.Namespace) -> None:
        self.name, self.chosen, self.workload = name, chosen, WORKLOADS[name]
        self.pipeline = self.workload.pipeline
        kind = self.pipeline.rstrip("0123456789")
        self.given = vars(chosen).get(kind)
        self.folder = data_folder(chosen, kind, self.given) if kind in ("cifar", "jpeg", "text") else ""
        self.probe = data_folder(chosen, f"{kind}-probe") if kind in ("cifar", "jpeg") else None
        self.loaders = [loader for loader in self.workload.loaders if loader in chosen.loaders]
        self.records: dict[str, dict[str, Any]] = {loader: {} for loader in self.loaders}
        self.live: dict[str, Contestant] = {}

    def _start(self, loader: str) -> Contestant:
        log = self.chosen.envs / "logs" / f"{self.name}-{loader}.log"
        log.parent.mkdir(exist_ok=True)
        self.live[loader] = Contestant(loader, self.chosen.envs, log)
        return self.live[loader]

    @contextlib.contextmanager
    def _guard(self, loader: str) -> Iterator[dict[str, Any]]:
        """A loader that fails leaves the race, and the page says so."""
        try:
            yield self.records[loader]
        except LoaderFailed as error:
            print(f"{self.name}: {loader} failed: {error}", flush=True)
            self.records[loader] = {"error": str(error)}
            self.live.pop(loader).close()

    def sweep(self) -> None:
        path = self.chosen.envs / "sweeps.json"
        for loader in self.loaders:
            candidates = settings(loader, self.name, _CORES)
            versions = _versions(self.chosen.envs / LOADERS[loader].environment)
            key = json.dumps([self.name, loader, self.folder, machine(), versions, candidates])
            best = store.load(path).get(key) if self.chosen.sweep != "again" else None
            with self._guard(loader) as record:
                if best is None and len(candidates) > 1 and self.chosen.sweep != "never":
                    best, quiet = self._try_each(loader, candidates)
                    if quiet:
                        store.merge(path, {key: best})
                record.update(setting=best or candidates[0], versions=versions)
                record["swept"] = best is not None or len(candidates) == 1

    def _try_each(self, loader: str, candidates: list[str]) -> tuple[str, bool]:
        contestant, turns = self._start(loader), {}
        for setting in candidates:
            contestant.open(Job(self.pipeline, self.folder, setting))
            contestant.call("consume", seconds=0.15, read_all=False)
            turns[setting] = contestant.turn(self.chosen.seconds)
        self.live.pop(loader).close()
        rates = {setting: round(turn["rows"] / turn["seconds"]) for setting, turn in turns.items()}
        quiet = median(turn["foreign"] for turn in turns.values()) < DISTURBED_SHARE
        print(
            f"{self.name}: {loader} swept {rates}{'' if quiet else '; machine busy, not remembered'}",
            flush=True,
        )
        return max(rates, key=rates.__getitem__), quiet

    def measure(self, samples: Path) -> None:
        for loader in self.loaders:
            with self._guard(loader) as record:
                if "error" not in record:
                    self._enter(loader, record, samples / f"{loader}.npz")
        series = {"turns": False, "read_turns": True} if self.workload.also_read else {"turns": False}
        for number in range(self.chosen.rounds):
            for loader in random.Random(number).sample(list(self.live), len(self.live)):
                with self._guard(loader) as record, self.live[loader].awake():
                    for key, read_all in series.items():
                        record.setdefault(key, []).append(
                            self.live[loader].turn(self.chosen.seconds, read_all)
                        )
        for loader in list(self.live):
            with self._guard(loader) as record:
                self._leave(loader, record, samples / f"{loader}.npz")
        self._check(samples)

    def _enter(self, loader: str, record: dict[str, Any], sample: Path) -> None:
        contestant = self._start(loader)
        with contestant.awake():
            contestant.open(Job(self.pipeline, self.folder, record["setting"]))
            record["first_batch_s"] = time.perf_counter() - contestant.started_s
            contestant.call("save_first", path=str(sample))
            warm_s = self.workload.warm_s if contestant.tunes_itself else 0.3
            contestant.call("consume", seconds=warm_s, read_all=False)

    def _leave(self, loader: str, record: dict[str, Any], sample: Path) -> None:
        contestant = self.live[loader]
        contestant.resume()
        if loader != "control":
            record["memory_bytes"] = contestant.memory_bytes()
        prefetches = loader not in ("control", "loop", "bare") and not record["setting"].startswith("0 ")
        if prefetches and self.workload.ready_samples:
            pause_s = 0.001 + 1.5 * BATCH_SIZE / median(report.rates(record["turns"]))
            count = max(self.workload.ready_samples, min(300, int(0.5 / pause_s)))
            record["ready"] = report.summarise_waits(
                contestant.call("ready_waits", pause_s=pause_s, count=count)
            )
            record["memory_bytes"] = max(record["memory_bytes"], contestant.memory_bytes())
        if self.probe:
            contestant.open(Job(self.pipeline, self.probe, record["setting"]))
            contestant.call("save_first", path=str(sample))
        self.live.pop(loader).close()

    def _check(self, samples: Path) -> None:
        finished = [loader for loader, record in self.records.items() if "error" not in record]
        command = [sys.executable, "-m", "benchmark.check", self.pipeline, self.probe or self.folder]
        files = [str(samples / f"{loader}.npz") for loader in finished]
        for loader, problem in zip(finished, json.loads(subprocess.check_output([*command, *files]))):
            if problem:
                print(f"{self.name}: {loader} gave wrong output: {problem}", flush=True)
                self.records[loader] = {"error": f"wrong output: {problem}"}

    def result(self) -> dict[str, Any]:
        return {
            "date": time.strftime("%Y-%m-%d"),
            "machine": machine(),
            "data": "given" if self.given else "generated",
            "rounds": self.chosen.rounds,
            "seconds": self.chosen.seconds,
            "loaders": self.records,
        }

    def close(self) -> None:
        while self.live:
            self.live.popitem()[1].close()


def main(chosen: argparse.Namespace) -> int:
    results, failed = chosen.out / "benchmarks.json", False
    store.load(results)  # refuse a damaged file before measuring, not after
    races = [] if chosen.report_only else [Race(name, chosen) for name in chosen.workloads]
    for name in sorted({LOADERS[loader].environment for race in races for loader in race.loaders}):
        environments.ensure(chosen.envs, name)
    for race in races:
        start = time.perf_counter()
        with contextlib.closing(race), tempfile.TemporaryDirectory() as samples:
            race.sweep()
            if chosen.sweep != "only" and race.loaders:
                race.measure(Path(samples))
                store.merge(results, {race.name: race.result()})
                print(report.tables({race.name: race.result()}))
        print(f"{race.name} took {time.perf_counter() - start:.0f} s\n", flush=True)
        failed |= any("error" in record for record in race.records.values())
    if chosen.sweep != "only":
        report.rewrite_page(chosen.out, store.load(results))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(options.parse(sys.argv[1:])))

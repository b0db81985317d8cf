"""One workload: the peers' sweeps, interleaved rounds, and a check of each loader's output."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from mdpipe._kernels import native

from . import data, environments, report, store, sweep
from .catalogue import BATCH_SIZE, COPIES, LARGE_POOL, PEERS, WORKLOADS, Job, ladders
from .contestant import Contestant, LoaderFailed
from .quiet import Referee

_CORES = len(os.sched_getaffinity(0))
_PACKAGES = (
    "mindspore", "torch", "torchvision", "spdl", "grain", "tensorflow_cpu", "nvidia_dali_cuda120",
    "tokenizers", "numpy",
)  # fmt: skip
_SPIN = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
_SWEEP_TURN = 0.6  # of a round's turn
_FEWEST_ROUNDS = 3
_ROUNDS_END = 0.87  # of a workload's time; the rest is for memory and the check


def data_folder(chosen: argparse.Namespace, name: str, given: Path | None = None) -> str:
    if given is not None and name != "text":
        return str(given.resolve())
    source = [str(given.resolve())] if given else []
    digests = (hashlib.sha256(os.fsencode(each)).hexdigest()[:8] for each in source)
    folder = chosen.envs / "data" / "-".join([name, *digests])
    if not folder.exists():
        print(f"Preparing {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "benchmark.data", name, folder, *source], check=True)
    return str(folder)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"{_CORES} cores of {model or os.uname().machine}, Linux, Python {sys.version.split()[0]}"


def _versions(environment: Path) -> dict[str, str]:
    found = (path.stem.split("-") for path in environment.glob("lib/*/site-packages/*.dist-info"))
    return {name: version for name, version, *_ in sorted(found) if name in _PACKAGES}


def _peers_code() -> str:
    """A remembered sweep holds only for the code that was swept."""
    here = Path(__file__).parent
    files = [here / "rows.py", here / "work.py", *sorted(here.glob("loaders/*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def _together(action: Callable[[Any], None], items: Iterable[Any]) -> None:
    """For steps that are not timed."""
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(action, list(items)))


class Race:
    def __init__(self, name: str, chosen: argparse.Namespace) -> None:
        self.name, self.chosen, self.workload = name, chosen, WORKLOADS[name]
        self.pipeline = self.workload.pipeline
        kind = data.KINDS.get(self.pipeline, "")
        self.given = vars(chosen).get(kind)
        self.folder = data_folder(chosen, kind, self.given) if kind else ""
        self.probe = data_folder(chosen, f"{kind}-probe") if kind in ("cifar", "jpeg") else None
        self.loaders = [loader for loader in self.workload.loaders if loader in chosen.loaders]
        self.records: dict[str, dict[str, Any]] = {loader: {} for loader in self.loaders}
        self.referee = Referee(name, lenient=chosen.allow_busy)
        self._live: dict[str, Contestant] = {}
        self._started: list[Contestant] = []
        self._spinners: list[subprocess.Popen[bytes]] = []
        self._seconds = max(chosen.seconds, self.workload.turn_s)
        self._began_s, self._rounds_run = 0.0, 0

    def run(self, samples: Path, allowed_s: float) -> None:
        self._began_s, self._samples = time.perf_counter(), samples
        for loader in self.loaders:
            self._log(loader).unlink(missing_ok=True)
        self._spinners = [
            subprocess.Popen([sys.executable, "-c", _SPIN]) for _ in range(_CORES * self.workload.busy)
        ]
        self._sweep()
        if self.chosen.sweep == "only":
            return
        for loader in self.loaders:
            with self._guard(loader) as record:
                if "error" not in record and loader not in self._live:
                    self._live[loader], record["first_batch_s"] = self._enter(loader, record["setting"])
        self._say("all have started")
        self._rounds(self._began_s + _ROUNDS_END * allowed_s)
        for loader in list(self._live):
            with self._guard(loader) as record:
                self._costs(loader, record)
        _together(self._leave, self._live)
        self._check()

    def _say(self, text: str) -> None:
        print(f"{self.name}, {time.perf_counter() - self._began_s:3.0f} s: {text}", flush=True)

    def _log(self, loader: str) -> Path:
        return self.chosen.envs / "logs" / f"{self.name}-{loader}.log"

    def _start(self, loader: str) -> Contestant:
        log = self._log(loader)
        log.parent.mkdir(exist_ok=True)
        tree = self.chosen.baseline if loader == "baseline" else environments.REPOSITORY
        variables = {"no-c": {"MDPIPE_NATIVE": "0"}, "regions": {"LD_PRELOAD": str(self.chosen.turbojpeg)}}
        self._started.append(
            Contestant(self.workload.loader(loader), self.chosen.envs, log, tree, variables.get(loader))
        )
        return self._started[-1]

    @contextlib.contextmanager
    def _guard(self, loader: str) -> Iterator[dict[str, Any]]:
        """A loader that fails leaves the race, and the page says so."""
        try:
            yield self.records[loader]
        except LoaderFailed as error:
            self._say(f"{loader} FAILED: {error}")
            self.records[loader] = {"error": str(error)}
            if loader in self._live:
                self._live.pop(loader).close()

    def _sweep(self) -> None:
        path, unknown = self.chosen.envs / "sweeps.json", {}
        remembered = store.load(path) if self.chosen.sweep != "again" else {}
        for loader, record in self.records.items():
            settings = ladders(loader, self.name, _CORES)
            versions = _versions(self.chosen.envs / self.workload.loader(loader).environment)
            key = json.dumps([self.name, loader, self.folder, machine(), versions, settings, _peers_code()])
            record.update(setting=settings[0][0], versions=versions, swept=settings == [settings[0][:1]])
            if key in remembered:
                record.update(remembered[key])
            elif not record["swept"] and self.chosen.sweep != "never":
                unknown[loader] = key
        # Imports take seconds and are not timed here, so the peers do them side by side.
        waiting = {loader: self._start(loader) for loader in unknown}
        for contestant in waiting.values():
            with contextlib.suppress(LoaderFailed), contestant.awake():  # its sweep will fail, and say so
                contestant.call("ping")
        for loader, key in unknown.items():
            with self._guard(loader) as record:
                found = self._climb(loader, waiting[loader])
                outcome = {"setting": found.best, "swept": True, "sweep": dataclasses.asdict(found)}
                record.update(outcome)
                if not self.chosen.allow_busy:
                    store.merge(path, {key: outcome})
        _together(Contestant.close, set(self._started) - set(self._live.values()))

    def _climb(self, loader: str, shared: Contestant) -> sweep.Sweep:
        """Settings take turns in one process. A large pool of processes gets its own, and the best stays."""
        seconds, best_rate = _SWEEP_TURN * self._seconds, 0.0

        def rate(setting: str) -> float:
            nonlocal shared, best_rate
            job = Job(self.pipeline, self.folder, setting)
            apart = job.processes and job.workers >= LARGE_POOL
            contestant = shared
            try:
                if apart:
                    contestant, first_batch_s = self._enter(loader, setting)
                else:
                    with contestant.awake():
                        contestant.open(job)
                        contestant.consume(seconds if job.tunes_itself else 0.1)
                (found,) = report.rates([self._turn(contestant, seconds)])
            except LoaderFailed as error:
                self._say(f"{loader} FAILED with {setting}: {error}")
                contestant.close()
                shared = self._start(loader) if contestant is shared else shared
                return 0
            if apart and found > best_rate:
                best_rate, self.records[loader]["first_batch_s"] = found, first_batch_s
                self._live[loader] = contestant
            return round(found)

        found = sweep.climb(ladders(loader, self.name, _CORES), rate)
        if not found.rates[found.best]:
            raise LoaderFailed("no setting ran")
        self._say(f"{loader} swept {found.rates}")
        return found

    def _enter(self, loader: str, setting: str) -> tuple[Contestant, float]:
        """A new process, warm and stopped, and the seconds to its first batch."""
        attempts: list[Contestant] = []

        def first_batch() -> float:
            attempts.append(contestant := self._start(loader))
            contestant.open(Job(self.pipeline, self.folder, setting))
            return time.perf_counter() - contestant.started_s

        try:
            first_batch_s = self.referee.undisturbed(first_batch, undo=lambda: attempts[-1].close())
            with (contestant := attempts[-1]).awake():
                contestant.call("save_first", path=str(self._samples / f"{loader}.npz"))
                contestant.consume(self.workload.warm_s if contestant.tunes_itself else 0.3)
        except LoaderFailed:
            attempts[-1].close()
            raise
        return contestant, first_batch_s

    def _turn(self, contestant: Contestant, seconds: float, read_all: bool = False) -> dict[str, float]:
        def measure() -> dict[str, float]:
            with contestant.awake():
                return contestant.turn(seconds, read_all)

        return self.referee.undisturbed(measure) | dataclasses.asdict(self.referee.accepted[-1])

    def _rounds(self, deadline: float) -> None:
        series = {"turns": False, "read_turns": True} if self.workload.also_read else {"turns": False}
        behind: set[str] = set()
        turn_s = 0.0
        for number in range(self.chosen.rounds):
            if number == _FEWEST_ROUNDS:
                behind, series = self._far_behind(), {"turns": False}
            playing = [loader for loader in self._live if loader not in behind]
            began, turns = time.perf_counter(), len(playing) * len(series)
            if number >= _FEWEST_ROUNDS and began + turns * turn_s > deadline:
                self._say("no time is left for another round")
                return
            for loader in random.Random(number).sample(playing, len(playing)):
                with self._guard(loader) as record:
                    for key, read_all in series.items():
                        turn = self._turn(self._live[loader], self._seconds, read_all)
                        record.setdefault(key, []).append(turn)
            self._rounds_run, turn_s = number + 1, (time.perf_counter() - began) / max(1, turns)
            rates = {each: round(self._rates(each)[-1]) for each in playing if each in self._live}
            self._say(f"round {number + 1} of {self.chosen.rounds}: {rates}")

    def _rates(self, loader: str) -> list[float]:
        return report.rates(self.records[loader]["turns"])

    def _far_behind(self) -> set[str]:
        """Peers that never reached half the fastest peer's median. More rounds would change nothing."""
        pace = max((median(self._rates(loader)) for loader in self._live if loader in PEERS), default=0)
        peers = (loader for loader in self._live if loader.removesuffix("-untuned") in PEERS)
        return {loader for loader in peers if max(self._rates(loader)) < pace / 2}

    def _costs(self, loader: str, record: dict[str, Any]) -> None:
        """The wait for a ready batch, and memory, which is read with full buffers."""
        if loader in COPIES:
            return
        contestant = self._live[loader]
        pause_s = 0.001 + 1.5 * BATCH_SIZE / median(self._rates(loader))
        count = max(self.workload.ready_samples, min(300, int(0.4 / pause_s)))

        def waits() -> list[float]:
            with contestant.awake():
                return list(contestant.call("ready_waits", pause_s=pause_s, count=count))

        # Hundreds of processes take seconds to count, and their buffers are small beside them.
        memory = 0 if self.name == "remote" else contestant.memory_bytes()
        has_no_wait = loader in ("loop", "bare", "memset") or self.workload.module == "training"
        if not has_no_wait and not record["setting"].startswith("0 "):
            record["ready"] = report.summarise_waits(self.referee.undisturbed(waits))
        record["memory_bytes"] = max(memory, contestant.memory_bytes())

    def _leave(self, loader: str) -> None:
        with self._guard(loader) as record:
            contestant = self._live[loader]
            contestant.resume()
            if self.probe:
                contestant.open(Job(self.pipeline, self.probe, record["setting"]))
                contestant.call("save_first", path=str(self._samples / f"{loader}.npz"))
            contestant.close()

    def _check(self) -> None:
        finished = [loader for loader, record in self.records.items() if "error" not in record]
        finished = [loader for loader in finished if loader != "memset"]
        command = [sys.executable, "-m", "benchmark.check", self.pipeline, self.probe or self.folder]
        files = [str(self._samples / f"{loader}.npz") for loader in finished]
        for loader, problem in zip(finished, json.loads(subprocess.check_output([*command, *files]))):
            if problem:
                self._say(f"{loader} FAILED, with wrong output: {problem}")
                self.records[loader] = {"error": f"wrong output: {problem}"}

    def result(self) -> dict[str, Any]:
        return {
            "date": time.strftime("%Y-%m-%d"),
            "machine": machine(),
            "data": "given" if self.given else "generated",
            "rounds": self._rounds_run,
            "seconds": self._seconds,
            "kernels": native.status(),
            "repeated": self.referee.repeats,
            "disturbed": any(each.too_much for each in self.referee.accepted),
            "loaders": {loader: record for loader, record in self.records.items() if loader != "baseline"},
        }

    def close(self) -> None:
        _together(Contestant.close, self._started)
        for spinner in self._spinners:
            spinner.kill()
            spinner.wait()

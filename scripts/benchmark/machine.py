"""For a large machine: the CUDA tests, a ResNet-50, and each workload on 1, 2, 4 and up to all cores.

It uses this Python and the peers that are installed in it, needs no network, and writes one JSON file.
What it cannot do, or has no time left for, is listed there under "skipped".
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mdpipe._kernels import native

from . import data, environments, options, pages, usage
from .catalogue import LOADERS, PEERS, WORKLOADS, Job, ladders
from .contestant import Contestant, LoaderFailed
from .race import machine

VERSION = 1
_WORKLOADS = ("cifar224", "jpeg", "python", "offload", "cifar32", "tiny", "text", "remote", "async")
_MODULES = {"tfdata": "tensorflow", "dali": "nvidia.dali"}
_TESTS = ("test_torch_tensors.py", "test_offload.py", "test_under_jax.py")
_TESTS_S, _TRAINING_S = 0.2, 0.3  # of the time, at most
_READING_S = 8.0  # kept free for each of mdpipe's readings, and for the end


def _has(module: str) -> bool:
    return all(find_spec(module.rsplit(".", cut)[0]) for cut in range(module.count("."), -1, -1))


def core_counts(cores: int) -> list[int]:
    """All of them first, since the time may run out."""
    return [cores, *(1 << power for power in range((cores - 1).bit_length()))]


@contextlib.contextmanager
def _on_cores(count: int) -> Iterator[None]:
    """Processes that start meanwhile stay on those cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


class Survey:
    def __init__(self, chosen: argparse.Namespace, scratch: Path) -> None:
        self._chosen, self._scratch = chosen, scratch
        self._allowed_s = 60 * chosen.minutes
        self._deadline = time.monotonic() + self._allowed_s - _READING_S
        self._cores = len(os.sched_getaffinity(0))
        self._skipped: list[str] = []
        self.found: dict[str, Any] = {
            "version": VERSION,
            "date": time.strftime("%Y-%m-%d"),
            "machine": machine(),
            "kernels": native.status(),
            "skipped": self._skipped,
            "cuda_tests": None,
            "resnet50": {},
            "scaling": [],
        }

    def _skip(self, what: str, why: str) -> None:
        self._skipped.append(f"{what}: {why}")
        print(f"Skipped {self._skipped[-1]}", flush=True)

    def _folder(self, pipeline: str) -> str:
        if (kind := data.KINDS.get(pipeline)) is None:
            return ""
        prepared = self._chosen.envs / "data" / kind
        if not prepared.exists() and not (self._scratch / kind).exists():
            data.generate(kind, self._scratch / kind)
        return str(prepared if prepared.exists() else self._scratch / kind)

    def _python(self, what: str, arguments: list[Any], limit_s: float) -> tuple[int, str] | None:
        command, variables = [sys.executable, "-m", *map(str, arguments)], environments.variables()
        with tempfile.TemporaryFile("w+") as output:
            child = subprocess.Popen(
                command, stdout=output, cwd=environments.REPOSITORY, env=variables, process_group=0
            )
            try:
                child.wait(limit_s)
            except subprocess.TimeoutExpired:
                return self._skip(what, f"it took over {limit_s:.0f} s")
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            output.seek(0)
            return child.returncode, output.read()

    def cuda_tests(self) -> None:
        if missing := [name for name in ("torch", "pytest", "pytest_timeout") if not _has(name)]:
            return self._skip("the CUDA tests", f"{missing[0]} is not installed")
        if subprocess.run(
            [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
        ).returncode:
            return self._skip("the CUDA tests", "torch finds no GPU")
        files = [f"tests/frameworks/{name}" for name in _TESTS]
        if done := self._python(
            "the CUDA tests", ["pytest", "-q", "-m", "slow", *files], _TESTS_S * self._allowed_s
        ):
            self.found["cuda_tests"] = {"passed": done[0] == 0, "output": done[1]}
            print(done[1], flush=True)

    def resnet50(self) -> None:
        if not _has("torchvision"):
            return self._skip("ResNet-50", "torchvision is not installed")
        loaders = ["mdpipe", "drop-in", *map(str, sorted({self._cores, max(1, self._cores // 2)}))]
        limit_s, folder = _TRAINING_S * self._allowed_s / len(loaders), self._folder("jpeg")
        for loader in loaders:
            title = f"DataLoader, {loader} workers" if loader.isdigit() else LOADERS[loader].title
            done = self._python(
                f"ResNet-50, {title}", ["benchmark.resnet50", loader, folder, limit_s / 5], limit_s
            )
            if done and done[0]:
                self._skip(f"ResNet-50, {title}", f"it failed with status {done[0]}")
            elif done:
                self.found["resnet50"][title] = json.loads(done[1].splitlines()[-1])
                print(f"ResNet-50, {title}: {self.found['resnet50'][title]}", flush=True)

    def scaling(self) -> None:
        peers = [peer for peer in PEERS if _has(_MODULES.get(peer, peer))]
        for peer in sorted(set(PEERS) - set(peers)):
            self._skip(LOADERS[peer].title, "it is not installed")
        names = list(self._chosen.workloads)
        if "text" in names and not (_has("tokenizers") and (self._chosen.envs / "data" / "text").exists()):
            self._skip("text", "it needs tokenizers, and the tokeniser that `bench.py --prepare` downloads")
            names.remove("text")
        cells = [(cores, name) for cores in core_counts(self._cores) for name in names]
        for done, (cores, name) in enumerate(cells, 1):
            for loader in ["mdpipe", *(peer for peer in peers if peer in WORKLOADS[name].rivals)]:
                kept_s = 0 if loader == "mdpipe" else _READING_S * (len(cells) - done)
                self._read(name, loader, cores, self._deadline - kept_s)

    def _read(self, name: str, loader: str, cores: int, deadline: float) -> None:
        workload, what = WORKLOADS[name], f"{name} on {cores} cores, {LOADERS[loader].title}"
        if time.monotonic() > deadline - _READING_S:
            return self._skip(what, "no time was left")
        job = Job(workload.pipeline, self._folder(workload.pipeline), ladders(loader, name, cores)[0][0])
        log = self._scratch / f"{name}-{loader}-{cores}.log"
        with _on_cores(cores):
            contestant = Contestant(LOADERS[loader], None, log, deadline=deadline)
        with contextlib.closing(contestant):
            try:
                contestant.open(job)
                contestant.consume(workload.warm_s if job.tunes_itself else 0.3)
                watch, turn = usage.Watch(), contestant.turn(self._chosen.seconds)
            except LoaderFailed:
                return self._skip(what, f"it failed, or ran out of time: {log.read_text()[-300:].strip()}")
            reading = {
                "workload": name,
                "cores": cores,
                "loader": loader,
                "setting": job.setting,
                "rows_a_second": turn["rows"] / turn["seconds"],
                "cores_used": turn["cpu_s"] / turn["seconds"],
                "supervisor_cores": turn["supervisor_cpu_s"] / turn["seconds"],
                "supervisor_share": turn["supervisor_cpu_s"] / turn["cpu_s"],
                "disturbed": watch.read().too_much,
                "memory_bytes": contestant.memory_bytes(),
            }
        self.found["scaling"].append(reading)
        share = f", the supervisor {reading['supervisor_share']:.1%} of the CPU time" * (loader == "mdpipe")
        print(f"{what}: {reading['rows_a_second']:,.0f} rows a second{share}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench.py machine", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("machine.json"), metavar="FILE", help="default: machine.json")
    add("--minutes", type=float, default=10, help="it ends within this time (default: 10)")
    add("--seconds", type=float, default=1, help="length of a reading (default: 1)")
    add("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS, help="default: all")
    add("--envs", type=Path, default=options.default_envs(), metavar="DIR", help="may hold prepared data")
    chosen = parser.parse_args()
    if sys.platform != "linux" or sys.version_info < (3, 11):
        parser.error("it needs Linux, and Python 3.11 or later")
    if not chosen.minutes > 0 or not chosen.seconds > 0:
        parser.error("--minutes and --seconds must be above zero")
    chosen.envs = chosen.envs.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        survey = Survey(chosen, Path(scratch))
        for part in (lambda: None, survey.cuda_tests, survey.resnet50, survey.scaling):
            try:
                part()  # the first only shows at once that the file can be written
            finally:
                pages.write_atomically(chosen.out, json.dumps(survey.found, indent=1) + "\n")
    print(f"Wrote {chosen.out}")
    return int(not (survey.found["cuda_tests"] or {"passed": True})["passed"])


if __name__ == "__main__":
    sys.exit(main())

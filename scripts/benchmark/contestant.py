"""The runner's handle on one loader's process, which lives for a whole workload and rests between turns."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import environments, usage
from .catalogue import LOADERS, REMOTE_WORKERS, Job

_REPLY_LIMIT_S = 90
_DRAIN_S = 0.15
_SETTLE_LIMIT_S = 2.0
# Workers that each build a batch of waiting rows deliver in bursts, 0.32 s apart. A turn must span several.
_BURSTY_TURN_S = 2.1


class LoaderFailed(Exception):
    pass


class Contestant:
    def __init__(self, name: str, envs: Path, log: Path, python: str = "", module: str = "") -> None:
        loader = LOADERS[name]
        python = python or environments.ensure(envs, loader.environment)
        self._log = log
        self._stopped: list[int] = []
        self._refill_s = 0.0
        self._shortest_turn_s = 0.0
        self.tunes_itself = False
        read_end, write_end = os.pipe()
        self._replies = open(read_end)  # noqa: SIM115
        self.started_s = time.perf_counter()
        with open(log, "w") as output:
            self._process = subprocess.Popen(
                [python, "-m", "benchmark.consumer", module or loader.module, str(write_end)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[write_end],
                cwd=log.parent,
                env={**environments.variables(), "HF_HUB_OFFLINE": "1"},
                bufsize=0,
                preexec_fn=os.setpgrp,  # should the runner die, the kernel hangs up on a stopped group
            )
        os.close(write_end)

    def call(self, command: str, **arguments: Any) -> Any:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([command, arguments]).encode() + b"\n")
        deadline = time.monotonic() + _REPLY_LIMIT_S + arguments.get("seconds", 0)
        # Workers inherit the pipe, so its end of file does not show that the consumer died.
        while self._process.poll() is None and time.monotonic() < deadline:
            if select.select([self._replies], [], [], 1)[0]:
                if line := self._replies.readline():
                    return json.loads(line)
                break
        raise LoaderFailed(f"no answer to `{command}`; see logs/{self._log.name}")

    def open(self, job: Job) -> None:
        self.tunes_itself = job.setting == "auto"
        self._shortest_turn_s = _BURSTY_TURN_S if job.setting.startswith(f"{REMOTE_WORKERS} ") else 0.0
        self.call("open", **dataclasses.asdict(job))

    def turn(self, seconds: float, read_all: bool = False) -> dict[str, float]:
        """Rows, seconds and CPU seconds; and the share of the machine that other programs took meanwhile."""
        pids = usage.family(self._process.pid)
        start, busy, before = time.perf_counter(), usage.machine_busy_seconds(), usage.cpu_seconds(pids)
        drain_s, seconds = max(_DRAIN_S, self._refill_s), max(seconds, self._shortest_turn_s)
        result: dict[str, float] = self.call("turn", drain_s=drain_s, seconds=seconds, read_all=read_all)
        own = usage.cpu_between(before, usage.cpu_seconds(usage.family(self._process.pid)))
        capacity = (time.perf_counter() - start) * len(os.sched_getaffinity(0))
        return {**result, "foreign": max(0.0, usage.machine_busy_seconds() - busy - own) / capacity}

    def memory_bytes(self) -> int:
        return usage.memory_bytes(usage.family(self._process.pid))

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self.resume()
        yield
        self.rest()

    def rest(self) -> None:
        """Take it off the CPU. A stop would falsify a tuner's timings, so those are left to fall idle."""
        pids = usage.family(self._process.pid)
        start = time.perf_counter()
        while self.tunes_itself and self._refill(start) < _SETTLE_LIMIT_S:
            if usage.is_idle(pids, 0.001):
                return
        self._stopped = pids
        _signal(pids, signal.SIGSTOP)

    def _refill(self, start: float) -> float:
        self._refill_s = time.perf_counter() - start
        return self._refill_s

    def resume(self) -> None:
        _signal(self._stopped, signal.SIGCONT)
        self._stopped = []

    def close(self) -> None:
        if self._replies.closed:
            return
        assert self._process.stdin is not None
        self.resume()
        pids = usage.family(self._process.pid) if self._process.poll() is None else []
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3)  # a clean exit lets a peer remove its named shared memory
        _signal(pids, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._replies.close()


def _signal(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

"""The runner's handle on one loader's process, which lives for a whole workload and rests between turns."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import environments, usage
from .catalogue import WAITING, Job, Loader

_REPLY_LIMIT_S = 90
_DRAIN_S = 0.15
_SETTLE_LIMIT_S = 2.0
_IDLE_CPU_S = 0.003  # in 40 ms
# Workers that each build a batch of waiting rows deliver in bursts, 0.32 s apart. A turn must span several.
_BURSTY_DRAIN_S, _BURSTY_TURN_S = 0.35, 1.3
_TURN_S_A_WORKER = 0.002  # once they fill the cores, more workers only space the bursts further apart


class LoaderFailed(Exception):
    pass


class Contestant:
    def __init__(
        self,
        loader: Loader,
        envs: Path | None,
        log: Path,
        tree: Path = environments.REPOSITORY,
        variables: dict[str, str] | None = None,
        deadline: float = math.inf,
    ) -> None:
        """With no `envs`, it runs in this Python."""
        python = sys.executable if envs is None else environments.ensure(envs, loader.environment)
        self._log, self._deadline = log, deadline
        self._stopped: list[int] = []
        self._refill_s = 0.0
        self._shortest_turn_s = 0.0
        self._bursty = self.tunes_itself = False
        read_end, write_end = os.pipe()
        self._replies = open(read_end)  # noqa: SIM115
        self.started_s = time.perf_counter()
        with open(log, "a") as output:
            self._process = subprocess.Popen(
                [python, "-m", "benchmark.consumer", loader.module, str(write_end)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[write_end],
                cwd=log.parent,
                env={**environments.variables(tree), "HF_HUB_OFFLINE": "1", **(variables or {})},
                bufsize=0,
                process_group=0,  # should the runner die, the kernel hangs up on a stopped group
            )
        os.close(write_end)

    def call(self, command: str, **arguments: Any) -> Any:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([command, arguments]).encode() + b"\n")
        deadline = min(self._deadline, time.monotonic() + _REPLY_LIMIT_S + arguments.get("seconds", 0))
        # Workers inherit the pipe, so its end of file does not show that the consumer died.
        while self._process.poll() is None and time.monotonic() < deadline:
            if select.select([self._replies], [], [], 1)[0]:
                if line := self._replies.readline():
                    return json.loads(line)
                break
        raise LoaderFailed(f"no answer to `{command}`; see logs/{self._log.name}")

    def open(self, job: Job) -> None:
        self.tunes_itself, self._bursty, self._refill_s = job.tunes_itself, job.pipeline in WAITING, 0.0
        self._shortest_turn_s = self._bursty * max(_BURSTY_TURN_S, job.workers * _TURN_S_A_WORKER)
        self.call("open", **dataclasses.asdict(job))

    def consume(self, seconds: float) -> None:
        self.call("consume", seconds=seconds, read_all=False)

    def turn(self, seconds: float, read_all: bool = False) -> dict[str, float]:
        """Rows, seconds and CPU seconds, once what was prefetched has been discarded."""
        drain_s = max(_BURSTY_DRAIN_S if self._bursty else _DRAIN_S, self._refill_s)
        seconds = max(seconds, self._shortest_turn_s)
        return dict(self.call("turn", drain_s=drain_s, seconds=seconds, read_all=read_all))

    def memory_bytes(self) -> int:
        return usage.memory_bytes(usage.family(self._process.pid))

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self.resume()
        yield
        self.rest()

    def rest(self) -> None:
        """Stop it. One that tunes itself fills its buffers first, as it would mistime work in flight."""
        pids, start = usage.family(self._process.pid), time.perf_counter()
        if self.tunes_itself:
            while time.perf_counter() - start < _SETTLE_LIMIT_S and not usage.is_idle(pids, _IDLE_CPU_S):
                pass
            self._refill_s = time.perf_counter() - start
            time.sleep(self._bursty * _BURSTY_DRAIN_S)  # the last few workers that wait look idle too
            pids = usage.family(self._process.pid)
        self._stopped = pids
        _signal(pids, signal.SIGSTOP)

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

"""The supervisor process. It serves all pipelines of one trainer, and ends with the last of them."""

from __future__ import annotations

import gc
import signal
import socket
import time
from typing import Any

from mdpipe._runtime import messages
from mdpipe._runtime.channel import Channel
from mdpipe._runtime.processes import allow_all_descriptors
from mdpipe._runtime.supervisor.budget import MemoryGuard
from mdpipe._runtime.supervisor.loop import Loop
from mdpipe._runtime.supervisor.pipeline import Pipeline
from mdpipe._runtime.supervisor.tuning import Tuning


class Supervisor:
    def __init__(self, control_fd: int, trainer_pid: int) -> None:
        self._loop = Loop()
        self._control = Channel(socket.socket(fileno=control_fd), messages.ALL, carries_fds=True)
        self._trainer_pid = trainer_pid
        self._pipelines: list[Pipeline] = []
        self._tunings: list[Tuning] = []
        self._guard = MemoryGuard(self._pipelines)
        self._running = True
        self._loop.add(self._control, self._on_control)

    def _on_control(self, message: Any) -> None:
        if message is None:
            self._running = False
            return
        fds = [self._control.fds.popleft() for _ in range(4)]
        pipeline = Pipeline(self._loop, message, fds, self._trainer_pid, self._guard)
        self._pipelines.append(pipeline)
        self._tunings.append(pipeline.tuning)
        pipeline.tuning.peers = self._tunings
        pipeline.tuning.share_out(pipeline.now)

    def run(self) -> None:
        timeout_s = None
        try:
            while self._running:
                self._loop.handle(self._loop.wait(timeout_s))
                now, timeout_s = time.monotonic(), None
                for pipeline in self._pipelines[:]:
                    if pipeline.closed:
                        self._pipelines.remove(pipeline)
                        self._tunings.remove(pipeline.tuning)
                    elif now >= pipeline.due and (pipeline.awake or pipeline.deadline() is not None):
                        pipeline.tick(now)
                for pipeline in self._pipelines:
                    if pipeline.awake and not pipeline.closed:
                        pipeline.pump()
                    if (due := pipeline.deadline()) is not None and (
                        timeout_s is None or due - now < timeout_s
                    ):
                        timeout_s = due - now
        finally:
            for pipeline in self._pipelines:
                if not pipeline.closed:
                    pipeline.close()


def main(control_fd: int, trainer_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    allow_all_descriptors()
    gc.freeze()
    Supervisor(control_fd, trainer_pid).run()

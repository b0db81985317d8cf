"""A process that serves as a worker of several pools, where a process for each would not fit the budget.

Each of those workers is a thread, with a channel and a status cell of its own. Only one runs at a time,
since ops seed the global generators. It gives up its turn whenever it waits for the supervisor, so one that
waits for memory holds up no other. While it has no turn, its cell says QUEUED.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

from mdpipe._ops.context import Host
from mdpipe._ops.op import Op
from mdpipe._plan.errors import Fatal
from mdpipe._plan.plan import Plan
from mdpipe._runtime import messages
from mdpipe._runtime.channel import Channel
from mdpipe._runtime.processes import STACK_SIGNAL
from mdpipe._runtime.stopwatch import Stopwatch
from mdpipe._runtime.worker import worker
from mdpipe._runtime.worker.relay import Relay
from mdpipe._shm import segment
from mdpipe._shm.mapping import Mappings

_M_ARENA_MAX = -8  # for mallopt


class SharedProcess:
    def __init__(self, plan: Plan, ops: Sequence[Op], segment_fd: int, relay: Relay) -> None:
        self._plan = plan
        self._ops = ops
        self._segment_fd = segment_fd
        self._relay = relay
        self._mappings = Mappings(segment_fd, Fatal)
        self._stopwatch = Stopwatch()
        self._turn = threading.Lock()

    def serve(self, control: Channel) -> None:
        """Start a worker for each Spawn that the template passes on. The process ends by being killed."""
        worker.prepare_process()
        self._relay.attach(control)  # for a lock of this process's own; each turn sets the channel
        if hasattr(segment.libc, "mallopt"):
            segment.libc.mallopt(_M_ARENA_MAX, 1)  # or each thread keeps the memory that it has freed
        signal.pthread_sigmask(signal.SIG_BLOCK, [STACK_SIGNAL])  # it must reach the thread that runs
        while True:
            spawn = control.receive()
            threading.Thread(target=self._run, args=(spawn, control.fds.popleft()), daemon=True).start()

    def _run(self, spawn: messages.Spawn, fd: int) -> None:
        def take_turn() -> None:
            self._turn.acquire()
            self._relay.switch(channel)
            status[segment.QUEUED] = 0
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [STACK_SIGNAL])

        def receive() -> Any:
            signal.pthread_sigmask(signal.SIG_BLOCK, [STACK_SIGNAL])
            status[segment.QUEUED] = 1
            self._turn.release()
            message = channel.receive()
            take_turn()
            return message

        try:
            channel, status = worker.open_channel(fd), segment.open_status(self._segment_fd, spawn.cell)
            status[segment.QUEUED] = 1
            take_turn()
            host, node = Host(self._plan, self._ops, status), self._plan.stages[spawn.stage]
            worker.TaskRunner(host, node, receive, self._relay, self._mappings, self._stopwatch).serve(spawn)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)

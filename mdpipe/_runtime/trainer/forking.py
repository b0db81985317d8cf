"""Forking a template from the trainer. This is the one place where the trainer's code runs the template's."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from mdpipe._runtime.children import ONE_THREAD, Child, flush_output
from mdpipe._shm import objects

_LOCK_WAIT_S = 0.5


def _fork_with(locks: Iterable[Any]) -> int:
    """Forks while no other thread is inside these locks, if that comes soon, and frees them in the child."""
    locks, deadline = list(locks), time.monotonic() + _LOCK_WAIT_S
    with ExitStack() as held, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # our own warning names the risk
        for lock in locks:
            if lock.acquire(timeout=max(0, deadline - time.monotonic())):
                held.callback(lock.release)
        if pid := os.fork():
            return pid
        held.pop_all()
    for lock in locks:
        lock._at_fork_reinit()
    return 0


def fork_template(fds: Sequence[int], loaded: Any, locks: Iterable[Any]) -> Child:
    """For ops that cannot be pickled. The child inherits the trainer's state, and any other lock as it is."""
    import threadpoolctl

    # By name, as for a new process: the child becomes a template, and the trainer runs none of that code.
    become: Callable[..., NoReturn] = importlib.import_module("mdpipe._runtime.worker.template").main
    for value in list(vars(sys.modules["__main__"]).values()):
        if isinstance(value, type) and value.__module__ == "__main__":
            objects.share_class(value)
    flush_output()
    original_fd, *other_fds = fds
    trainer, channel_fd = os.getpid(), os.dup(original_fd)  # the fork closes the original
    try:
        if pid := _fork_with(locks):
            return Child(pid)
        gc.freeze()  # collecting the trainer's garbage here could free a GPU tensor, which aborts
        os.setsid()
        os.environ.update(ONE_THREAD)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for name in ("multiprocessing", "multiprocess"):
            if name in sys.modules:  # a daemon may have no children, and this is no longer that daemon
                sys.modules[name].current_process()._config.pop("daemon", None)
        threadpoolctl.threadpool_limits(1)  # BLAS and OpenMP have read the environment already
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):  # workers are killed, with their buffers
                stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        become(channel_fd, *other_fds, loaded)
    finally:
        if os.getpid() != trainer:
            os._exit(1)
        os.close(channel_fd)

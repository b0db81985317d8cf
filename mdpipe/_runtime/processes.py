"""What all our processes know of each other. It imports little: each of them loads it as it starts."""

from __future__ import annotations

import mmap
import resource
import signal

STACK_SIGNAL = signal.SIGWINCH  # harmless to a process that has no handler for it yet

loading = False  # this is a template or an actor, and it is importing the modules that its ops come from


def page_up(offset: int) -> int:
    return -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE


def allow_all_descriptors() -> None:
    """For our own processes, which need some for each worker."""
    try:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (ValueError, OSError):
        pass


def exit_cause(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = " (by the OOM killer, if memory is short)" if -code == signal.SIGKILL else ""
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"

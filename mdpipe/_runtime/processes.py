"""What all our processes know of each other. It imports little: each of them loads it as it starts."""

from __future__ import annotations

import mmap
import resource
import signal
import sys

from mdpipe._shm import segment

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # for mallopt
STACK_SIGNAL = signal.SIGWINCH  # harmless to a process that has no handler for it yet

loading = False  # this is a template or a remote worker, and it is importing the modules of its ops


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


def use_one_thread() -> None:
    """The environment covers libraries that load later; these may have loaded already."""
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)  # 1 can hang after a fork
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].set_cpu_count(1)


def keep_heap_warm(array_bytes: int, kept_bytes: int) -> None:
    """Or glibc faults in fresh pages for every image-sized temporary."""
    if hasattr(segment.libc, "mallopt"):
        segment.libc.mallopt(_M_MMAP_THRESHOLD, array_bytes)
        segment.libc.mallopt(_M_TRIM_THRESHOLD, kept_bytes)

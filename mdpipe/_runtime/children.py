"""Starting and ending our processes. The trainer starts most, and a template the link to its cluster."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

ONE_THREAD = {
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "NUMBA", "RAYON")},
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "ARROW_IO_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "TOKENIZERS_PARALLELISM": "false",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}
# It imports nothing until the path is the trainer's: the working folder may hold a `json.py`.
_BOOT = "import sys; sys.path[:] = {paths!a}; del sys.argv[0]; from {module} import main; main(*{arguments})"
_EXIT_WAIT_S = 2.0


def worker_environment(trainers: Mapping[str, str]) -> dict[str, str]:
    return {
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or after `torch.cuda.is_available()` no fork can use CUDA
        **trainers,
        "PYTHONHASHSEED": trainers.get("PYTHONHASHSEED") or "0",
        **ONE_THREAD,
    }


def working_folder() -> str | None:
    """None once it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def import_paths() -> list[str]:
    """`sys.path`, made absolute, and where mdpipe is."""
    paths = []
    for path in sys.path:
        with suppress(FileNotFoundError):  # it is relative, and the working folder has been deleted
            paths += [os.path.abspath(path)] if isinstance(path, str) else []
    return [*paths, os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))]


@contextmanager
def standard_streams_taken() -> Iterator[None]:
    """Where the host has closed one, our files must not get its number: a worker's print would go there."""
    with ExitStack() as taken:
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            taken.callback(os.close, fd)
        os.close(fd)
        yield


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # None, a broken pipe, or closed
            stream.flush()


class Child:
    """A process that leads its own session, so that the terminal's Ctrl-C reaches the trainer alone."""

    def __init__(self, pid: int, popen: subprocess.Popen[bytes] | None = None) -> None:
        self.pid = pid
        self._popen = popen
        self._ended = False
        self.code: int | None = None  # once it has exited; minus the signal's number, if one ended it

    @classmethod
    def spawn(
        cls,
        module: str,
        arguments: Sequence[int],
        fds: Sequence[int],
        own_session: bool = True,
        environment: Mapping[str, str] = os.environ,
    ) -> Child:
        boot = _BOOT.format(paths=import_paths(), module=module, arguments=list(arguments))
        popen = subprocess.Popen(
            [sys.executable, "-u", "-c", boot, *map(str, sys.argv or [""])],
            stdin=subprocess.DEVNULL,
            cwd=None if working_folder() else "/",  # Python may fail to start in a deleted folder
            pass_fds=fds,
            env=worker_environment(environment),
            start_new_session=own_session,
        )
        return cls(popen.pid, popen)

    def has_exited(self) -> bool:
        if self._popen is not None:
            self.code = self._popen.poll()
        elif self.code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self.code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the host ignores SIGCHLD, or reaps all its children
                self.code = 0
        return self.code is not None

    def end(self, wait_s: float = _EXIT_WAIT_S) -> None:
        """Give it time to leave by itself, then kill it and its group."""
        if self._ended:
            return
        self._ended = True
        for last in (False, True):
            deadline, pause = time.monotonic() + (_EXIT_WAIT_S if last else wait_s), 0.0002
            while not (exited := self.has_exited()) and time.monotonic() < deadline:
                time.sleep(pause := min(2 * pause, 0.01))
            if not last:
                try:
                    os.killpg(self.pid, signal.SIGKILL)
                except (ProcessLookupError, PermissionError):
                    if not exited:  # it has not made its session yet
                        os.kill(self.pid, signal.SIGKILL)

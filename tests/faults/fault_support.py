"""Ways to make things go wrong, and to see what is left afterwards."""

import contextlib
import ctypes
import json
import os
import resource
import signal
import stat
import textwrap
import time

import psutil
from support import alive, run_script, wait_until

from mdpipe._shm.segment import STATUS_TABLE_BYTES


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not alive(pid))


def first_time(marker):
    """True once, in whichever process asks first."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(marker)
        return True
    return False


def full_crew(iterator):
    """The ops' stats, once every pool has all its workers."""

    def ops():
        found = iterator.stats().ops
        return all(sum(map(alive, op.pids)) == op.num_parallel_workers for op in found) and found

    return wait_until(ops)


def sleep_through(processes, seconds):
    """Whether all of them sleep, and none wakes for that long."""
    before = [(each.num_ctx_switches(), each.status()) for each in processes]
    time.sleep(seconds)
    return before == [(each.num_ctx_switches(), psutil.STATUS_SLEEPING) for each in processes]


def template_of(iterator):
    return psutil.Process(full_crew(iterator)[0].pids[0]).ppid()


def values(rows):
    return [row[0].tolist() for row in rows]


def take(iterator, count):
    return values(next(iterator) for _ in range(count))


def warnings(caplog, text=""):
    return [each.message for each in caplog.records if each.name == "mdpipe" and text in each.message]


def descendants(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def assert_gone(pids, timeout_s=30):
    wait_until(lambda: not any(map(alive, pids)), lambda: f"left: {list(filter(alive, pids))}", timeout_s)


def open_files(pid):
    """The regular files that a process holds, beside its standard streams and /proc, by their paths there."""
    found = {}
    for fd in set(os.listdir(f"/proc/{pid}/fd")) - set("012"):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path := f"/proc/{pid}/fd/{fd}")
            if stat.S_ISREG(status.st_mode) and not os.readlink(path).startswith("/proc/"):
                found[path] = status
    return found


def rings_path(iterator):
    files = open_files(iterator.stats().supervisor_pid)
    return next(path for path, status in files.items() if status.st_size >= STATUS_TABLE_BYTES)


def resident_bytes(path):
    """By the kernel's count, not the ledger's."""
    return os.stat(path).st_blocks * 512


PRELUDE = """\
import json, os, resource, signal, sys, threading, time
import numpy as np
import mdpipe as ds
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
numbers = lambda count, **more: ds.NumpySlicesDataset(np.arange(count), "x", shuffle=False, **more)
start = lambda dataset, **more: dataset.create_tuple_iterator(output_numpy=True, **more)
values = lambda rows: [row[0].tolist() for row in rows]
report = lambda *found: print(json.dumps(found), flush=True)
"""


def trainer(source):
    return PRELUDE + textwrap.dedent(source)


def reported(folder, source, *arguments, **options):
    """Runs a trainer of its own. Returns what it gave to `report`, then its stderr."""
    status, out, err = run_script(folder, trainer(source), *arguments, **options)
    assert status == 0, err
    return *json.loads(out), err

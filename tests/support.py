"""Helpers that many tests share."""

import contextlib
import hashlib
import os
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil

import mdpipe as ds


def wait_until(condition, message="the condition never held", timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, message() if callable(message) else message
        time.sleep(0.005)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def leftovers():
    """This process's children that belong to a pipeline, and its descriptors of shared memory."""
    found = []
    with open(f"/proc/self/task/{os.getpid()}/children") as file:
        for pid in map(int, file.read().split()):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline") as command:
                found += [f"pid {pid}"] * ("mdpipe._runtime" in command.read())
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found += [f"fd {fd}"] * ("mdpipe-" in os.readlink(f"/proc/self/fd/{fd}"))
    return found


def plain(value):
    """A value as something that == compares, with dtypes and shapes."""
    if isinstance(value, np.ndarray):
        content = [plain(each) for each in value.flat] if value.dtype.hasobject else value.tobytes()
        return str(value.dtype), value.shape, content
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def digest(rows):
    return hashlib.sha256(repr([plain(row) for row in rows]).encode()).hexdigest()


def rows_of(dataset, epochs=1):
    """Every item of the given epochs, in one list."""
    with dataset.create_tuple_iterator(num_epochs=epochs, output_numpy=True) as iterator:
        return [row for _ in range(epochs) for row in iterator]


def first_column(dataset, epochs=1):
    return [row[0].tolist() for row in rows_of(dataset, epochs)]


def numbers(count, shuffle=False, **arguments):
    return ds.NumpySlicesDataset(np.arange(count), "x", shuffle=shuffle, **arguments)


@contextlib.contextmanager
def debug_mode(on=True):
    before = ds.config.get_debug_mode()
    ds.config.set_debug_mode(on)
    try:
        yield
    finally:
        ds.config.set_debug_mode(before)


def start_script(folder, source, *arguments, **options):
    """A trainer of its own, with no main guard, whose output the test reads."""
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": folder}
    return subprocess.Popen([sys.executable, "-u", str(path), *map(str, arguments)], **pipes | options)


def run_script(folder, source, *arguments, **options):
    """Returns the exit status, stdout and stderr."""
    with start_script(folder, source, *arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    return process.returncode, out, err

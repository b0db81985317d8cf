"""Profiles for the tests: of real pipelines, and invented ones."""

import time

import numpy as np
from support import numbers

import mdpipe as ds
from mdpipe._metrics.window import Budget, OpWindow, Verdict, Window
from mdpipe._report.recording import Recording
from mdpipe._tune.actions import Action

HOSTILE = "</script><img src=x onerror=alert(1)>\"'&amp;<!--"
SLOW_OP = "MapOp(ID:3)"


def waiting(name="fetch"):
    def function(value):
        time.sleep(0.004)
        return value

    function.__name__ = name
    return function


def data_bound(source=None, name="fetch"):
    """Its map waits, and may have four workers; the trainer does nothing, so it stays the bottleneck."""
    source = numbers(10_000) if source is None else source
    ds.config.set_num_parallel_workers(1)
    return source.map(waiting(name), max_workers=4).batch(4)


def read_until_tuned(iterator):
    """Until the slow op has grown, and a while after."""
    for _ in iterator:
        if iterator.stats().ops[-2].num_parallel_workers == 4:
            break
    for _ in range(100):
        next(iterator)
    return iterator.stats()


def hostile_files(folder):
    """A source whose path and column are markup."""
    path = folder / "<img src=y onerror=alert(2)>\udcff.txt"
    path.write_text("row\n" * 10_000)
    source = ds.TextFileDataset(str(path), shuffle=False).rename("text", HOSTILE)
    return source.map(lambda text: np.int32(len(str(text))), HOSTILE)


def invented(path, windows, decide_every=10**9, names=("Source", "Other", "Zip"), window_s=0.1):
    """A recording of two sources and a zip. The second source is remote, and the bottleneck."""
    recording = Recording(str(path), None, "0.1.0")
    feed = recording.attach(dict.fromkeys(names, "given " + names[0]), "model")
    first, second, last = names
    workers = 1
    for at in range(1, windows + 1):
        work = {"rows": 80, "chunks": 10, "busy_s": 0.05, "cpu_s": 0.04, "worker_bytes": 2**23}
        ops = (
            OpWindow(first, (), 1, 2, occupancy=1.9, ring_bytes=2**30 if at == 7 else 2**20, **work),
            OpWindow(second, (), workers, 2, remote=True, occupancy=0.1 * (at % 7), **work),
            OpWindow(last, (first, second), 1, 2, sequential=True, **work),
        )
        window = Window(0.0, window_s, ops, epoch=at // 1000, steps=10, trainer_wait_s=window_s / 3)
        actions = []
        if at % decide_every == 0:
            actions = [Action(second, "num_parallel_workers", workers, workers % 5 + 1, f"{last} {at}")]
            workers = actions[0].new
        advice = tuple((name, 1, 2) for name in names)
        text = f"Data is the bottleneck: no remote cores are left for {second}."
        verdict = Verdict(text, second, window, Budget(2.0, 2**32, 256, remote_cores=4.0), advice)
        feed.record(recording.began_s + at * window_s, window, actions, verdict)
    feed.close()
    return recording

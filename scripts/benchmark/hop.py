"""What the runtime itself costs, and how that grows. Rewrites the tables of docs/costs.md. Linux only."""

from __future__ import annotations

import argparse
import mmap
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

import mdpipe as ds

from . import quiet, usage
from .options import DOCS

PAGE = DOCS / "costs.md"
CHUNK_ROWS = 32
Turn = Callable[[float], dict[str, float]]


def interleave(turns: dict[str, Turn], rounds: int, seconds: float) -> dict[str, dict[str, float]]:
    """The median of each figure, after one round of warm-up."""
    results = [{name: turn(seconds) for name, turn in turns.items()} for _ in range(rounds + 1)][1:]
    return {
        name: {key: median(each[name][key] for each in results) for key in results[0][name]} for name in turns
    }


@dataclass(frozen=True)
class Shape:
    """A source, then maps that cast one small column and leave the others alone."""

    rows: int = 32_000
    row_bytes: int = 1000
    columns: int = 2
    maps: int = 2
    workers: int = 1


@contextmanager
def pipeline(shape: Shape) -> Iterator[Turn]:
    data = {"label": np.arange(shape.rows), "data": np.zeros((shape.rows, shape.row_bytes), np.uint8)}
    data |= {f"extra{n}": np.zeros(shape.rows, np.int8) for n in range(shape.columns - 2)}
    dataset = ds.NumpySlicesDataset(data, num_parallel_workers=1).repeat()
    for number in range(shape.maps):
        cast = ds.transforms.TypeCast(np.int64 if number % 2 else np.int32)
        dataset = dataset.map(cast, "label", num_parallel_workers=shape.workers)
    ds.config._set(chunk_units=CHUNK_ROWS)
    iterator = dataset.batch(CHUNK_ROWS, num_parallel_workers=1).create_tuple_iterator(output_numpy=True)
    ds.config._set(chunk_units=None)

    def turn(seconds: float) -> dict[str, float]:
        stats = iterator.stats()
        groups = {
            "supervisor": [stats.supervisor_pid],
            "maps": [pid for op in stats.ops[1:-1] for pid in op.pids],
        }
        before, chunks, end = (
            usage.cpu_seconds([*groups["supervisor"], *groups["maps"]]),
            0,
            time.monotonic() + seconds,
        )
        while time.monotonic() < end:
            next(iterator)
            chunks += 1
        used = {
            name: usage.cpu_between(before, usage.cpu_seconds(pids)) / chunks for name, pids in groups.items()
        }
        share = used["supervisor"] / (shape.maps + 3)  # the source, the maps, the batch and the delivery
        return {"hop": used["maps"] / shape.maps + share, "supervisor": share}

    with iterator:
        next(iterator)
        yield turn


@contextmanager
def bare_hop() -> Iterator[Turn]:
    """One process writes a record batch to shared memory and says so; the other reads it and answers."""
    memory, (ours, theirs) = mmap.mmap(-1, 1 << 20), socket.socketpair()
    reader = os.fork()
    if not reader:
        ours.close()
        while message := theirs.recv(4096):
            batch = pa.ipc.open_stream(pa.py_buffer(memory)[: pickle.loads(message)]).read_next_batch()
            theirs.send(pickle.dumps(len(batch.column("label").to_numpy())))
        os._exit(0)
    theirs.close()

    def turn(seconds: float) -> dict[str, float]:
        before, chunks, end = usage.cpu_seconds([os.getpid(), reader]), 0, time.monotonic() + seconds
        while time.monotonic() < end:
            batch = pa.record_batch({"label": np.arange(CHUNK_ROWS).astype(np.int32)})
            sink = pa.FixedSizeBufferWriter(pa.py_buffer(memory))
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            ours.send(pickle.dumps(sink.tell()))
            pickle.loads(ours.recv(4096))
            chunks += 1
        return {"all": usage.cpu_between(before, usage.cpu_seconds([os.getpid(), reader])) / chunks}

    try:
        yield turn
    finally:
        ours.close()
        os.waitpid(reader, 0)


def hops(rounds: int, seconds: float) -> str:
    base = Shape()
    shapes = {
        "the base": base,
        "10× the rows": replace(base, rows=320_000),
        "10× the row size": replace(base, row_bytes=10_000),
        "10× the columns": replace(base, columns=20),
        "100× the columns": replace(base, columns=200),
        "10× the maps": replace(base, maps=20),
        "10× the workers": replace(base, workers=10),
    }
    with ExitStack() as stack:
        turns = {"bare": stack.enter_context(bare_hop())}
        turns |= {name: stack.enter_context(pipeline(shape)) for name, shape in shapes.items()}
        found = interleave(turns, rounds, seconds)
    bare, share_s = found.pop("bare")["all"], found["the base"]["supervisor"]
    lines = [
        "| Pipeline | A hop, µs | Over the bare hop |",
        "|---|--:|--:|",
        *(f"| {name} | {f['hop'] * 1e6:.0f} | {f['hop'] / bare:.2f} |" for name, f in found.items()),
        "",
        f"The bare hop took {bare * 1e6:.0f} µs. With a core to itself, the supervisor's ceiling is "
        f"{1 / share_s:,.0f} chunks a second, over all ops.",
    ]
    return "\n".join(lines)


@contextmanager
def ready_batch(data: dict[str, Any], size: int) -> Iterator[Turn]:
    dataset = ds.NumpySlicesDataset(data, num_parallel_workers=1).batch(size, num_parallel_workers=1).repeat()

    def turn(seconds: float) -> dict[str, float]:
        waits = []
        for _ in range(3):
            rows = -1
            while rows != (rows := sum(op.rows for op in iterator.stats().ops)):  # until the rings are full
                time.sleep(0.1)
            began = time.perf_counter()
            batch = next(iterator)
            waits.append(time.perf_counter() - began)
            del batch
        return {"wait": median(waits)}

    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        next(iterator)
        yield turn


def ready_batches(rounds: int, seconds: float) -> str:
    cases = {
        "2 MB": {"x": np.ones((8, 250_000), np.uint8)},
        "200 MB": {"x": np.ones((8, 25_000_000), np.uint8)},
        "200 small columns": {f"c{n}": np.arange(8) for n in range(200)},
    }
    with ExitStack() as stack:
        found = interleave(
            {name: stack.enter_context(ready_batch(data, 8)) for name, data in cases.items()}, rounds, seconds
        )
    rows = [
        f"| {name} | {f['wait'] * 1e6:.0f} | {f['wait'] / found['2 MB']['wait']:.2f} |"
        for name, f in found.items()
    ]
    return "\n".join(["| Batch | Wait, µs | Over 2 MB |", "|---|--:|--:|", *rows])


def stragglers(rounds: int, seconds: float) -> str:
    workers, row_s = 8, 0.005

    def wait(x: Any) -> Any:
        time.sleep(row_s * (100 if x % 100 == 50 else 1))
        return x

    def turn(iterator: Any, _: float) -> dict[str, float]:
        for _row in range(400):  # what was prefetched during the other's turn
            next(iterator)
        began = time.monotonic()
        for _row in range(1600):
            next(iterator)
        return {"rate": 1600 / (time.monotonic() - began)}

    dataset = ds.NumpySlicesDataset(np.arange(10**6), shuffle=False).map(wait, num_parallel_workers=workers)
    with (
        dataset.create_tuple_iterator() as ordered,
        dataset.create_tuple_iterator(ordered=False) as unordered,
    ):
        found = interleave(
            {"in order": partial(turn, ordered), "`ordered=False`": partial(turn, unordered)},
            min(rounds, 3),
            0,
        )
    ideal = workers / (row_s * 1.99)
    rows = [f"| {name} | {f['rate']:.0f} | {f['rate'] / ideal:.0%} |" for name, f in found.items()]
    return "\n".join(["| Delivery | Rows a second | Of the ideal |", "|---|--:|--:|", *rows])


def resuming(rounds: int, seconds: float) -> str:
    dataset = ds.GeneratorDataset(range(10**7 + 10**6), "x").map(lambda x: x + 1).batch(10)

    def turn(step: int, _: float) -> dict[str, float]:
        with dataset.create_tuple_iterator() as iterator:
            iterator._run._at.step = step
            state = iterator.state_dict()
        began = time.monotonic()
        with dataset.create_tuple_iterator() as iterator:
            iterator.load_state_dict(state)
            next(iterator)
            return {"s": time.monotonic() - began}

    found = interleave({"10": partial(turn, 1), "10,000,000": partial(turn, 10**6)}, rounds, 0)
    rows = [f"| {name} | {f['s']:.2f} | {f['s'] / found['10']['s']:.2f} |" for name, f in found.items()]
    return "\n".join(["| Row | Seconds to the first batch | Over row 10 |", "|---|--:|--:|", *rows])


SECTIONS = {"hops": hops, "ready": ready_batches, "stragglers": stragglers, "resuming": resuming}


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench.py hop", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.4)
    parser.add_argument("--write", action="store_true", help=f"also rewrite {PAGE.name}")
    chosen = parser.parse_args()
    refused = False
    for name in chosen.sections:
        watch = usage.Watch()
        table = SECTIONS[name](chosen.rounds, chosen.seconds)
        print(table, end="\n\n", flush=True)
        refused |= chosen.write and not quiet.record(PAGE, name, table, watch)
    return int(refused)


if __name__ == "__main__":
    sys.exit(main())

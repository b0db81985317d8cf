"""Times one library's transforms for `bench.py transforms`: a request on each line, and its answer."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from collections.abc import Callable

import cv2
import numpy as np

REPEATS = 16  # of the transform in one map, so that the source's cost is a small part


def cpu_s(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def photo(side: int) -> np.ndarray:
    """Smooth colours with some noise, short of the full range."""
    random = np.random.default_rng(0)
    smooth = cv2.resize(random.uniform(40, 200, (6, 6, 3)), (side, side), interpolation=cv2.INTER_LINEAR)
    return (smooth + random.normal(0, 6, smooth.shape)).astype(np.uint8)


def main(library: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the library prints is no answer
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cv2.setNumThreads(1)
    ds = importlib.import_module(library)
    ds.config.set_num_parallel_workers(1)
    if library == "mdpipe":
        ds.config.set_debug_mode(True)  # the same ops, in this process, whose CPU time is read
        ds.config._set(chunk_units=64)  # as in a pool; debug mode would take a row at a time

    def drain(data: object) -> float:
        return cpu_s(lambda: sum(1 for _ in data.create_tuple_iterator(num_epochs=1, output_numpy=True)))

    def measure(case: str, side: int, calls: int, mapped: bool) -> float:
        transform, image = eval(case, {"v": ds.vision}), photo(side)
        repeats = REPEATS if transform(image).shape == image.shape else 1
        if not mapped:
            return cpu_s(lambda: sum(transform(image).ndim for _ in range(calls))) / calls
        rows = np.stack([image] * max(1, calls // repeats))
        source = ds.NumpySlicesDataset(rows, ["image"], shuffle=False)
        bare = drain(source)
        return (drain(source.map([transform] * repeats, "image")) - bare) / (len(rows) * repeats)

    for line in sys.stdin:
        print(measure(*json.loads(line)), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

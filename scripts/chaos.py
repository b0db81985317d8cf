"""Run random pipelines under fire, and compare every item with debug mode's.

    python scripts/chaos.py --seed 0 --kills 1000

A thread kills workers and templates, and stops and continues any process of the pipeline. Between items,
the trainer resizes pools and rings, and saves and restores its position. The seed fixes the pipelines and
the draws; where a signal lands depends on timing. MDPIPE_PORTABLE=1 selects the portable transport.

Every third pipeline has a cache, in memory or in a folder, whose writers are killed like any other worker.
It is compared with the same pipeline without the cache.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import gc
import json
import logging
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import mdpipe as ds

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import random_pipelines
from support import alive, debug_mode, leftovers, plain, wait_until

EPOCHS = 2
HANG_S = 120
KILLS_PER_ITEM = 3  # a pipeline that is killed again and again before it gives anything ends in an error
KILLS_PER_PIPELINE = 120  # at most; a short run spreads its few over a whole pipeline
DISTURBANCES_PER_PIPELINE = 8


class Fire(threading.Thread):
    """Signals this process's own descendants, while it has credit."""

    def __init__(self, seed: int, tally: Counter[str]) -> None:
        super().__init__(daemon=True)
        self.credit = 0
        self.seen: set[int] = set()
        self.over = threading.Event()
        self._chance = random.Random(seed)
        self._tally = tally

    def run(self) -> None:
        while not self.over.wait(self._chance.uniform(0, 0.01)):
            if self.credit > 0:
                with contextlib.suppress(psutil.Error, IndexError):  # it ended by itself
                    self._strike()

    def _strike(self) -> None:
        chance, children = self._chance, psutil.Process().children()
        templates = [child for child in children if "_runtime.worker.template" in " ".join(child.cmdline())]
        workers = [worker for template in templates for worker in template.children() if alive(worker.pid)]
        self.seen.update(each.pid for each in children + workers)
        with contextlib.ExitStack() as stopped:
            if chance.random() < 0.3:
                process = chance.choice(chance.choice([children, workers]))
                process.suspend()
                stopped.callback(process.resume)
                self._tally["stops"] += 1
                time.sleep(chance.uniform(0, 0.03))
            kind = "templates killed" if chance.random() < 0.04 else "workers killed"
            running = [worker for worker in workers if worker.status() == psutil.STATUS_RUNNING]
            victims = (
                templates if kind == "templates killed" else chance.choice([running, workers]) or workers
            )
            chance.choice(victims).kill()
            self._tally[kind] += 1
            self.credit -= 1


def kills(tally: Counter[str]) -> int:
    return tally["workers killed"] + tally["templates killed"]


def heavy(x: Any) -> Any:
    """Slow enough to be killed at work, and large enough to be lent to the trainer and not copied."""
    time.sleep(0.001)
    return np.resize(x, 9000) + ds.rng().integers(1000)


def steady(x: Any) -> Any:
    time.sleep(0.001)
    return np.resize(x, 3000 + int(x) % 2)


def with_and_without_cache(chance: random.Random, folder: str) -> tuple[ds.Dataset, ds.Dataset]:
    count = chance.randint(50, 400)
    if chance.random() < 0.5:
        source = ds.NumpySlicesDataset(np.arange(count), "x")
    else:
        for part in range(3):
            Path(folder, f"{part}.txt").write_text("".join(f"{n}\n" for n in range(part, count, 3)))
        order = chance.choice([ds.Shuffle.FILES, ds.Shuffle.GLOBAL])
        source = ds.TextFileDataset(f"{folder}/*.txt", shuffle=order).map(int, "text", "x")
    before = source.filter(lambda x: x % 5).map(steady)
    cached = before.cache(chance.choice([None, folder]), chance.choice([None, None, 2 << 20]))
    return cached.map(heavy), before.map(heavy)


def configure(chance: random.Random) -> ds.Dataset:
    mode = chance.choice(["RETURN", "RETURN", "SKIP", "REPLACE"])
    ds.config.set_seed(chance.randrange(2**32))
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode[mode])
    ds.config.set_max_bad_row_share(1)
    ds.config.set_enable_autotune(chance.random() < 0.3)
    ds.config.set_num_parallel_workers(chance.randint(1, 3))
    ds.config.set_prefetch_size(chance.randint(1, 4))
    dataset = random_pipelines.build(chance.randrange(2**32), chance.choice([2, 10]), mode != "RETURN")
    stateful = any(node.traits.stateful for node in dataset._node.walk())  # a take may not cut it short
    return dataset.map(heavy).take(300) if chance.random() < 0.5 and not stateful else dataset


def start(dataset: ds.Dataset) -> Any:
    return dataset.create_tuple_iterator(output_numpy=True)


def disturb(dataset: ds.Dataset, iterator: Any, chance: random.Random, tally: Counter[str]) -> Any:
    if chance.random() < 0.7:
        name = chance.choice(iterator.stats().ops).name
        try:
            iterator.resize(name, chance.randint(1, 4), chance.randint(1, 6))
        except ValueError:  # a sequential op
            iterator.resize(name, None, chance.randint(1, 6))
        tally["resizes"] += 1
        return iterator
    state = json.loads(json.dumps(iterator.state_dict()))
    if chance.random() < 0.4:
        iterator.close()
        iterator = start(dataset)
    iterator.load_state_dict(state)
    tally["restores"] += 1
    return iterator


def run_pipeline(seed: int, most_kills: int, tally: Counter[str], folder: str) -> None:
    chance = random.Random(seed)
    dataset = reference = configure(chance)
    if seed % 3 == 2:
        dataset, reference = with_and_without_cache(chance, folder)
        tally["caches"] += 1
    try:
        with debug_mode(), start(reference) as iterator:
            expected = [item for _ in range(EPOCHS) for item in [*map(plain, iterator), None]]
    except ds.PipelineError as error:
        if "Every row" not in str(error):
            raise
        return
    descriptors = psutil.Process().num_fds()
    fire, held = Fire(seed, tally), {}
    iterator = start(dataset)
    fire.start()
    try:
        for step, wanted in enumerate(expected):
            faulthandler.dump_traceback_later(HANG_S, exit=True)
            if chance.random() < most_kills / 2 / len(expected):
                fire.credit = chance.randint(1, KILLS_PER_ITEM)
            if chance.random() < DISTURBANCES_PER_PIPELINE / len(expected):
                iterator = disturb(dataset, iterator, chance, tally)
            item = next(iterator, None)
            assert plain(item) == wanted, f"item {step} is {item}, which differs from debug mode's"
            if chance.random() < 0.1:
                held[step] = item
            tally["items"] += item is not None
            if fire.credit > 0:
                time.sleep(0.005)
    finally:
        fire.over.set()
        fire.join()
        iterator.close()
    del dataset, iterator  # a cache in memory lives as long as they do
    gc.collect()
    assert all(plain(item) == expected[step] for step, item in held.items()), "a held item has changed"
    wait_until(lambda: not leftovers() and not any(map(alive, fire.seen)), "something was left behind")
    assert psutil.Process().num_fds() <= descriptors, "a descriptor was left open"
    faulthandler.cancel_dump_traceback_later()
    tally["pipelines"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the first pipeline; the next has one more")
    parser.add_argument("--kills", type=int, default=1000, help="run pipelines until this many")
    options = parser.parse_args()
    logging.getLogger("mdpipe").addHandler(logging.NullHandler())
    tally: Counter[str] = Counter()
    for seed in count(options.seed):
        print(f"pipeline --seed {seed}, after {kills(tally)} kills", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            run_pipeline(seed, min(KILLS_PER_PIPELINE, options.kills), tally, folder)
        if kills(tally) >= options.kills:
            break
    print(json.dumps(dict(sorted(tally.items()))))


if __name__ == "__main__":
    main()

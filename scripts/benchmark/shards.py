"""Tar shards beside webdataset and LitData, and what a resume costs. It writes docs/shards.md.

    python scripts/bench.py shards [jpeg] [small] [resume]

It runs in a network namespace that has only loopback. The store is a mock that waits before each answer.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import mdpipe as ds

from . import environments, object_store, options, pages, quiet, shard_data, statistics, sweep, usage
from .catalogue import BATCH_SIZE, BUILT_IN, Job, Loader
from .contestant import Contestant

PARTS = ("jpeg", "small", "resume")
LATENCY_S = 0.02
SHARDS = f"{{000..{shard_data.JPEG_SHARDS - 1:03}}}.tar"
OURS, PEERS = Loader("", "shards_mdpipe", "mdpipe"), Loader("", "shards_peers", "shards")


@dataclass
class Entry:
    title: str
    loader: Loader
    url: str
    ops: str = ""
    warm_s: float = 1.0
    setting: str = "default"
    rates: list[float] = field(default_factory=list)
    cpu_us: list[float] = field(default_factory=list)


def _rate(turn: dict[str, float]) -> float:
    return turn["rows"] / turn["seconds"]


def _start(entry: Entry, contestant: Contestant, pipeline: str, seconds: float) -> None:
    def begin(setting: str) -> None:
        entry.setting = setting
        contestant.open(Job(pipeline, entry.url, setting + entry.ops))
        contestant.consume(entry.warm_s)

    def trial(setting: str) -> float:
        begin(setting)
        return _rate(contestant.turn(seconds))

    cores, best = len(os.sched_getaffinity(0)), "default"
    if entry.loader is PEERS:
        found = sweep.climb([[f"{each * cores // 2} processes" for each in (2, 3, 4, 8)]], trial)
        print(entry.title, {setting: round(rate) for setting, rate in found.rates.items()}, flush=True)
        if (best := found.best) == entry.setting:
            return
    begin(best)


def race(entries: list[Entry], pipeline: str, seconds: float, chosen: argparse.Namespace) -> str:
    """Each is stopped between its turns, so none reads ahead in another's. Ratios are to the first."""
    (logs := chosen.envs / "logs").mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        contestants = [Contestant(entry.loader, chosen.envs, logs / "shards.log") for entry in entries]
        for contestant in contestants:
            stack.callback(contestant.close)
        for contestant in contestants:
            contestant.call("ping")
        for entry, contestant in zip(entries, contestants):
            with contestant.awake():
                _start(entry, contestant, pipeline, seconds / 2)
        for _ in range(chosen.rounds):
            for entry, contestant in zip(entries, contestants):
                with contestant.awake():
                    turn = contestant.turn(seconds)
                entry.rates.append(_rate(turn))
                entry.cpu_us.append(1e6 * turn["cpu_s"] / turn["rows"])
    rows = []
    for entry in entries:
        ratio = statistics.paired_ratio(entries[0].rates, entry.rates)
        shown = "" if entry is entries[0] else f"{ratio.median:.2f}× ({ratio.low:.2f} to {ratio.high:.2f})"
        rows.append(
            [entry.title, entry.setting, f"{median(entry.rates):,.0f}", f"{median(entry.cpu_us):,.0f}", shown]
        )
    return pages.table(["Loader", "Setting", "Rows/s", "CPU µs a row", "The first line over it"], rows)


def jpeg(folder: Path, store: object_store.Store, chosen: argparse.Namespace) -> str:
    web = f"{store.url}/jpeg/{SHARDS}"
    entries = [
        Entry("mdpipe, `http://`", OURS, web),
        Entry("mdpipe, `http://` again (control)", OURS, web),
        Entry("mdpipe, `s3://`", OURS, f"s3://jpeg/{SHARDS}"),
        Entry("mdpipe, local disk", OURS, f"{folder}/jpeg/{SHARDS}"),
        Entry("webdataset, `http://`, simplejpeg and OpenCV", PEERS, web),
        Entry("webdataset, `http://`, Pillow and torchvision", PEERS, web, BUILT_IN),
        # It begins by filling its disk cache, which takes the cores for some seconds.
        Entry("LitData, `s3://`, its own format, simplejpeg and OpenCV", PEERS, "s3://litdata", warm_s=12),
    ]
    return race(entries, "jpeg", chosen.seconds, chosen)


def small(folder: Path, store: object_store.Store, chosen: argparse.Namespace) -> str:
    shards = f"{folder}/small/{SHARDS}"
    entries = [
        Entry("mdpipe", OURS, shards),
        Entry("mdpipe again (control)", OURS, shards),
        Entry("webdataset", PEERS, shards),
    ]
    return race(entries, "small", chosen.seconds / 2, chosen)


def _seconds_to(url: str, shuffle: bool, steps: int, state: Any = None) -> tuple[float, Any, list[int]]:
    """From making the dataset to the batch after `steps`; also the state before it, and its labels."""
    began = time.perf_counter()
    data = ds.WebDataset(url, shuffle=shuffle).batch(BATCH_SIZE)
    with data.create_dict_iterator(output_numpy=True) as batches:
        if state is not None:
            batches.load_state_dict(state)
        for _ in range(steps):
            next(batches)
        state, labels = batches.state_dict(), next(batches)["cls"].tolist()
        return time.perf_counter() - began, state, labels


def resume(folder: Path, store: object_store.Store, chosen: argparse.Namespace) -> str:
    ds.config.set_seed(0)
    rows = []
    for title, url, shuffle in [
        ("Photographs, `http://`, shuffled", f"{store.url}/jpeg/{SHARDS}", True),
        ("Photographs, `http://`, in order", f"{store.url}/jpeg/{SHARDS}", False),
        ("Small records, local, shuffled", f"{folder}/small/{SHARDS}", True),
    ]:
        with tempfile.TemporaryDirectory() as caches:
            os.environ["XDG_CACHE_HOME"] = f"{caches}/built"
            steps = len(ds.WebDataset(url)) // BATCH_SIZE
            for share in (0.3, 0.9):
                os.environ["XDG_CACHE_HOME"] = f"{caches}/first {share}"
                reading_s, state, labels = _seconds_to(url, shuffle, int(steps * share))
                rows.append([title, f"{share:.0%}", f"{reading_s:.2f}"])
                for cache in (f"none {share}", "built"):
                    os.environ["XDG_CACHE_HOME"] = f"{caches}/{cache}"
                    seconds, _, again = _seconds_to(url, shuffle, 0, state)
                    assert again == labels
                    rows[-1].append(f"{seconds:.2f}")
    head = [
        "Shards",
        "Place in the epoch",
        "Reading up to it, s",
        "Resume with no index, s",
        "With the index, s",
    ]
    return pages.table(head, rows)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench.py shards", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.5, help="length of a turn on photographs")
    parser.add_argument(
        "--scale", type=float, default=1, help="of each shard; a trial at another is not recorded"
    )
    parser.add_argument("--envs", type=Path, default=options.default_envs(), help="as for bench.py peers")
    chosen = parser.parse_args()
    if not set(chosen.parts) <= set(PARTS) or min(chosen.rounds, chosen.seconds) <= 0 or chosen.scale < 0.01:
        parser.error(f"the parts are {', '.join(PARTS)}; the numbers must be above zero")
    chosen.envs = chosen.envs.absolute()
    return chosen


def main() -> None:
    chosen = _parse()
    ours, peers = (environments.ensure(chosen.envs, name) for name in ("mdpipe", "shards"))
    if not object_store.is_isolated():
        command = object_store.isolated([sys.executable, "-m", "benchmark.shards", *sys.argv[1:]])
        os.execvp(command[0], command)
    photos, folder = chosen.envs / "data/jpeg", chosen.envs / f"data/shards-{chosen.scale:g}"
    if not photos.exists():
        subprocess.run([ours, "-m", "benchmark.data", "jpeg", photos], check=True)
    if not folder.exists():
        subprocess.run([peers, "-m", "benchmark.shard_data", folder, photos, str(chosen.scale)], check=True)
    with object_store.serving(folder, latency_s=LATENCY_S) as store:
        os.environ.update(
            AWS_ACCESS_KEY_ID=object_store.KEY,
            AWS_SECRET_ACCESS_KEY=object_store.SECRET,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_ENDPOINT_URL=store.url,
        )
        for part in chosen.parts or PARTS:
            watch = usage.Watch()
            print(text := {"jpeg": jpeg, "small": small, "resume": resume}[part](folder, store, chosen))
            if chosen.scale == 1:
                quiet.record(options.DOCS / "shards.md", part, text, watch)


if __name__ == "__main__":
    main()

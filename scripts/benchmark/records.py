"""MindRecord and TFRecord files beside MindSpore's own readers. It writes docs/records.md.

python scripts/bench.py records [MindRecord] [TFRecord]
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from . import environments, options, pages, quiet, statistics, sweep, usage
from .catalogue import Job, Loader
from .contestant import Contestant

WRITERS = {"MindRecord": "mindspore", "TFRecord": "tfdata"}
LOADERS = Loader("mdpipe", "records_mdpipe", "mdpipe"), Loader("MindSpore", "records_mindspore", "mindspore")
_PREFETCH = (16, 256)
_WARM_S = 0.2


def _rate(turn: dict[str, float]) -> float:
    return turn["rows"] / turn["seconds"]


def _check_equal(contestants: list[Contestant], pipeline: str, folder: str) -> None:
    """With one thread, MindSpore reads the files one after another, as mdpipe does."""
    found = []
    with tempfile.TemporaryDirectory() as temporary:
        for contestant in contestants:
            with contestant.awake():
                contestant.open(Job(pipeline, folder, "1 threads, prefetch 16"))
                contestant.call("save_first", path=(path := f"{temporary}/first.npz"))
            with np.load(path) as first:
                found.append([(each.dtype, each.shape, each.tobytes()) for each in first.values()])
    if found[0] != found[1]:
        raise SystemExit(f"{pipeline}: the first batches differ")


def race(
    ours: Contestant, theirs: Contestant, pipeline: str, folder: str, chosen: argparse.Namespace
) -> list[str]:
    """Each is stopped between its turns, so neither reads ahead in the other's."""

    def trial(setting: str) -> float:
        theirs.open(Job(pipeline, folder, setting))
        return _rate(theirs.turn(chosen.seconds / 2))

    if pipeline.endswith("in order"):
        _check_equal([ours, theirs], pipeline, folder)
    cores = len(os.sched_getaffinity(0))  # MindSpore refuses more threads than that
    threads = sorted({min(cores, 2**power) for power in range(8)})
    with theirs.awake():
        found = sweep.climb([[f"{n} threads, prefetch {rows}" for n in threads] for rows in _PREFETCH], trial)
        print(pipeline, {setting: round(rate) for setting, rate in found.rates.items()}, flush=True)
        theirs.open(Job(pipeline, folder, found.best))
    with ours.awake():
        ours.open(Job(pipeline, folder, "default"))
        ours.consume(_WARM_S)
    turns: list[list[dict[str, float]]] = [[], []]
    for _, (contestant, own) in itertools.product(range(chosen.rounds), zip((ours, theirs), turns)):
        with contestant.awake():
            own.append(contestant.turn(chosen.seconds))
    for contestant in (ours, theirs):
        with contestant.awake():
            contestant.call("close")
    rates = [list(map(_rate, own)) for own in turns]
    cpu_us = [median(1e6 * turn["cpu_s"] / turn["rows"] for turn in own) for own in turns]
    ratio = statistics.paired_ratio(*rates)
    return [
        pipeline.partition(", ")[2].capitalize(),
        *(f"{median(each):,.0f}" for each in rates),
        f"{ratio.median:.2f}× ({ratio.low:.2f} to {ratio.high:.2f})",
        " and ".join(f"{each:.0f}" for each in cpu_us),
        found.best.replace("1 threads", "1 thread"),
    ]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench.py records", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("formats", nargs="*", help="default: both")
    parser.add_argument("--rounds", type=int, default=3, help="fewer than 3 are not recorded")
    parser.add_argument("--seconds", type=float, default=1.0, help="length of a turn")
    parser.add_argument("--envs", type=Path, default=options.default_envs(), help="as for bench.py peers")
    chosen = parser.parse_args()
    if not set(chosen.formats) <= set(WRITERS) or min(chosen.rounds, chosen.seconds) <= 0:
        parser.error(f"the formats are {', '.join(WRITERS)}; the numbers must be above zero")
    chosen.envs = chosen.envs.absolute()
    return chosen


def _data(envs: Path, kind: str) -> Path:
    photos, folder = envs / "data/jpeg", envs / f"data/records-{kind}"
    if not photos.exists():
        subprocess.run(
            [environments.ensure(envs, "mdpipe"), "-m", "benchmark.data", "jpeg", photos], check=True
        )
    if not folder.exists():
        writer = environments.ensure(envs, WRITERS[kind])
        subprocess.run([writer, "-m", "benchmark.record_data", kind, folder, photos], check=True)
    return folder


def main() -> None:
    chosen = _parse()
    folders = {kind: _data(chosen.envs, kind) for kind in chosen.formats or WRITERS}
    (logs := chosen.envs / "logs").mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        os.environ["XDG_CACHE_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        contestants = [Contestant(loader, chosen.envs, logs / "records.log") for loader in LOADERS]
        for contestant in contestants:
            stack.callback(contestant.close)
            contestant.call("ping")
        for kind, folder in folders.items():
            watch = usage.Watch()
            lines = [
                race(*contestants, f"{kind}, {rows}, {order}", str(folder / rows), chosen)
                for rows, order in itertools.product(("tokens", "photos"), ("shuffled", "in order"))
            ]
            head = [
                kind,
                "mdpipe, rows/s",
                "MindSpore, rows/s",
                "Ratio",
                "CPU µs a row",
                "MindSpore's setting",
            ]
            print(text := pages.table(head, lines), flush=True)
            if chosen.rounds >= 3:
                quiet.record(options.DOCS / "records.md", kind, text, watch)


if __name__ == "__main__":
    main()

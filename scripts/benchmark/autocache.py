"""Measures AutoTune's cache of decoded images on `jpeg`, and rewrites the results in docs/cache.md.

It needs Linux, 8 GB of memory, and an idle machine for about three minutes. The peers' environments are those
of `bench.py peers`.
"""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from . import data, options, pages, quiet, race, statistics, sweep, usage
from .catalogue import BATCH_SIZE, BUILT_IN, LOADERS, PEERS, Job, Loader, ladders
from .contestant import Contestant

_CORES = len(os.sched_getaffinity(0))
_OURS = Loader("mdpipe", "with_mdpipe_caching", "mdpipe")
_TFDATA_CACHED = Loader("tf.data with `cache()`", "with_tfdata_cached", "tfdata")
_PIXEL_BYTES = 3 * data.PHOTO_HEIGHT * data.PHOTO_WIDTH
_OFF, _ALL, _HALF = "Cache off", "All images fit", "Room for half"


def _ratio(ours: list[float], theirs: list[float]) -> str:
    found = statistics.paired_ratio(ours, theirs)
    return f"{found.median:.2f} [{found.low:.2f}, {found.high:.2f}]"


class Bench:
    def __init__(self, chosen: argparse.Namespace, stack: ExitStack) -> None:
        self.chosen, self._stack = chosen, stack
        self.folder = race.data_folder(chosen, f"jpeg-distinct-{chosen.images}")
        self.steps = chosen.images // BATCH_SIZE
        self.ours = {_OFF: "auto 0", _ALL: "auto", _HALF: f"auto {chosen.images * _PIXEL_BYTES // 2}"}

    def _start(self, loader: Loader) -> Contestant:
        log = self.chosen.envs / "logs" / f"autocache-{loader.module}.log"
        log.parent.mkdir(exist_ok=True)
        contestant = self._stack.enter_context(closing(Contestant(loader, self.chosen.envs, log)))
        with contestant.awake():
            contestant.call("ping")
        return contestant

    def _open(self, contestant: Contestant, setting: str) -> None:
        contestant.open(Job("jpeg", self.folder, setting))

    def _rate(self, contestant: Contestant, seconds: float) -> float:
        turn = contestant.turn(seconds)
        return turn["rows"] / turn["seconds"]

    def cold(self) -> str:
        """Fresh pipelines, timed from their first batch."""
        contestant = self._start(_OURS)
        epochs: dict[str, tuple[list[float], list[float]]] = {_OFF: ([], []), _ALL: ([], [])}
        for number in range(self.chosen.rounds):
            for name in sorted(epochs, reverse=bool(number % 2)):
                with contestant.awake():
                    self._open(contestant, self.ours[name])
                    for rates, steps in zip(epochs[name], (self.steps - 1, self.steps)):
                        rates.append(steps * BATCH_SIZE / contestant.call("take", count=steps))
                    contestant.call("close")
        rows = [
            (f"Epoch {number}", f"{median(off):,.0f}", f"{median(on):,.0f}", _ratio(on, off))
            for number, off, on in zip((1, 2), epochs[_OFF], epochs[_ALL])
        ]
        return pages.table(("Cold, images a second", _OFF, _ALL, "Ratio"), rows)

    def _best_peer(
        self, loader: Loader, settings: list[list[str]], fill: int = 0
    ) -> tuple[Contestant, str, float]:
        contestant = self._start(loader)

        def rate(setting: str) -> float:
            self._open(contestant, setting)
            contestant.call("take", count=fill)
            return self._rate(contestant, self.chosen.seconds * 0.7)

        with contestant.awake():
            found = sweep.climb(settings, rate)
            print(loader.title, found.rates, flush=True)
            if found.best != list(found.rates)[-1]:
                rate(found.best)
        return contestant, f"{loader.title}, {found.best}", found.rates[found.best]

    def warm(self) -> str:
        """From the third epoch on, in interleaved turns."""
        peers = [self._best_peer(LOADERS[name], _settings(name)) for name in self.chosen.peers]
        fastest, peer, _ = max(peers, key=lambda each: each[2])
        for other, _, _ in peers:
            if other is not fastest:
                other.close()
        threads = [["auto" + BUILT_IN], [f"{_CORES} threads{BUILT_IN}"]]
        cached, rival, _ = self._best_peer(_TFDATA_CACHED, threads, self.steps // 4)
        live, digests = {peer: fastest, rival: cached}, set()
        for name, setting in self.ours.items():
            live[name] = contestant = self._start(_OURS)
            with contestant.awake():
                self._open(contestant, setting)
                contestant.call("take", count=2 * self.steps - 1)
                digests.add(contestant.call("digest", count=self.steps))
        if len(digests) != 1:
            raise SystemExit("The third epoch's bytes differ with the cache")
        rates: dict[str, list[float]] = {name: [] for name in live}
        for number in range(self.chosen.rounds + 2):
            for name in list(live)[:: -1 if number % 2 else 1]:
                with live[name].awake():
                    rates[name].append(self._rate(live[name], self.chosen.seconds))
        rows = [(name, f"{median(rates[name]):,.0f}", "", "") for name in (_ALL, _HALF)]
        rows += [
            (
                name,
                f"{median(rates[name]):,.0f}",
                *(_ratio(rates[ours], rates[name]) for ours in (_ALL, _HALF)),
            )
            for name in (_OFF, peer, rival)
        ]
        head = "Warm", "Images a second", f"*{_ALL}* over this", f"*{_HALF}* over this"
        same = "The third epoch's bytes were the same in all three of mdpipe's settings."
        return f"{pages.table(head, rows)}\n{same}\n"


def _settings(peer: str) -> list[list[str]]:
    """Its own tuner, and each kind of pool with a worker a core and with half as many again."""
    return [each[:2] for each in ladders(peer, "jpeg", _CORES) if each[0].startswith(("auto", f"{_CORES} "))]


def main() -> int:
    sections = ["cold", "warm"]
    parser = argparse.ArgumentParser(prog="bench.py autocache", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=sections, default=sections)
    add("--images", type=int, default=3200, help="in an epoch")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=1.0, help="of one turn")
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--envs", type=Path, default=options.default_envs(), help="holds the environments and the data")
    add("--dry-run", action="store_true", help="print the results, and leave the docs alone")
    chosen, refused = parser.parse_args(), False
    for section in chosen.only:
        with ExitStack() as stack:
            bench, watch = Bench(chosen, stack), usage.Watch()
            text = f"{getattr(bench, section)()}\nMeasured on {race.machine()}."
            print(f"{section}\n\n{text}\n", flush=True)
            if not chosen.dry_run:
                refused |= not quiet.record(options.DOCS / "cache.md", section, text, watch)
    return int(refused)


if __name__ == "__main__":
    sys.exit(main())

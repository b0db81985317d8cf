#!/usr/bin/env python3
"""mdpipe's DataLoader with num_workers="auto", against torch's at its best count, in alternating turns.

Run it with a Python that has torchvision and mdpipe's dependencies. It takes about three minutes, and
rewrites the table in docs/from-dataloader.md.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmark.catalogue import Job
from benchmark.contestant import Contestant, LoaderFailed
from benchmark.environments import REPOSITORY
from benchmark.statistics import DISTURBED_SHARE, paired_ratio

PAGE = REPOSITORY / "docs" / "from-dataloader.md"
CORES = len(os.sched_getaffinity(0))
# The target ratio, torch's worker counts to try, seconds a turn, and seconds for the tuner to settle.
WORKLOADS = {
    "cifar224": (1.15, sorted({CORES, CORES + 1, 2 * CORES}), 1.5, 2.0),
    "remote": (0.9, [64, 128, 256], 3.0, 15.0),
}
HEAD = (
    "| Workload | mdpipe, rows/s | torch, rows/s (workers) | Ratio (range) | Target "
    "| mdpipe, MB | torch, MB |\n|---|---|---|---|---|---|---|"
)


def rate(turn: dict[str, float]) -> float:
    return turn["rows"] / turn["seconds"]


def measure(name: str, rounds: int, logs: Path) -> tuple[str, float]:
    """A row of the table, and the share of the machine that other programs took."""
    target, counts, turn_s, settle_s = WORKLOADS[name]

    def contestant(title: str) -> closing[Contestant]:
        return closing(Contestant("mdpipe", logs, logs / f"{title}.log", sys.executable, "drop_in"))

    with contestant("torch") as theirs, contestant("mdpipe") as ours:
        swept = {}
        for count in counts:
            theirs.open(Job(name, "", f"{count} processes"))
            theirs.call("consume", seconds=0.5, read_all=False)
            swept[count] = rate(theirs.turn(turn_s))
        best = max(swept, key=swept.__getitem__)
        print(f"{name}: torch's rows/s by workers: { {n: round(r) for n, r in swept.items()} }", flush=True)
        if best != counts[-1]:
            theirs.open(Job(name, "", f"{best} processes"))
            theirs.call("consume", seconds=0.5, read_all=False)
        theirs.rest()
        with ours.awake():
            ours.open(Job(name, "", "auto"))
            ours.call("consume", seconds=settle_s, read_all=False)
        turns: dict[Contestant, list[dict[str, float]]] = {ours: [], theirs: []}
        memory: dict[Contestant, list[int]] = {ours: [], theirs: []}
        for number in range(rounds):
            for each in (theirs, ours) if number % 2 else (ours, theirs):
                with each.awake():
                    turns[each].append(each.turn(turn_s))
                    if number == rounds - 1 or name != "remote":  # hundreds of workers take seconds to count
                        memory[each].append(each.memory_bytes())
    rates = [[rate(turn) for turn in turns[each]] for each in (ours, theirs)]
    ratio = paired_ratio(*rates)
    cells = [
        f"`{name}`",
        f"{median(rates[0]):,.0f}",
        f"{median(rates[1]):,.0f} ({best})",
        f"{ratio.median:.2f} ({ratio.low:.2f} to {ratio.high:.2f})",
        f"{target:g}: {'met' if ratio.median >= target else 'missed'}",
        *(f"{median(memory[each]) / 1e6:,.0f}" for each in (ours, theirs)),
    ]
    return f"| {' | '.join(cells)} |", median(turn["foreign"] for each in turns.values() for turn in each)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, help="one workload; the page is left alone")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-write", action="store_true", help="leave the page alone")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    libraries = f"torch {version('torch')}, torchvision {version('torchvision')}"
    with tempfile.TemporaryDirectory() as folder:
        try:
            results = [
                measure(n, options.rounds, Path(folder)) for n in WORKLOADS if options.only in (None, n)
            ]
        except LoaderFailed as error:
            print(*(log.read_text() for log in Path(folder).glob("*.log")), error, sep="\n", file=sys.stderr)
            return 1
    foreign = max(share for _, share in results)
    conditions = f"Medians of {options.rounds} rounds on {CORES} cores, with {libraries}."
    if foreign > DISTURBED_SHARE:
        conditions += f" Other programs took {foreign:.0%} of the machine, so these figures are not reliable."
    table = "\n".join([HEAD, *(row for row, _ in results), "", conditions])
    print(table)
    if not options.only and not options.no_write:
        marked = re.compile(r"(?s)(?<=<!-- measured -->\n).*?(?=<!-- end of measured -->)")
        partial = PAGE.with_suffix(".partial")
        partial.write_text(marked.sub(lambda _: table + "\n", PAGE.read_text()))
        partial.replace(PAGE)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""The command line."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from .catalogue import LOADERS, WORKLOADS
from .environments import REPOSITORY


def default_envs() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MDPIPE_BENCH_ENVS") or cache / "mdpipe" / "bench")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench.py", description="Measure mdpipe beside other loaders.")
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--loaders", nargs="+", choices=LOADERS, default=list(LOADERS), help="default: all")
    add("--rounds", type=int, default=5, help="turns that each loader gets on a workload (default: 5)")
    add("--seconds", type=float, default=0.7, help="length of a turn (default: 0.7)")
    add(
        "--sweep",
        choices=("missing", "again", "only", "never"),
        default="missing",
        help="find the peers' best settings where none is remembered (the default), find them again, "
        "find the missing ones and stop, or fall back on one worker a core",
    )
    add("--cifar", type=Path, metavar="DIR", help="CIFAR-10 binary files, in place of generated ones")
    add("--jpeg", type=Path, metavar="DIR", help="JPEG files, a folder a class, in place of generated ones")
    add("--text", type=Path, metavar="DIR", help="Parquet files with a `text` column, likewise")
    add(
        "--envs",
        type=Path,
        metavar="DIR",
        default=default_envs(),
        help="holds environments, data, sweeps and logs (default: $MDPIPE_BENCH_ENVS, or the user's cache)",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        default=REPOSITORY / "docs",
        help="where benchmarks.json, .md and .svg are updated (default: docs)",
    )
    add("--report-only", action="store_true", help="measure nothing; draw the page from the saved results")
    chosen = parser.parse_args(arguments)
    if sys.platform != "linux":
        parser.error("the benchmark reads CPU time and memory from Linux's /proc")
    if sys.version_info < (3, 11):
        parser.error("the benchmark needs Python 3.11 or later, as its tokeniser does")
    if chosen.rounds < 1 or not chosen.seconds > 0:
        parser.error("--rounds and --seconds must be above zero")
    for folder in (chosen.cifar, chosen.jpeg, chosen.text):
        if folder is not None and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    chosen.envs = chosen.envs.absolute()
    return chosen

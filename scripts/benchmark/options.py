"""The command line."""

from __future__ import annotations

import argparse
import math
import os
import sys
from pathlib import Path

from .catalogue import LOADERS, WORKLOADS
from .environments import REPOSITORY

DOCS = REPOSITORY / "docs"


def _workload(name: str) -> str:
    return "remote" if name == "remote-untuned" else name  # the untuned peers are rows of `remote`


def default_envs() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MDPIPE_BENCH_ENVS") or cache / "mdpipe" / "bench")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench.py [peers]",
        description="Measure mdpipe beside other loaders.",
        epilog="docs/benchmarks.md lists the other commands, each of which has its own --help.",
    )
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        type=_workload,
        choices=WORKLOADS,
        default=list(WORKLOADS),
        help="default: all",
    )
    add("--loaders", nargs="+", choices=LOADERS, default=list(LOADERS), help="default: all")
    add("--rounds", type=int, default=5, help="turns that each loader gets on a workload (default: 5)")
    add("--seconds", type=float, default=0.7, help="length of a turn (default: 0.7)")
    add(
        "--minutes",
        type=float,
        default=math.inf,
        help="run fewer rounds, but at least 3, to end in this time",
    )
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
        default=DOCS,
        help="where benchmarks.json, .md and .svg and README.md are updated (default: the checkout's)",
    )
    add("--turbojpeg", type=Path, metavar="FILE", help="libturbojpeg.so.0, 3.1 or later, for a row of `jpeg`")
    add("--report-only", action="store_true", help="measure nothing; draw the page from the saved results")
    add("--prepare", action="store_true", help="install the environments, generate the data, and stop")
    add("--baseline", type=Path, metavar="DIR", help="also run mdpipe from this source tree, and compare")
    add("--allow-busy", action="store_true", help="accept disturbed turns, for a trial; needs --out")
    chosen = parser.parse_args(arguments)
    if sys.platform != "linux":
        parser.error("the benchmark reads CPU time and memory from Linux's /proc")
    if sys.version_info < (3, 11):
        parser.error("the benchmark needs Python 3.11 or later, as its tokeniser does")
    if chosen.rounds < 1 or not chosen.seconds > 0 or not chosen.minutes > 0:
        parser.error("--rounds, --seconds and --minutes must be above zero")
    for folder in (chosen.cifar, chosen.jpeg, chosen.text):
        if folder is not None and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    chosen.envs, chosen.out = chosen.envs.absolute(), chosen.out.resolve()
    chosen.workloads = list(dict.fromkeys(chosen.workloads))
    if chosen.allow_busy and chosen.out == DOCS:
        parser.error("a disturbed run is not recorded in the docs: give --out with --allow-busy")
    chosen.loaders = [loader for loader in chosen.loaders if loader != "baseline"]
    if chosen.turbojpeg is None:
        chosen.loaders = [loader for loader in chosen.loaders if loader != "regions"]
    elif not chosen.turbojpeg.is_file():
        parser.error(f"{chosen.turbojpeg} is not a file")
    else:
        chosen.turbojpeg = chosen.turbojpeg.resolve()
    if chosen.baseline is not None:
        if not (chosen.baseline / "mdpipe" / "__init__.py").is_file():
            parser.error(f"{chosen.baseline} holds no mdpipe package")
        chosen.baseline = chosen.baseline.resolve()
        chosen.loaders += ["mdpipe", "control", "baseline"]
    return chosen

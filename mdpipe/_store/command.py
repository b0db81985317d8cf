"""`python -m mdpipe cache`."""

from __future__ import annotations

import argparse
import os
import time
from typing import Any

from mdpipe._metrics.text import printable
from mdpipe._store import folder as folders


def add_to(commands: Any) -> None:
    parser = commands.add_parser("cache", help="list or clear the caches in a folder")
    parser.add_argument("folder", metavar="FOLDER", nargs="?", help="default: that of the user's cache")
    parser.add_argument("--clear", action="store_true", help="delete them; other files in the folder stay")
    parser.add_argument(
        "--unused-for", metavar="DAYS", type=float, help="only those that no job has opened since"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.unused_for is not None and not arguments.unused_for >= 0:
        raise ValueError(f"--unused-for must be 0 or more days, not {arguments.unused_for}")
    folder = arguments.folder or folders.default_folder()
    entries = folders.entries(folder) if arguments.folder or os.path.isdir(folder) else []
    if arguments.unused_for is not None:
        entries = [each for each in entries if time.time() - each.used_at >= 86_400 * arguments.unused_for]
    for entry in entries:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used_at))
        name = os.path.basename(entry.path)
        print(f"{entry.nbytes / 2**20:>10,.1f} MiB  {when}  {name}  {printable(entry.about)}")
        if arguments.clear:
            folders.delete(entry)
    mib = sum(entry.nbytes for entry in entries) / 2**20
    total = f"{len(entries):,} cache{'s' * (len(entries) != 1)}, {mib:,.1f} MiB"
    print(f"{'Deleted ' * arguments.clear}{total}, in {printable(folder)}")
    return 0

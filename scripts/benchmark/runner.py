"""Runs the chosen workloads, and saves and publishes the results. It runs in mdpipe's environment."""

from __future__ import annotations

import argparse
import compileall
import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import environments, options, pages, report, store
from .quiet import Disturbed
from .race import Race


def _run(race: Race, results: Path, allowed_s: float) -> bool:
    """Whether all went well. A disturbed workload, or one that mdpipe failed, keeps its earlier result."""
    try:
        with contextlib.closing(race), tempfile.TemporaryDirectory() as samples:
            race.run(Path(samples), allowed_s)
    except Disturbed as error:
        print(f"{race.name} is NOT RECORDED: {error}", flush=True)
        return False
    if "error" in race.records.get("mdpipe", {}):
        print(f"{race.name} is NOT RECORDED: mdpipe failed", flush=True)
    elif race.chosen.sweep != "only":
        store.merge(results, {race.name: race.result()})
        print(f"\n{report.summary({race.name: race.result()})}", flush=True)
    return not any("error" in record for record in race.records.values())


def main(chosen: argparse.Namespace) -> int:
    results, readme = chosen.out / "benchmarks.json", chosen.out / "README.md"
    if chosen.out == options.DOCS:
        readme = environments.REPOSITORY / "README.md"
    races = [] if chosen.report_only else [Race(name, chosen) for name in chosen.workloads]
    races = [race for race in races if race.loaders]
    for name in sorted({race.workload.loader(each).environment for race in races for each in race.loaders}):
        environments.ensure(chosen.envs, name)
    for tree in filter(None, (environments.REPOSITORY, chosen.baseline)):
        compileall.compile_dir(tree / "mdpipe", quiet=1)  # as pip has done for the peers
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=environments.REPOSITORY, check=True)  # and as it would for mdpipe
    if chosen.prepare:
        return 0
    # Refuse a damaged file before measuring, not after.
    store.load(results)
    pages.around(chosen.out / "benchmarks.md", "results")
    pages.around(readme, "speed")
    began, failed, compared = time.perf_counter(), [], {}
    try:
        for number, race in enumerate(races):
            left_s = 60 * chosen.minutes - (time.perf_counter() - began)
            share = race.workload.length / sum(each.workload.length for each in races[number:])
            if not _run(race, results, share * left_s):
                failed.append(race.name)
            compared[race.name] = race.records
            print(report.against_baseline({race.name: race.records}), end="")
            print(f"{race.name} ended {time.perf_counter() - began:.0f} s into the run\n", flush=True)
    finally:
        if chosen.sweep != "only" and (saved := store.load(results)):
            report.publish(chosen.out, readme, saved)
        print(report.against_baseline(compared), end="")
    if failed:
        print(f"To repeat what failed: --workloads {' '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that stopped loaders are ended too
    sys.exit(main(options.parse(sys.argv[1:])))

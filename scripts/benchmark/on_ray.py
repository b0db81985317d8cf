"""Measure mdpipe's Ray back end beside Ray Data. See docs/ray.md, or run with --help."""

import argparse
import os
import sys
from pathlib import Path

from . import environments, loopback, options


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="bench.py ray", description="Measure mdpipe beside Ray Data, on two loopback nodes."
    )
    add = parser.add_argument
    add("--rounds", type=int, default=5, help="turns that each loader gets on a workload (default: 5)")
    add("--seconds", type=float, default=4.0, help="length of a turn (default: 4)")
    add("--envs", type=Path, default=options.default_envs(), metavar="DIR", help="as for bench.py")
    add("--python", help="a Python that has ray[data] and mdpipe's needs, in place of a new environment")
    add("--page", type=Path, default=options.DOCS / "ray.md", help="the page to update")
    chosen = parser.parse_args()
    if chosen.rounds < 1 or not chosen.seconds > 0:
        parser.error("--rounds and --seconds must be above zero")
    chosen.envs = chosen.envs.absolute()
    if loopback.is_isolated():
        from . import ray_race

        sys.exit(ray_race.main(chosen))
    python = chosen.python or environments.ensure(chosen.envs, "ray")
    command = loopback.isolated(python, ["-m", "benchmark.on_ray", *sys.argv[1:]])
    if command is None:
        parser.error("Ray is run in a network namespace, and `unshare` cannot make one here")
    os.execvpe(command[0], command, environments.variables())


if __name__ == "__main__":
    main()

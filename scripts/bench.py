#!/usr/bin/env python3
"""Measure mdpipe beside other loaders. See docs/benchmarks.md, or run with --help."""

import os
import sys

from benchmark import environments, options


def main() -> None:
    chosen = options.parse(sys.argv[1:])
    python = environments.ensure(chosen.envs, "mdpipe")
    command = [python, "-m", "benchmark.runner", *sys.argv[1:]]
    os.execve(python, command, environments.variables())


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""The same as `bench.py loader`."""

import sys

import bench

if __name__ == "__main__":
    bench.main(["loader", *sys.argv[1:]])

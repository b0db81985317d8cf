#!/usr/bin/env python3
"""The same as `bench.py tuner`."""

import sys

import bench

if __name__ == "__main__":
    bench.main(["tuner", *sys.argv[1:]])

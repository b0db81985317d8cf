#!/usr/bin/env python3
"""The same as `bench.py stream`."""

import sys

import bench

if __name__ == "__main__":
    bench.main(["stream", *sys.argv[1:]])

#!/usr/bin/env python3
"""The same as `bench.py ray`."""

import sys

import bench

if __name__ == "__main__":
    bench.main(["ray", *sys.argv[1:]])

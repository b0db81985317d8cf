#!/usr/bin/env python3
"""The same as `bench.py hop`."""

import sys

import bench

if __name__ == "__main__":
    bench.main(["hop", *sys.argv[1:]])

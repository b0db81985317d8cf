"""The demo's command line. It loads no NumPy."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys

from mdpipe._util.checks import check_int, check_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mdpipe.demo",
        description="Train a small network on CIFAR-10 while AutoTune speeds up its input pipeline. "
        "With no --data and no download in the cache, the images are a generated stand-in.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", metavar="DIR", help="read CIFAR-10 from this folder")
    source.add_argument("--download", action="store_true", help="fetch CIFAR-10 (170 MB) into your cache")
    add = parser.add_argument
    add("--epochs", type=int, default=3, metavar="N", help="default: 3")
    add("--batch-size", type=int, default=32, metavar="N", help="default: 32")
    add("--model", choices=("mlp", "resnet"), default="mlp", help="a NumPy network, or a PyTorch ResNet")
    add("--policy", choices=("model", "classic"), help="AutoTune's policy (default: the library's)")
    add("--no-autotune", action="store_true", help="stay at one worker an op and depth 1")
    add("--no-sink", action="store_true", help="train outside sink mode, where AutoTune does nothing")
    add("--no-augment", action="store_true", help="the bare ModelZoo pipeline: no colour jitter or cutout")
    add("--storage-latency-ms", type=float, default=0.0, metavar="MS", help="simulate a wait for each row")
    add("--json", metavar="FILE", help="write step times, losses, the accuracy and the final tree")
    add("--report", metavar="FILE", help="write the profiler's page; the name must end in .html")
    return parser


def _check_writable(flag: str, path: str) -> None:
    """Refuse now what would otherwise fail after the training."""
    folder = os.path.dirname(os.path.realpath(path))
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if not path or os.path.isdir(path) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise ValueError(f"{flag} must name a file that can be written, not {path!r}")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        check_int("--epochs", options.epochs, 1, 10_000)
        check_int("--batch-size", options.batch_size, 1, 4096)
        check_number("--storage-latency-ms", options.storage_latency_ms, 0, 10_000)
        for flag, path in (("--json", options.json), ("--report", options.report)):
            if path is not None:
                _check_writable(flag, path)
    except ValueError as error:
        parser.error(str(error))
    if options.report is not None and not options.report.endswith(".html"):
        parser.error(f"--report must end in .html, not {options.report!r}")
    if options.model == "resnet" and importlib.util.find_spec("torch") is None:
        parser.error(f"--model resnet needs PyTorch: {sys.executable} -m pip install torch")
    return options

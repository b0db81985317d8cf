"""Checks that a loader did the job. Run as `python -m benchmark.check PIPELINE FOLDER SAMPLE.npz...`.

It prints a JSON list: for each sample, null or what is wrong. Loaders draw their own random numbers,
so each row is checked to be one that the pipeline could give, and the draws to vary.
"""

from __future__ import annotations

import functools
import itertools
import json
import sys
from typing import Any

import cv2
import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from . import work
from .catalogue import BATCH_SIZE

Array = NDArray[Any]


class Mismatch(Exception):
    pass


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise Mismatch(problem)


def _pixels(batch: work.Batch, side: int, mean: Any, std: Any) -> Array:
    """The images as they were before normalising: HWC, from 0 to 255."""
    images, labels = batch
    _require(images.shape == (BATCH_SIZE, 3, side, side), f"images have shape {images.shape}")
    _require(images.dtype == np.float32, f"images are {images.dtype}")
    _require(labels.dtype == np.int32, f"labels are {labels.dtype}")
    _require(len(set(labels)) > 1 and np.any(np.diff(labels) % 10 != 1), "rows are not shuffled")
    return np.asarray(images.transpose(0, 2, 3, 1) * std + mean, np.float32)


def _cifar(batch: work.Batch, folder: str, side: int) -> None:
    sources = work.cifar_records(folder)[0][:10, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    choices = list(itertools.product(range(9), range(9), (1, -1)))
    drawn = []
    for image, label in zip(255 * _pixels(batch, side, work.CIFAR_MEAN, work.CIFAR_STD), batch[1]):
        padded = np.pad(sources[label], ((4, 4), (4, 4), (0, 0))).astype(np.float32)
        crops = np.array([padded[y : y + 32, x : x + 32][:, ::flip] for y, x, flip in choices])
        best = np.abs(crops - cv2.resize(image, (32, 32))).sum((1, 2, 3)).argmin()
        error = np.abs(cv2.resize(crops[best], (side, side)) - image).max()
        _require(error < 1.5, f"an image is {error:.1f} grey levels from the nearest crop of its source")
        drawn.append(choices[best])
    _require(all(len(set(draws)) > 1 for draws in zip(*drawn)), "crops or flips do not vary")


def _jpeg(batch: work.Batch) -> None:
    areas, flips = [], set()
    steps = np.arange(work.SIDE)
    for image, label in zip(_pixels(batch, work.SIDE, work.JPEG_MEAN, work.JPEG_STD), batch[1]):
        across = np.polyfit(steps, image[..., 0].mean(0), 1)
        down = np.polyfit(steps, image[..., 1].mean(1), 1)
        red, green = np.meshgrid(np.polyval(across, steps), np.polyval(down, steps))
        error = np.abs(image - np.dstack([red, green, np.full_like(red, 25 * label)])).mean()
        _require(error < 2, f"an image is {error:.1f} grey levels, on average, from a crop of its source")
        areas.append(abs(across[0]) * down[0] * (work.SIDE / 255) ** 2)
        flips.add(across[0] < 0)
    _require(min(areas) > 0.07 and max(areas) < 1.03, f"crops cover {min(areas):.2f} to {max(areas):.2f}")
    _require(np.ptp(areas) > 0.3 and len(flips) == 2, "crops or flips do not vary")


def _numbers(batch: work.Batch, pipeline: str) -> None:
    (values,) = batch
    _require(values.shape == (BATCH_SIZE,) and values.dtype == np.int64, f"{values.dtype} {values.shape}")
    inputs = values % (1 << work.INPUT_BITS) - 1
    function = work.compute if pipeline == "python" else work.add_one
    _require(len(set(inputs)) == BATCH_SIZE and not np.any(inputs % 2), "rows repeat or missed the map")
    _require(values.tolist() == [function(value) for value in inputs], "values are wrong")


@functools.cache
def _token_streams(folder: str) -> list[bytes]:
    """The start of each file, where a first batch must come from."""
    tokenise = work.Tokenise(folder)
    groups = (
        next(pq.ParquetFile(path).iter_batches(512, columns=["text"])) for path in work.text_files(folder)
    )
    return [np.concatenate(tokenise(group["text"].to_pylist()), dtype=np.int64).tobytes() for group in groups]


def _text(batch: work.Batch, folder: str) -> None:
    (ids,) = batch
    _require(
        ids.shape == (BATCH_SIZE, work.BLOCK_TOKENS) and ids.dtype.kind in "iu", f"{ids.dtype} {ids.shape}"
    )
    blocks = {block.tobytes() for block in ids.astype(np.int64)}
    _require(len(blocks) == BATCH_SIZE, "blocks repeat")
    for block in blocks:
        _require(any(block in stream for stream in _token_streams(folder)), "a block is not in the corpus")


def problem(pipeline: str, folder: str, batch: work.Batch) -> str | None:
    try:
        if pipeline in work.FUNCTIONS:
            _numbers(batch, pipeline)
        elif pipeline == "text":
            _text(batch, folder)
        elif pipeline == "jpeg":
            _jpeg(batch)
        elif pipeline == "offload":
            _require(batch[0].dtype == np.uint8, f"images are {batch[0].dtype}")
            finished = ((batch[0] / 255 - work.CIFAR_MEAN) / work.CIFAR_STD).astype(np.float32)
            _cifar((finished.transpose(0, 3, 1, 2), batch[1]), folder, work.SIDE)
        else:
            _cifar(batch, folder, 32 if pipeline == "cifar32" else work.SIDE)
    except Mismatch as mismatch:
        return str(mismatch)
    return None


if __name__ == "__main__":
    samples = [tuple(np.load(path).values()) for path in sys.argv[3:]]
    print(json.dumps([problem(sys.argv[1], sys.argv[2], sample) for sample in samples]))

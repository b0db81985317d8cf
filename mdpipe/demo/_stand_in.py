"""Generated images in CIFAR-10's binary layout, which a network can learn to classify."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def _blobs(random: np.random.Generator, count: int, cells: int) -> NDArray[np.float32]:
    """Smooth colour fields, (count, 3, 32, 32): a coarse random grid, interpolated."""
    distance = np.abs(np.linspace(0, cells - 1, 32)[:, None] - np.arange(cells))
    spread = np.maximum(1 - distance, 0).astype(np.float32)
    return np.asarray(spread @ random.standard_normal((count, 3, cells, cells), np.float32) @ spread.T)


def write(folder: Path, train_rows: int = 10_000, test_rows: int = 2_000) -> None:
    """Each image is its class's pattern under a stronger one of its own, so the task is not trivial."""
    random = np.random.default_rng(0)
    patterns = 128 + 24 * _blobs(random, 10, cells=4)
    for name, count in (("data_batch_1.bin", train_rows), ("test_batch.bin", test_rows)):
        with open(folder / name, "wb") as file:
            for start in range(0, count, 1000):
                labels = random.integers(0, 10, min(1000, count - start), np.uint8)
                images = patterns[labels] + 56 * _blobs(random, len(labels), cells=6)
                pixels = images.clip(0, 255).astype(np.uint8).reshape(len(labels), -1)
                file.write(np.column_stack([labels, pixels]).tobytes())

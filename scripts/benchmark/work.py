"""The work that is plain Python, and the constants that every loader shares."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Batch = tuple[NDArray[Any], ...]

CIFAR_MEAN, CIFAR_STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
JPEG_MEAN, JPEG_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
CROP_AREA, CROP_RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
SIDE = 224
BLOCK_TOKENS = 512
INPUT_BITS = 24  # every function below keeps its input in these low bits, so that its result can be checked


def compute(value: Any) -> int:
    state = start = int(value)
    for step in range(8000):
        state = (state * 31 + step) % 65521
    return (state << INPUT_BITS) + start + 1


def add_one(value: Any) -> Any:
    return value + 1


def fetch(value: Any) -> Any:
    time.sleep(0.010)
    return value + 1


async def fetch_async(value: Any) -> Any:
    await asyncio.sleep(0.010)
    return value + 1


FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "python": compute,
    "tiny": add_one,
    "remote": fetch,
    "async": fetch_async,
}


def numbers(pipeline: str) -> NDArray[np.int64]:
    """Even numbers, so that a row which missed its map shows."""
    return 2 * np.arange(1_000_000 if pipeline == "tiny" else 100_000, dtype=np.int64)


def cifar_records(folder: str) -> list[NDArray[np.uint8]]:
    files = sorted(Path(folder).glob("data_batch_*.bin"))
    return [np.asarray(np.memmap(file, np.uint8, "r")).reshape(-1, 3073) for file in files]


def jpeg_files(folder: str) -> list[tuple[str, int]]:
    classes = sorted(path for path in Path(folder).iterdir() if path.is_dir())
    return [(str(file), label) for label, each in enumerate(classes) for file in sorted(each.iterdir())]


def text_files(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).glob("*.parquet")))


class Tokenise:
    """A list of texts in, a list of id lists out."""

    def __init__(self, folder: str) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).compile()

    def __call__(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]

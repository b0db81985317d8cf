"""Generates the data sets. Run as `python -m benchmark.data NAME FOLDER [TEXT_FOLDER]`.

A probe is a twin of an image data set in which an output shows which row and which crop it came from.
"""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from . import work

PHOTO_HEIGHT, PHOTO_WIDTH = 375, 500
KINDS = {"cifar224": "cifar", "offload": "cifar", "cifar32": "cifar", "jpeg": "jpeg", "text": "text"}
TOKENISER = "openai-community/gpt2"


def _write_cifar(folder: Path, files: int, distinct: int) -> None:
    random = np.random.default_rng(0)
    for number in range(1, files + 1):
        records = random.integers(0, 256, (distinct, 3073), np.uint8)
        records[:, 0] = np.arange(distinct) % 10
        np.tile(records, (10_000 // distinct, 1)).tofile(folder / f"data_batch_{number}.bin")


def _photo(random: np.random.Generator) -> NDArray[Any]:
    """Noise at several scales, which takes about 140 KB as a JPEG of quality 95."""
    image = np.full((PHOTO_HEIGHT, PHOTO_WIDTH, 3), 128.0)
    for cells, strength in ((4, 40), (20, 20), (100, 10)):
        coarse = random.normal(0, strength, (cells, cells, 3))
        image += cv2.resize(coarse, (PHOTO_WIDTH, PHOTO_HEIGHT), interpolation=cv2.INTER_CUBIC)
    image += random.normal(0, 23, (PHOTO_HEIGHT, PHOTO_WIDTH, 1))
    return image.clip(0, 255).astype(np.uint8)


def _ramps(label: int) -> NDArray[Any]:
    """Red is the position across, green the position down, and blue the label."""
    across, down = np.meshgrid(np.linspace(0, 255, PHOTO_WIDTH), np.linspace(0, 255, PHOTO_HEIGHT))
    return np.dstack([np.full_like(across, 25 * label), down, across]).round().astype(np.uint8)


def _write_jpeg(folder: Path, probe: bool) -> None:
    random = np.random.default_rng(0)
    distinct, names = (1, 16) if probe else (16, 1000)
    for label in range(10):
        paths = [folder / f"class{label}" / f"{number:04}.jpg" for number in range(names)]
        paths[0].parent.mkdir()
        for path in paths[:distinct]:
            cv2.imwrite(str(path), _ramps(label) if probe else _photo(random), [cv2.IMWRITE_JPEG_QUALITY, 95])
        for number in range(distinct, names):
            os.link(paths[number % distinct], paths[number])


def _write_distinct_jpeg(folder: Path, count: int) -> None:
    """No two files are alike, since a cache that goes by content would keep equal ones once."""
    random = np.random.default_rng(0)
    photos = [cv2.imencode(".jpg", _photo(random), [cv2.IMWRITE_JPEG_QUALITY, 95])[1] for _ in range(32)]
    for number in range(count):
        path, photo = folder / f"class{number % 10}" / f"{number:06}.jpg", photos[number % 32].tobytes()
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(photo[:20] + b"\xff\xfe\0\x0a%08d" % number + photo[20:])  # a comment, after JFIF's


def _write_corpus(folder: Path) -> None:
    """Documents of invented words, whose frequencies follow Zipf's law."""
    random = np.random.default_rng(0)
    syllables = [start + vowel for start in ("", *"bcdfghklmnprstvw", "st", "th") for vowel in "aeiou"]
    words = np.array(
        ["".join(random.choice(syllables, random.integers(1, 5))) for _ in range(30_000)], object
    )
    shares = 1 / np.arange(1, len(words) + 1)
    for number in range(8):
        lengths = random.integers(20, 400, 4000)
        drawn = random.choice(words, lengths.sum(), p=shares / shares.sum())
        texts = [" ".join(document) + "." for document in np.split(drawn, lengths.cumsum()[:-1])]
        pq.write_table(pa.table({"text": texts}), folder / f"part-{number}.parquet", row_group_size=1000)


def _write_text(folder: Path, given: str | None) -> None:
    from huggingface_hub import hf_hub_download

    if given is None:
        _write_corpus(folder)
    else:
        for path in map(Path, work.text_files(given)):
            (folder / path.name).symlink_to(path)
    if not work.text_files(str(folder)):
        raise SystemExit(f"{given} holds no .parquet file")
    shutil.copyfile(hf_hub_download(TOKENISER, "tokenizer.json"), folder / "tokenizer.json")


def generate(name: str, folder: Path, given: str | None = None) -> None:
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    if name == "text":
        _write_text(partial, given)
    elif name.startswith("jpeg-distinct-"):
        _write_distinct_jpeg(partial, int(name.rpartition("-")[2]))
    elif name.startswith("jpeg"):
        _write_jpeg(partial, probe=name == "jpeg-probe")
    else:
        _write_cifar(partial, *((1, 10) if name == "cifar-probe" else (5, 10_000)))
    partial.rename(folder)


if __name__ == "__main__":
    generate(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])

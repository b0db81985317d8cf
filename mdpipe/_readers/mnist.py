"""MNIST's idx files, plain or gzipped."""

from __future__ import annotations

import math
import os
import struct
from typing import IO

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.files import DataFile, Location, RemoteError, decompressed, digest
from mdpipe._readers.records import (
    HeldRecords,
    Joined,
    RecordReader,
    Records,
    check_unpacked,
    read_up_to,
    stored_records,
)
from mdpipe._shm.columns import Allocate, Values

# Test rows come first, as in MindSpore.
_PREFIXES = {"train": ("train",), "test": ("t10k",), "all": ("t10k", "train")}
_KINDS = {"images": 3, "labels": 1}


def _find(folder: Location, prefix: str, kind: str) -> Location | None:
    for suffix in ("", ".gz"):
        for joint in "-.":
            name = f"{prefix}-{kind}{joint}idx{_KINDS[kind]}-ubyte{suffix}"
            # Some unpackers put each file in a folder of the same name.
            for path in (folder / name, folder / name / name):
                if path.is_file() if path.remote else os.path.lexists(path.path) and not path.is_folder():
                    return path
    return None


def _read_shape(stream: IO[bytes], dimensions: int) -> tuple[int, ...]:
    header = stream.read(4 + 4 * dimensions)
    if len(header) < 4 + 4 * dimensions:
        raise ValueError("it ends inside its header")
    magic, *shape = struct.unpack(f">{1 + dimensions}I", header)
    if magic != 0x800 + dimensions:
        raise ValueError(f"its magic number is {magic}, not {0x800 + dimensions}")
    if not all(shape):
        raise ValueError(f"its header gives the empty shape {tuple(shape)}")
    return tuple(shape)


def _open_idx(file: DataFile, dimensions: int) -> tuple[Records, tuple[int, ...]]:
    """The records, and the shape of each."""
    try:
        with file.open() as raw, decompressed(raw) as stream:
            compressed = stream is not raw
            shape = _read_shape(stream, dimensions)
            size, offset = math.prod(shape), stream.tell()
            if compressed:
                check_unpacked("by its header it", size)
                data = read_up_to(stream, size + 1)
            held = len(data) if compressed else file.size - offset
            if held != size:
                amount = "more" if held > size else f"only {held}"
                raise ValueError(
                    f"its header gives the shape {shape}, or {size} bytes, but it holds {amount}"
                )
    except RemoteError:
        raise
    except Exception as error:  # Each decompressor has its own errors.
        raise ValueError(f"{file.path} is truncated, or is not an MNIST file: {error}") from error
    if compressed:
        return HeldRecords(file.path, np.frombuffer(data, np.uint8).reshape(shape[0], -1)), shape[1:]
    return stored_records(file, offset, shape[0], size // shape[0]), shape[1:]


def _find_pairs(root: Location, usage: str) -> list[tuple[DataFile, DataFile]]:
    # torchvision keeps the files in MNIST/raw.
    for folder in (root, *(root / inner for inner in ("raw", "MNIST/raw", "MNIST", "mnist"))):
        pairs = []
        for prefix in _PREFIXES[usage]:
            images, labels = (_find(folder, prefix, kind) for kind in _KINDS)
            if images and labels:
                pairs.append((images.file(), labels.file()))
            elif found := images or labels:
                missing = f"{prefix}-labels-idx1-ubyte" if images else f"{prefix}-images-idx3-ubyte"
                raise ValueError(f"{(folder / missing).path} is missing; {found.path} needs it")
        if pairs:
            return pairs
    expected = " or ".join((root / f"{each}-images-idx3-ubyte").path for each in _PREFIXES[usage])
    raise ValueError(f"found no MNIST files: expected {expected}, plain or gzipped")


class MnistReader(RecordReader):
    columns = ("image", "label")

    def __init__(self, folder: Location, usage: str) -> None:
        pairs = _find_pairs(folder, usage)
        parts, labels, shapes = [], [], set()
        for image_file, label_file in pairs:
            images, shape = _open_idx(image_file, 3)
            classes, _ = _open_idx(label_file, 1)
            if images.count != classes.count:
                raise ValueError(
                    f"{images.name} has {images.count} images, but {classes.name} has {classes.count} labels"
                )
            shapes.add(shape)
            if len(shapes) > 1:
                raise ValueError(f"{images.name} and {pairs[0][0].path} hold images of different sizes")
            parts.append(images)
            labels.append(classes.take((np.arange(classes.count), 0)))
        self._shape = (*shape, 1)
        self._records = Joined(parts, math.prod(shape))
        self._labels = np.concatenate(labels)
        self._fingerprint = digest(self._labels.data, *(images.identity() for images, _ in pairs))

    def labels(self, column: str) -> NDArray[np.uint8]:
        if column != "label":
            raise ValueError(f"class_column must be 'label', not {column!r}")
        return self._labels

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        images = allocate((len(indices), *self._shape), np.dtype(np.uint8))
        images[:] = self._records.take(indices).reshape(images.shape)
        labels = allocate((len(indices),), np.dtype(np.uint32))
        labels[:] = self._labels[indices]
        return [images, labels]

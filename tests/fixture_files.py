"""Writers of small data sets in the formats that the sources read. Each returns what it wrote."""

import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest


def real_data(name):
    """The folder `name` under MDPIPE_TEST_DATA. Skips the test when that is unset."""
    root = os.environ.get("MDPIPE_TEST_DATA")
    if not root:
        pytest.skip("MDPIPE_TEST_DATA is not set")
    return Path(root) / name


def _write_cifar(folder, stem, labels, layout, seed):
    Path(folder).mkdir(parents=True, exist_ok=True)
    rows = len(next(iter(labels.values())))
    images = np.random.default_rng(seed).integers(0, 256, (rows, 32, 32, 3), dtype=np.uint8)
    planes = images.transpose(0, 3, 1, 2).reshape(rows, 3072)
    if layout == "binary":
        np.column_stack([*labels.values(), planes]).astype(np.uint8).tofile(Path(folder) / f"{stem}.bin")
    else:
        batch = {b"data": planes, **{name: values.tolist() for name, values in labels.items()}}
        (Path(folder) / stem).write_bytes(pickle.dumps(batch, protocol=2))
    return images


def write_cifar10(folder, rows, stem="data_batch_1", layout="binary", seed=0):
    """One file of random images whose labels cycle 0..9. Returns (images, labels)."""
    labels = np.arange(rows, dtype=np.uint32) % 10
    return _write_cifar(folder, stem, {b"labels": labels}, layout, seed), labels


def write_cifar100(folder, rows, stem="train", layout="binary", seed=0):
    """Returns (images, coarse labels, fine labels)."""
    fine = np.arange(rows, dtype=np.uint32) * 7 % 100
    labels = {b"coarse_labels": fine // 5, b"fine_labels": fine}
    return _write_cifar(folder, stem, labels, layout, seed), fine // 5, fine


def write_mnist(folder, rows, prefix="train", compress=False, joint="-", seed=0):
    """One pair of idx files. Returns (images, labels)."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    images = np.random.default_rng(seed).integers(0, 256, (rows, 28, 28, 1), dtype=np.uint8)
    labels = np.arange(rows, dtype=np.uint8) % 10
    contents = {
        f"{prefix}-images{joint}idx3-ubyte": struct.pack(">4I", 2051, rows, 28, 28) + images.tobytes(),
        f"{prefix}-labels{joint}idx1-ubyte": struct.pack(">2I", 2049, rows) + labels.tobytes(),
    }
    for name, content in contents.items():
        if compress:
            name, content = name + ".gz", gzip.compress(content, mtime=0)
        (Path(folder) / name).write_bytes(content)
    return images, labels.astype(np.uint32)


def write_image_folder(folder, classes=("cat", "dog"), per_class=3, size=(12, 16), seed=0):
    """PNGs of random pixels, `size` being (height, width). Returns (paths, images, labels), in order."""
    from PIL import Image

    rng = np.random.default_rng(seed)
    paths, images, labels = [], [], []
    for label, name in enumerate(sorted(classes)):
        (Path(folder) / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            paths.append(Path(folder) / name / f"{number:04}.png")
            images.append(rng.integers(0, 256, (*size, 3), dtype=np.uint8))
            labels.append(label)
            Image.fromarray(images[-1]).save(paths[-1])
    return paths, images, np.array(labels, np.int32)

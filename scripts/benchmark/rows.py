"""The per-row code that the peers share. Each row is written straight into its batch."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import work
from .catalogue import BATCH_SIZE, Job

Image = NDArray[np.float32]


@functools.cache
def _opencv() -> Any:
    import cv2

    cv2.setNumThreads(0)  # the loader owns the parallelism
    return cv2


class Batches:
    """Batches by their number, which may be any: epoch follows epoch.

    A peer's task is a batch, which spares it the cost of scheduling and collating rows. The object is sent
    to a worker as its job, and opened again there.
    """

    def __init__(self, job: Job) -> None:
        self.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return open_batches, (self.job,)

    def __len__(self) -> int:
        """For loaders that need a length. They repeat after it."""
        return 200_000

    def __getitem__(self, number: int) -> work.Batch:
        raise NotImplementedError

    def deliver(self, results: Iterable[work.Batch]) -> Iterable[work.Batch]:
        """What the trainer takes, given the results of the tasks."""
        return results


class Numbers(Batches):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.values = work.numbers(job.pipeline).reshape(-1, BATCH_SIZE)
        self.function = work.FUNCTIONS[job.pipeline]

    def __getitem__(self, number: int) -> work.Batch:
        rows = map(self.function, self.values[number % len(self.values)])
        return (np.fromiter(rows, np.int64, BATCH_SIZE),)


@functools.lru_cache(maxsize=4)
def _shuffled(rows: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(epoch).permutation(rows)


class Images(Batches):
    rows: int
    dtype = np.dtype(np.float32)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        side = 32 if job.pipeline == "cifar32" else work.SIDE
        self.shape = (BATCH_SIZE, 3, side, side)

    def write(self, index: int, out: Image) -> int:
        """Fill `out` with the row's image and return its label."""
        raise NotImplementedError

    def fill(self, number: int, images: Image) -> NDArray[np.int32]:
        """Fill `images` with a batch and return its labels."""
        epoch, place = divmod(int(number), self.rows // BATCH_SIZE)
        indices = _shuffled(self.rows, epoch)[place * BATCH_SIZE : (place + 1) * BATCH_SIZE].tolist()
        return np.fromiter(map(self.write, indices, images), np.int32, BATCH_SIZE)

    def __getitem__(self, number: int) -> work.Batch:
        images = np.empty(self.shape, self.dtype)
        return images, self.fill(number, images)


class Cifar(Images):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        files = work.cifar_records(job.folder)
        pixels = [file[:, 1:].reshape(-1, 3, 32, 32) for file in files]
        self.places = [(images, row) for images in pixels for row in range(len(images))]
        self.labels = np.concatenate([file[:, 0] for file in files]).tolist()
        self.rows = len(self.labels)
        # Of a whole image's shape, since NumPy is slower when it broadcasts.
        mean, std = (
            np.repeat(each, 32 * 32).reshape(3, 32, 32) for each in (work.CIFAR_MEAN, work.CIFAR_STD)
        )
        self.scale, self.shift = (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)

    def write(self, index: int, out: Image) -> int:
        images, row = self.places[index]
        padded = np.zeros((3, 40, 40), np.uint8)
        padded[:, 4:36, 4:36] = images[row]
        top, rest = divmod(int(random.random() * 162), 18)
        left, flip = divmod(rest, 2)
        crop = padded[:, top : top + 32, left : left + 32]
        # Normalising commutes with bilinear resizing, and is far cheaper on the small image.
        small = out if out.shape == crop.shape else np.empty(crop.shape, np.float32)
        small[...] = crop[:, :, ::-1] if flip else crop
        small *= self.scale
        small += self.shift
        if small is not out:
            for plane, target in zip(small, out):
                _opencv().resize(plane, target.shape, dst=target)
        return int(self.labels[index])


class CifarBytes(Images):
    """Cropped, flipped and enlarged, as (H, W, C) bytes. A device would do the rest."""

    dtype = np.dtype(np.uint8)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.shape = (BATCH_SIZE, work.SIDE, work.SIDE, 3)
        records = np.concatenate(work.cifar_records(job.folder))
        self.images = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        self.labels, self.rows = records[:, 0].tolist(), len(records)

    def write(self, index: int, out: Image) -> int:
        padded = np.zeros((40, 40, 3), np.uint8)
        padded[4:36, 4:36] = self.images[index]
        top, rest = divmod(int(random.random() * 162), 18)
        left, flip = divmod(rest, 2)
        crop, cv2 = padded[top : top + 32, left : left + 32], _opencv()
        cv2.resize(cv2.flip(crop, 1) if flip else crop, out.shape[:2], dst=out)
        return int(self.labels[index])


class Jpeg(Images):
    def __init__(self, job: Job) -> None:
        import simplejpeg

        super().__init__(job)
        self.decode = simplejpeg.decode_jpeg
        self.files = work.jpeg_files(job.folder)
        self.rows = len(self.files)

    def write(self, index: int, out: Image) -> int:
        path, label = self.files[index]
        with open(path, "rb", buffering=0) as file:
            image = self.decode(file.read())
        augment_photo(image, out)
        return label


def augment_photo(image: NDArray[Any], out: Image) -> None:
    cv2 = _opencv()
    image = cv2.resize(_random_crop(image), (work.SIDE, work.SIDE))
    flip = random.random() < 0.5
    for plane, mean, std, target in zip(cv2.split(image), work.JPEG_MEAN, work.JPEG_STD, out):
        plane = cv2.flip(plane, 1) if flip else plane
        # One pass converts, scales and shifts.
        cv2.addWeighted(plane, 1 / std, plane, 0, -mean / std, dst=target, dtype=cv2.CV_32F)


def _random_crop(image: NDArray[Any]) -> NDArray[Any]:
    height, width = image.shape[:2]
    for _ in range(10):
        area = height * width * random.uniform(*work.CROP_AREA)
        ratio = math.exp(random.uniform(*map(math.log, work.CROP_RATIO)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            top, left = random.randint(0, height - down), random.randint(0, width - across)
            return image[top : top + down, left : left + across]
    return image


class Text(Batches):
    """A task is a Parquet row group, and gives all its whole blocks, which `deliver` cuts into batches."""

    def __init__(self, job: Job) -> None:
        import pyarrow.parquet as pq

        super().__init__(job)
        self.open_file: Callable[[str], Any] = pq.ParquetFile
        self.tokenise = work.Tokenise(job.folder)
        paths = work.text_files(job.folder)
        self.groups = sorted((n, path) for path in paths for n in range(pq.ParquetFile(path).num_row_groups))

    def __getitem__(self, number: int) -> work.Batch:
        group, path = self.groups[number % len(self.groups)]
        parts = self.open_file(path).iter_batches(256, [group], ["text"], use_threads=False)
        documents = itertools.chain.from_iterable(self.tokenise(part["text"].to_pylist()) for part in parts)
        ids = np.fromiter(itertools.chain.from_iterable(documents), np.int64)
        return (ids[: len(ids) - len(ids) % work.BLOCK_TOKENS].reshape(-1, work.BLOCK_TOKENS),)

    def deliver(self, results: Iterable[work.Batch]) -> Iterator[work.Batch]:
        blocks = np.empty((0, work.BLOCK_TOKENS), np.int64)
        for (more,) in results:
            blocks = np.concatenate([blocks, more])
            while len(blocks) >= BATCH_SIZE:
                yield (blocks[:BATCH_SIZE],)
                blocks = blocks[BATCH_SIZE:]


@functools.cache
def open_batches(job: Job) -> Batches:
    kinds = {"cifar224": Cifar, "offload": CifarBytes, "cifar32": Cifar, "jpeg": Jpeg, "text": Text}
    return kinds.get(job.pipeline, Numbers)(job)

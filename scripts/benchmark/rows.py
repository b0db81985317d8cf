"""The per-row code of the loaders that have no image ops of their own."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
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


def _normalise(plane: NDArray[Any], mean: float, std: float, out: Image) -> None:
    cv2 = _opencv()
    # One pass converts, scales and shifts.
    cv2.addWeighted(plane, 1 / std, plane, 0, -mean / std, dst=out, dtype=cv2.CV_32F)


class Rows:
    """An indexed data set. It is sent to a worker as its job, and opened again there."""

    shuffled = False

    def __init__(self, job: Job) -> None:
        self.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return open_rows, (self.job,)

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        raise NotImplementedError

    def batch(self, indices: Sequence[int]) -> work.Batch:
        return tuple(np.array(column) for column in zip(*map(self.__getitem__, indices)))

    def index_batches(self) -> Iterator[list[int]]:
        order = np.arange(len(self))
        while True:
            if self.shuffled:
                np.random.shuffle(order)
            for start in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
                yield order[start : start + BATCH_SIZE].tolist()


class NumberRows(Rows):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.values, self.function = work.numbers(job.pipeline), work.FUNCTIONS[job.pipeline]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return (self.function(self.values[index]),)


class ImageRows(Rows):
    shuffled = True

    @property
    def shape(self) -> tuple[int, int, int]:
        side = 32 if self.job.pipeline == "cifar32" else work.SIDE
        return 3, side, side

    def write(self, index: int, out: Image) -> int:
        """Fill `out` with the row's image and return its label."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        image = np.empty(self.shape, np.float32)
        return image, np.int32(self.write(index, image))


class CifarRows(ImageRows):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.files = work.cifar_records(job.folder)
        self.places = [(file, row) for file in self.files for row in range(len(file))]

    def __len__(self) -> int:
        return len(self.places)

    def write(self, index: int, out: Image) -> int:
        cv2 = _opencv()
        file, row = self.places[index]
        padded = np.zeros((3, 40, 40), np.uint8)
        padded[:, 4:36, 4:36] = file[row, 1:].reshape(3, 32, 32)
        top, rest = divmod(int(random.random() * 162), 18)
        left, flip = divmod(rest, 2)
        crop = padded[:, top : top + 32, left : left + 32]
        if flip:
            crop = np.ascontiguousarray(crop[:, :, ::-1])
        for plane, mean, std, target in zip(crop, work.CIFAR_MEAN, work.CIFAR_STD, out):
            if len(target) != 32:
                plane = cv2.resize(plane, target.shape)
            _normalise(plane, 255 * mean, 255 * std, target)
        return int(file[row, 0])


class JpegRows(ImageRows):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.files = work.jpeg_files(job.folder)

    def __len__(self) -> int:
        return len(self.files)

    def write(self, index: int, out: Image) -> int:
        cv2 = _opencv()
        path, label = self.files[index]
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
        image = cv2.resize(_random_crop(image), (work.SIDE, work.SIDE))
        planes, flip = reversed(cv2.split(image)), random.random() < 0.5  # OpenCV decodes to BGR
        for plane, mean, std, target in zip(planes, work.JPEG_MEAN, work.JPEG_STD, out):
            _normalise(cv2.flip(plane, 1) if flip else plane, mean, std, target)
        return label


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


@functools.cache
def open_rows(job: Job) -> Rows:
    if job.pipeline in work.FUNCTIONS:
        return NumberRows(job)
    return JpegRows(job) if job.pipeline == "jpeg" else CifarRows(job)


def pack(id_lists: Iterable[list[int]]) -> NDArray[np.int64]:
    """Whole blocks of tokens; the remainder is dropped, as is usual with Hugging Face `datasets`."""
    ids = np.fromiter(itertools.chain.from_iterable(id_lists), np.int64)
    return ids[: len(ids) - len(ids) % work.BLOCK_TOKENS].reshape(-1, work.BLOCK_TOKENS)

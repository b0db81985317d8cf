"""CIFAR-10 and CIFAR-100: the binary layout, the Python layout, or the archive of either."""

from __future__ import annotations

import logging
import os
import re
import tarfile
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mdpipe._kernels.libraries import opencv
from mdpipe._readers.array_pickle import load_dict
from mdpipe._readers.files import DataFile, Location, RemoteError, decompressed, digest, for_each, is_litter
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

_PLANE = 32 * 32
_PIXELS = 3 * _PLANE
_ARCHIVES = (".tar.gz", ".tgz", ".tar")


@dataclass(frozen=True)
class Edition:
    title: str
    labels: tuple[str, ...]
    classes: tuple[int, ...]
    train: str
    """A pattern for the names of training files, without `.bin`."""
    first: dict[str, str]
    """The first file of the training set, and of the test set."""
    folders: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.labels) + _PIXELS

    def wants(self, name: str, usage: str) -> bool:
        patterns = {"train": self.train, "test": self.first["test"]}
        pattern = patterns.get(usage) or "|".join(patterns.values())
        return re.fullmatch(rf"({pattern})(\.bin)?", name) is not None


CIFAR10 = Edition(
    "CIFAR-10",
    ("label",),
    (10,),
    r"data_batch_\d+",
    {"train": "data_batch_1", "test": "test_batch"},
    ("cifar-10-batches-bin", "cifar-10-batches-py"),
)
CIFAR100 = Edition(
    "CIFAR-100",
    ("coarse_label", "fine_label"),
    (20, 100),
    "train",
    {"train": "train", "test": "test"},
    ("cifar-100-binary", "cifar-100-python"),
)


def _count_records(edition: Edition, name: str, size: int) -> int:
    count, rest = divmod(size, edition.width)
    if not size:
        raise ValueError(f"{name} is empty")
    if rest:
        raise ValueError(
            f"{name} is truncated, or is not a {edition.title} file: "
            f"its {size} bytes are not a whole number of {edition.width}-byte records"
        )
    return count


def _from_pickle(edition: Edition, name: str, data: bytes) -> HeldRecords:
    try:
        batch = load_dict(data)
        pixels = batch["data"]
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (_PIXELS,) or not len(pixels):
            raise ValueError(f"its data is {pixels.dtype} {pixels.shape}, not uint8 (rows, {_PIXELS})")
        rows = np.empty((len(pixels), edition.width), np.uint8)
        rows[:, -_PIXELS:] = pixels
        for place, column in enumerate(edition.labels):
            labels = np.array([int(label) for label in batch[column + "s"]], np.int64)
            if len(labels) != len(rows) or labels.min() < 0 or labels.max() > 255:
                raise ValueError(f"its {column}s do not give a class for each of its {len(rows)} images")
            rows[:, place] = labels
    except Exception as error:  # Unpickling documents no closed set of errors.
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise ValueError(f"{name} is truncated, or is not a {edition.title} file: {cause}") from error
    return HeldRecords(name, rows)


def _in_order(edition: Edition, usage: str, where: str, names: Collection[str]) -> list[str]:
    """The files to read, of the binary layout if both are there. Refuses a gap in their numbers."""
    if not names:
        stems = [stem for split, stem in edition.first.items() if usage in (split, "all")]
        expected = " or ".join(os.path.join(where, stem + ".bin") for stem in stems)
        raise ValueError(f"found no {edition.title} files: expected {expected}, in either layout")
    suffix = ".bin" if any(name.endswith(".bin") for name in names) else ""
    chosen = [name for name in names if name.endswith(suffix)]
    numbers = {name: int(found[0]) for name in chosen if (found := re.search(r"\d+", name))}
    for expected_number, number in enumerate(sorted(numbers.values()), 1):
        if number > expected_number:
            missing = os.path.join(where, f"data_batch_{expected_number}{suffix}")
            raise ValueError(f"{missing} is missing, though data_batch_{number}{suffix} is there")
    return sorted(chosen, key=lambda name: (name not in numbers, numbers.get(name, 0), name))


def _from_archive(edition: Edition, usage: str, file: DataFile) -> list[Records]:
    found: dict[str, bytearray] = {}
    try:
        # tarfile's own gzip stream never checks the checksum.
        with file.open() as raw, decompressed(raw) as stream:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    name = os.path.basename(member.name)
                    if not member.isfile() or not edition.wants(name, usage):
                        continue
                    if name in found:
                        raise ValueError(f"it holds {name} twice")
                    check_unpacked("it", member.size + sum(map(len, found.values())))
                    content = archive.extractfile(member)
                    assert content is not None
                    found[name] = read_up_to(content, member.size)
            while stream.read(2**20):
                pass
    except RemoteError:
        raise
    except Exception as error:  # Each decompressor has its own errors.
        raise ValueError(f"{file.path} is truncated, or is not a {edition.title} archive: {error}") from error
    parts: list[Records] = []
    for name in _in_order(edition, usage, file.path, found):
        where, data = os.path.join(file.path, name), found.pop(name)
        if name.endswith(".bin"):
            count = _count_records(edition, where, len(data))
            parts.append(HeldRecords(where, np.frombuffer(data, np.uint8).reshape(count, -1)))
        else:
            parts.append(_from_pickle(edition, where, bytes(data)))
    return parts


def _from_file(edition: Edition, file: DataFile) -> Records:
    if file.path.endswith(".bin"):
        return stored_records(file, 0, _count_records(edition, file.path, file.size), edition.width)
    check_unpacked(file.path, file.size)
    with file.open() as stream:
        return _from_pickle(edition, file.path, stream.read())


def _names_in(edition: Edition, usage: str, folder: Location) -> list[str]:
    return [name for name in folder.entries()[1] if edition.wants(name, usage)]


def _is_folder(path: Location) -> bool:
    return not path.is_file() and path.is_folder()


def _resolve(edition: Edition, path: Location) -> Location:
    """The folder or archive that holds the data: `path` itself, or what a download left in it."""
    if not _is_folder(path) or _names_in(edition, "all", path):
        return path
    folders, files = ([path / name for name in names if not is_litter(name)] for names in path.entries())
    folders = [each for each in folders if each.remote or os.access(each.path, os.R_OK)]
    folders = [each for each in folders if _names_in(edition, "all", each)]
    official = [each for each in folders if each.name in edition.folders]
    if len(folders) > 1 and not official:
        names = ", ".join(each.path for each in folders)
        raise ValueError(f"several folders hold {edition.title} files; name one of {names}")
    prefix = edition.title.lower() + "-"
    archives = [each for each in files if each.name.startswith(prefix) and each.name.endswith(_ARCHIVES)]
    return (official or folders or archives or [path])[0]


class CifarReader(RecordReader):
    def __init__(self, edition: Edition, given: Location, usage: str) -> None:
        self.columns = ("image", *edition.labels)
        self._edition = edition
        found = _resolve(edition, given)
        path = found.path
        if _is_folder(found):
            names = _in_order(edition, usage, path, _names_in(edition, usage, found))
            files = [(found / name).file() for name in names]
            parts = for_each(lambda file: _from_file(edition, file), files, files)
        else:
            files = [found.file()]
            parts = _from_archive(edition, usage, files[0])
        self._records = Joined(parts, edition.width)
        self._fingerprint = digest(edition.title, len(self), usage, *(file.identity() for file in files))
        batches = [part for part in parts if os.path.basename(part.name).startswith("data_batch_")]
        if 1 < len(batches) < 5 and all(part.count == 10_000 for part in batches):
            message = "%s has %d of CIFAR-10's 5 training files: data_batch_%d is missing"
            logging.getLogger("mdpipe").warning(message, path, len(batches), len(batches) + 1)

    def labels(self, column: str) -> NDArray[np.uint8]:
        if column not in self._edition.labels:
            raise ValueError(f"class_column must be one of {list(self._edition.labels)}, not {column!r}")
        return self._records.byte_of_each(self._edition.labels.index(column))

    def prepare(self) -> None:
        opencv()

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        rows, count = self._records.take(indices), len(indices)
        images = allocate((count, 32, 32, 3), np.dtype(np.uint8))
        if count:
            planes = rows[:, -_PIXELS:].reshape(count, 3, _PLANE)
            # Six times as fast as NumPy's strided copy.
            opencv().merge([planes[:, 0], planes[:, 1], planes[:, 2]], images.reshape(count, _PLANE, 3))
        columns: list[Values] = [images]
        for place, classes in enumerate(self._edition.classes):
            labels = allocate((count,), np.dtype(np.uint32))
            labels[:] = rows[:, place]
            if count and labels.max() >= classes:
                name, record = self._records.find(int(indices[labels.argmax()]))
                raise ValueError(
                    f"{name} is damaged: record {record} has {self._edition.labels[place]} {labels.max()}, "
                    f"but {self._edition.title}'s run from 0 to {classes - 1}"
                )
            columns.append(labels)
        return columns

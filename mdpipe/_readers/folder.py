"""Images in one folder a class."""

from __future__ import annotations

import contextlib
import logging
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from mdpipe._kernels import decode_image, prepare_decode
from mdpipe._readers.contract import IndexedReader
from mdpipe._readers.files import Location, digest, is_litter
from mdpipe._readers.packed import PackedStrings
from mdpipe._shm.columns import Allocate, Values

if TYPE_CHECKING:
    from mdpipe._readers.remote.objects import RemoteLocation

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"),
)
_MAX_FILE_BYTES = 2**31


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((each for each in entries if not is_litter(each.name)), key=lambda each: each.name)
    except OSError as error:
        raise ValueError(f"{folder} cannot be read as a folder: {error.strerror}") from None


def _walk(folder: str, relative: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    """Relative paths of all files, by name. A broken link is kept, so that reading it is an error."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, f"{relative}/{entry.name}", (*ancestors, real))
        else:
            yield f"{relative}/{entry.name}"


def _check_size(path: str, size: int) -> None:
    if not size:
        raise ValueError(f"{path} is empty")
    if size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size} bytes; the limit for an image file is {_MAX_FILE_BYTES}")


def _class_folders(root: Location) -> list[str]:
    if root.remote:
        return [name for name in root.entries()[0] if not is_litter(name)]
    return [entry.name for entry in _entries(root.path) if entry.is_dir()]


def _trees(root: Location, names: list[str]) -> Iterator[Iterable[tuple[str, Any]]]:
    """For each folder, its files in one order wherever it lies, each with what a listing says of it."""
    if not root.remote:
        for name in names:
            paths = _walk(os.path.join(root.path, name), name, (os.path.realpath(root.path),))
            yield ((path, None) for path in paths)
        return
    for name, files in zip(names, cast("RemoteLocation", root).trees(names)):
        split = sorted(path.split("/") for path in files)
        kept = ("/".join(parts) for parts in split if not any(map(is_litter, parts)))
        yield [(f"{name}/{path}", files[path]) for path in kept]


class FolderReader(IndexedReader):
    columns = ("image", "label")

    def __init__(
        self,
        location: Location,
        suffixes: tuple[str, ...] | None,
        classes: Mapping[str, int] | None,
        decode: bool,
    ) -> None:
        root = self._root = location.path
        self._location, self._decode, self.remote = location, decode, location.remote
        folders = _class_folders(location)
        if not folders:
            raise ValueError(f"{root} has no subfolders; it must hold one folder of images for each class")
        if classes is None:
            classes = {name: label for label, name in enumerate(folders)}
        if missing := sorted(set(classes) - set(folders)):
            raise ValueError(f"class_indexing names folders that are not in {root}: {missing}")
        self.classes = {name: classes[name] for name in folders if name in classes}

        wanted, listed = suffixes or IMAGE_SUFFIXES, array("q")
        ends: list[int] = []
        skipped: Counter[str] = Counter()

        def paths() -> Iterator[bytes]:
            count = 0
            for files in _trees(location, list(self.classes)):
                for path, stat in files:
                    if path.lower().endswith(wanted):
                        count += 1
                        if self.remote:
                            listed.extend(stat[:2] if stat else (-1, 0))
                        yield os.fsencode(path)
                    else:
                        skipped[os.path.splitext(path)[1].lower() or "no extension"] += 1
                ends.append(count)

        self._paths = PackedStrings(paths())
        self._listed = np.frombuffer(listed, np.int64).reshape(-1, 2)  # each remote file's size and time
        self._ends = np.array(ends, np.int64)
        self._labels = np.array(list(self.classes.values()), np.int32)
        others = ", ".join(f"{count} with {suffix}" for suffix, count in skipped.most_common(5))
        if not len(self._paths):
            advice = f"; name others in `extensions` (found {others})" if skipped else ""
            raise ValueError(f"the folders in {root} hold no file that ends in {' '.join(wanted)}{advice}")
        if skipped and suffixes is None:
            message = (
                "%s: left out files that are not named as images (%s); `extensions` chooses what is read"
            )
            logging.getLogger("mdpipe").warning(message, root, others)

    def __len__(self) -> int:
        return len(self._paths)

    def fingerprint(self) -> str:
        return digest(self.classes, self._decode, self._paths.data.data, self._paths.bounds.data)

    def _full_paths(self, indices: NDArray[np.int64]) -> list[str]:
        names = map(os.fsdecode, self._paths.take(indices))
        return [
            (self._location / name).path if self.remote else os.path.join(self._root, name) for name in names
        ]

    def locate(self, index: int) -> str:
        return self._full_paths(np.array([index]))[0]

    def labels(self, column: str) -> NDArray[np.int32]:
        if column != "label":
            raise ValueError(f"class_column must be 'label', not {column!r}")
        return np.repeat(self._labels, np.diff(self._ends, prepend=0))

    def row_bytes(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        sizes = np.zeros(len(indices), np.int64)
        if self.remote:
            sizes = self._listed[indices, 0].clip(0)
        for place, path in enumerate(() if self.remote else self._full_paths(indices)):
            with contextlib.suppress(OSError):  # Reading the row reports it.
                sizes[place] = os.stat(path).st_size
        return sizes * 10 if self._decode else sizes  # A photograph's usual JPEG ratio.

    def prepare(self) -> None:
        if self._decode:
            prepare_decode()

    def _fetch(self, index: int) -> NDArray[np.uint8]:
        place = cast("RemoteLocation", self._location / os.fsdecode(self._paths.take(np.array([index]))[0]))
        size, modified_s = self._listed[index].tolist()
        if size >= 0:
            _check_size(place.path, size)
        data = place.read_listed(size, modified_s)
        _check_size(place.path, len(data))
        return self._decoded(place.path, np.frombuffer(bytearray(data), np.uint8))

    def _load(self, path: str) -> NDArray[np.uint8]:
        size = os.stat(path).st_size
        _check_size(path, size)  # Pipes and devices have size 0 too, and opening or reading one could block.
        with open(path, "rb", buffering=0) as file:
            data = np.empty(size + 1, np.uint8)
            count = 0
            while step := file.readinto(data.data[count:]):
                count += step
        if count != size:
            raise OSError(f"{path} changed while it was read")
        return self._decoded(path, data[:size])

    def _decoded(self, path: str, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        try:
            return decode_image(data) if self._decode else data
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"a row index is outside 0 to {len(self) - 1}")
        images = list(
            map(self._fetch, indices) if self.remote else map(self._load, self._full_paths(indices))
        )
        labels = allocate((len(indices),), np.dtype(np.int32))
        labels[:] = self._labels[self._ends.searchsorted(indices, side="right")]
        return [images, labels]

"""What COCO and VOC share: a list of image files, with annotations that are held in flat arrays."""

from __future__ import annotations

import contextlib
import os
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._kernels import decode_image, prepare_decode
from mdpipe._readers.contract import IndexedReader
from mdpipe._readers.files import Location, digest
from mdpipe._readers.packed import PackedStrings
from mdpipe._shm.columns import Allocate, Values, offsets_of

FILE_NAME = "_meta-filename"
"""The column that `extra_metadata` adds. As in MindSpore, an iterator shows it only under another name."""


class Lines:
    """A column with a table for each row, such as a line for each box. Short lines are padded with -1."""

    def __init__(self, tables: Sequence[Sequence[Sequence[Any]]], dtype: type) -> None:
        lines = [line for table in tables for line in table]
        self._tables = offsets_of(list(map(len, tables)))
        self._lines = offsets_of(list(map(len, lines)))
        self._values: NDArray[Any] = np.fromiter((each for line in lines for each in line), dtype)

    def __getitem__(self, row: int) -> NDArray[Any]:
        bounds = self._lines[self._tables[row] : self._tables[row + 1] + 1]
        values, sizes = self._values[bounds[0] : bounds[-1]], bounds[1:] - bounds[:-1]
        if len(values) == len(sizes) * (width := int(sizes.max())):
            return values.reshape(len(sizes), width).copy()
        table = np.full((len(sizes), width), -1, values.dtype)
        table[np.arange(width) < sizes[:, None]] = values
        return table

    def buffers(self) -> list[memoryview]:
        return [self._tables.data, self._lines.data, self._values.data]


class Texts:
    """A column with some strings for each row, one a line."""

    def __init__(self, tables: Sequence[Sequence[str]]) -> None:
        self._tables = offsets_of(list(map(len, tables)))
        self._texts = PackedStrings(text.encode(errors="surrogatepass") for each in tables for text in each)

    def __getitem__(self, row: int) -> NDArray[np.str_]:
        texts = self._texts.take(np.arange(self._tables[row], self._tables[row + 1]))
        return np.array([[text.decode(errors="surrogatepass")] for text in texts])

    def buffers(self) -> list[memoryview]:
        return [self._tables.data, self._texts.bounds.data, self._texts.data.data]


class AnnotatedReader(IndexedReader):
    """A row has a name, the image files that follow from it, and its annotations."""

    def __init__(
        self,
        root: Location,
        names: Sequence[str],
        images: Sequence[str],
        annotations: dict[str, Lines | Texts],
        decode: bool,
        with_names: bool,
    ) -> None:
        self.columns = (*images, *annotations, *[FILE_NAME] * with_names)
        self.remote = root.remote
        self._root, self._decode, self._with_names = root, decode, with_names
        self._names = PackedStrings(map(os.fsencode, names))
        self._annotations = list(annotations.values())

    @abstractmethod
    def _paths(self, name: str) -> list[str]:
        """A row's image files, within the folder."""

    def _shown(self, name: str) -> str:
        return name

    def _name(self, index: int) -> str:
        if not 0 <= index < len(self):
            raise IndexError(f"a row index is outside 0 to {len(self) - 1}")
        return os.fsdecode(self._names.take(np.array([index]))[0])

    def _files(self, index: int) -> list[Location]:
        return [self._root / path for path in self._paths(self._name(index))]

    def __len__(self) -> int:
        return len(self._names)

    def fingerprint(self) -> str:
        buffers = [buffer for each in self._annotations for buffer in each.buffers()]
        return digest(self.columns, self._decode, self._names.data.data, self._names.bounds.data, *buffers)

    def locate(self, index: int) -> str:
        return self._files(index)[0].path

    def prepare(self) -> None:
        if self._decode:
            prepare_decode()

    def row_bytes(self, indices: NDArray[np.int64]) -> NDArray[np.int64] | None:
        if self.remote:
            return None
        sizes = np.zeros(len(indices), np.int64)
        for place, index in enumerate(indices.tolist()):
            with contextlib.suppress(OSError):  # Reading the row reports it.
                sizes[place] = sum(os.stat(file.path).st_size for file in self._files(index))
        return sizes * 10 if self._decode else sizes  # A photograph's usual JPEG ratio.

    def _image(self, file: Location) -> NDArray[np.uint8]:
        # Pipes and devices have size 0 too, and opening one could block.
        data = np.frombuffer(file.read() if file.remote or os.stat(file.path).st_size else b"", np.uint8)
        if not len(data):
            raise ValueError(f"{file.path} is empty")
        try:
            return decode_image(data) if self._decode else data
        except ValueError as error:
            raise ValueError(f"{file.path}: {error}") from error

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        images = [self._image(file) for file in self._files(index)]
        name = [self._shown(self._name(index))] if self._with_names else []
        return (*images, *(column[index] for column in self._annotations), *name)

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        rows = [self[index] for index in indices.tolist()]
        return [[row[place] for row in rows] for place in range(len(self.columns))]

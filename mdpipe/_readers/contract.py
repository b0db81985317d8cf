"""What readers and built-in transforms give to the ops that run them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mdpipe._shm.columns import Allocate, Values


class Reader(ABC):
    """Made and checked in the trainer, then pickled to the workers, which open files on first use."""

    columns: tuple[str, ...]

    @abstractmethod
    def fingerprint(self) -> str:
        """Differs when the data does (names, sizes, options), but not when its folder has moved."""

    def prepare(self) -> None:  # noqa: B027
        """Import what reading needs, once, before workers fork."""


class IndexedReader(Reader):
    """Rows that can be read in any order."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        """One entry a column. After an exception the rows are read singly, to find the bad one."""

    def locate(self, index: int) -> str | None:
        """The file that holds a row, for messages."""
        return None

    def row_bytes(self, indices: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """Rough sizes of rows that vary widely, so that a chunk can stop before it is too large."""
        return None


@dataclass(frozen=True)
class Unreadable:
    """Stands for exactly one row of a block that could not be parsed."""

    error: Exception


class SplitReader(Reader):
    """Rows that stream from blocks (row groups, byte ranges, compressed files), each read on its own."""

    num_splits: int

    @abstractmethod
    def count(self, split: int) -> int:
        """Rows in a block, unreadable ones included. May scan it: asked only for shards and lengths."""

    @abstractmethod
    def read(self, split: int, skip: int) -> Iterator[list[Values] | Unreadable]:
        """The block's rows from number `skip` on, in pieces of a few megabytes at most.

        An exception means that the rest of the block is lost, and ends the run in every error mode.
        """

    @abstractmethod
    def locate(self, split: int) -> str | None:
        """The file that holds a block, for messages."""

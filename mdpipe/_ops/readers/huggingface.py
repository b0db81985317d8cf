"""Hugging Face datasets, through their public methods alone: the library is imported by their pickles."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.contracts import Allocate, IndexedReader, Values


def _value(value: Any) -> Any:
    """A decoded picture becomes an array, which is what the built-in transforms take."""
    pil = sys.modules.get("PIL.Image")
    if pil is None or not isinstance(value, pil.Image):
        return value
    return np.array(value if value.mode in ("L", "RGB", "RGBA", "I", "I;16", "F") else value.convert("RGB"))


def _row(example: Mapping[str, Any], columns: tuple[str, ...]) -> tuple[Any, ...]:
    if missing := [name for name in columns if name not in example]:
        raise ValueError(f"there is no column {missing[0]!r}; the columns are {list(example)}")
    return tuple(_value(example[name]) for name in columns)


class TableReader(IndexedReader):
    """A chunk's rows in one look-up, which is several times cheaper than one each."""

    def __init__(self, dataset: Any, columns: tuple[str, ...]) -> None:
        self.columns = columns
        self._dataset = dataset.select_columns(list(columns))

    def __len__(self) -> int:
        return len(self._dataset)

    def fingerprint(self) -> str:
        return repr(self._dataset.features)  # its own fingerprint changes with its folder

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        table = self._dataset[indices.tolist()]
        return [[_value(value) for value in table[name]] for name in self.columns]


class Examples:
    """A row at a time, for a dataset with a transform: that is the user's code, and may draw at random."""

    def __init__(self, dataset: Any, columns: tuple[str, ...]) -> None:
        self._dataset = dataset
        self._columns = columns

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return _row(self._dataset[index], self._columns)


class Streamed:
    def __init__(self, dataset: Any, columns: tuple[str, ...]) -> None:
        self.epoch = 0
        self._dataset = dataset
        self._columns = columns
        self._reading: Any = None
        self._state: Any = None

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        self._reading = dataset = copy.deepcopy(self._dataset)  # it keeps its epoch and place in itself
        dataset.set_epoch(dataset.epoch + self.epoch)
        if self._state is not None:
            dataset.load_state_dict(self._state)
        return (_row(example, self._columns) for example in dataset)


class Resumable(Streamed):
    def state_dict(self) -> dict[str, Any]:
        return {"stream": None if self._reading is None else self._reading.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = state["stream"]

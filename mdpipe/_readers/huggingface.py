"""Hugging Face datasets, read through their public methods. Unpickling one imports the library."""

from __future__ import annotations

import copy
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.contract import IndexedReader
from mdpipe._shm.columns import Allocate, Values


class _Media:
    """Turns the objects that a dataset gives for pictures, sound and video into arrays.

    The built-in transforms take arrays, and a torchcodec decoder works only in the process that made it.
    """

    def __init__(self) -> None:
        self._sample_rates: dict[str, set[int]] = {}

    def row(self, example: Mapping[str, Any], columns: tuple[str, ...]) -> tuple[Any, ...]:
        if missing := [name for name in columns if name not in example]:
            raise ValueError(f"there is no column {missing[0]!r}; the columns are {list(example)}")
        return tuple(self.value(name, example[name]) for name in columns)

    def value(self, column: str, value: Any) -> Any:
        pil = sys.modules.get("PIL.Image")
        if pil is None or not isinstance(value, pil.Image):
            return self._decoded(column, value)
        kept = value.mode in ("L", "RGB", "RGBA", "I", "F") or value.mode.startswith("I;16")
        array = np.array(value if kept else value.convert("RGB"))
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def _decoded(self, column: str, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._decoded(column, each) for key, each in value.items()}
        if type(value) is list and value and not isinstance(value[0], int | float | str):
            return [self._decoded(column, each) for each in value]
        if hasattr(value, "get_all_samples"):
            audio = value.get_all_samples()
            self._check_rate(column, audio.sample_rate)
            samples = audio.data.cpu().numpy()
            return samples[0] if len(samples) == 1 else samples
        if hasattr(value, "get_frames_in_range"):
            frames = value[:].cpu().numpy()
            return frames if frames.shape[3] == 3 else frames.transpose(0, 2, 3, 1)
        return value

    def _check_rate(self, column: str, rate: int) -> None:
        rates = self._sample_rates.setdefault(column, set())
        if len(rates) == 1 and rate not in rates:
            logging.getLogger("mdpipe").warning(
                "column %r has audio at both %d and %d Hz, and its arrays do not say which; "
                "use cast_column(%r, Audio(sampling_rate=...)) to give all one rate",
                *(column, *rates, rate, column),
            )
        rates.add(rate)


class TableReader(IndexedReader):
    """A chunk's rows in one look-up, which is several times cheaper than one each."""

    def __init__(self, dataset: Any, columns: tuple[str, ...]) -> None:
        self.columns = columns
        self._dataset = dataset.select_columns(list(columns))
        self._media = _Media()

    def __len__(self) -> int:
        return len(self._dataset)

    def fingerprint(self) -> str:
        return repr(self._dataset.features)  # its own fingerprint changes with its folder

    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        table = self._dataset[indices.tolist()]
        return [[self._media.value(name, value) for value in table[name]] for name in self.columns]


class Examples:
    """A row at a time, for a dataset with a transform: that is the user's code, and may draw at random."""

    def __init__(self, dataset: Any, columns: tuple[str, ...]) -> None:
        self._dataset = dataset
        self._columns = columns
        self._media = _Media()

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self._media.row(self._dataset[index], self._columns)


class Streamed:
    def __init__(self, dataset: Any, columns: tuple[str, ...]) -> None:
        self.epoch = 0
        self._dataset = dataset
        self._columns = columns
        self._media = _Media()
        self._reading: Any = None
        self._state: Any = None

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        self._reading = dataset = copy.deepcopy(self._dataset)  # it keeps its epoch and place in itself
        dataset.set_epoch(dataset.epoch + self.epoch)
        if self._state is not None:
            dataset.load_state_dict(self._state)
        return (self._media.row(example, self._columns) for example in dataset)


class Resumable(Streamed):
    def state_dict(self) -> dict[str, Any]:
        return {"stream": None if self._reading is None else self._reading.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = state["stream"]

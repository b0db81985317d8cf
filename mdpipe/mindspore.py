"""For MindSpore's own `Model.train`: an mdpipe dataset as one of MindSpore's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import mindspore
import numpy as np

from mdpipe._metrics.stats import Stats
from mdpipe.dataset import Dataset
from mdpipe.dataset._handoff import Batches
from mdpipe.dataset._tensor import as_plain_array

__all__ = ["as_dataset"]


class _SharedPipeline:
    """One pipeline for all epochs. MindSpore copies its datasets, and the copies share this."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    @cached_property
    def batches(self) -> Batches:
        def send(item: list[Any]) -> Callable[[], Any]:
            return lambda: tuple(map(as_plain_array, item))

        return Batches(self.dataset, send, 0, False)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __deepcopy__(self, memo: Any) -> _SharedPipeline:
        return self


class _EpochIterator:
    """As MindSpore's iterators: after the end of one epoch, the next call begins another."""

    def __init__(self, source: _SharedPipeline, convert: Callable[[Any], Any]) -> None:
        self._source = source
        self._convert = convert
        self._rows: Iterator[Any] | None = None

    def __iter__(self) -> _EpochIterator:
        return self

    def __next__(self) -> list[Any]:
        rows, self._rows = self._rows or iter(self._source), None
        row = next(rows)
        self._rows = rows
        return list(map(self._convert, row))


class _MindSporeDataset(mindspore.dataset.GeneratorDataset):
    def __init__(self, dataset: Dataset) -> None:
        self._mdpipe = _SharedPipeline(dataset)
        super().__init__(self._mdpipe, dataset.get_col_names(), shuffle=False, python_multiprocessing=False)

    def create_tuple_iterator(
        self, columns: Any = None, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = True
    ) -> Any:
        """`Model.train` reads this. It goes round MindSpore's queues, which would copy each batch again."""
        if columns is not None:
            return super().create_tuple_iterator(columns, num_epochs, output_numpy, do_copy)
        return _EpochIterator(self._mdpipe, np.asarray if output_numpy else mindspore.Tensor)

    def get_batch_size(self) -> int:
        return self._mdpipe.dataset.get_batch_size()

    def stats(self) -> Stats:
        return self._mdpipe.batches.stats()

    def explain(self) -> str:
        return self._mdpipe.batches.explain()


def as_dataset(dataset: Dataset) -> Any:
    """A `mindspore.dataset.Dataset` with the same items, for `Model.train`, `Model.eval` and the rest.

    Batch it in mdpipe first. Each pass over it is the next epoch. It also has `stats` and `explain`.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must be an mdpipe dataset, not {type(dataset).__name__}")
    if dataset.get_dataset_size() < 0:
        raise ValueError(
            "MindSpore needs the length of an epoch, and this dataset has no end; add take(steps)"
        )
    return _MindSporeDataset(dataset)

"""Samplers choose which rows of a random-access source are read, and in what order.

Random ones draw afresh each epoch, from the pipeline's seed. A `num_samples` of None or 0 means all rows.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import numbers
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mdpipe._ops import order as _order
from mdpipe._ops.order import Selection
from mdpipe._util.checks import check_bool, check_int
from mdpipe._util.recorded import Recorded

__all__ = [
    "DistributedSampler",
    "PKSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "SubsetSampler",
    "WeightedRandomSampler",
]

_INT64_MAX = 2**63 - 1


def _check_limit(num_samples: Any) -> int | None:
    return None if num_samples is None else check_int("num_samples", num_samples, 0, _INT64_MAX) or None


def _check_shuffle(shuffle: Any) -> bool:
    if not isinstance(shuffle, enum.Enum):
        return check_bool("shuffle", shuffle)
    if shuffle.name not in ("GLOBAL", "FALSE"):
        raise ValueError(f"shuffle={shuffle} does not apply to a random-access source; use True or False")
    return shuffle.name == "GLOBAL"


def _check_vector(name: str, values: Any, kinds: str, what: str) -> NDArray[Any]:
    if isinstance(values, Iterable) and not hasattr(values, "__array__"):
        values = list(values)
    array = np.atleast_1d(np.asarray(values))
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise TypeError(f"{name} must be a flat list of {what}, not {array.dtype} of shape {array.shape}")
    return array


class Sampler:
    """Base class for your own sampler: define `__iter__` to yield one epoch's row indices.

    It runs in the training process. `dataset_size` holds the source's length by then.
    """

    dataset_size: int = 0
    num_samples: int | None = None

    def __init__(self, num_samples: int | None = None) -> None:
        self.num_samples = _check_limit(num_samples)

    def __iter__(self) -> Iterator[int]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def reset(self) -> None:
        """Called after each complete pass."""


class _Passes:
    """Applies a user's sampler's own `num_samples` and `reset`."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[int]:
        yield from itertools.islice(self._sampler, self._sampler.num_samples or None)
        self._sampler.reset()


@dataclasses.dataclass
class _ByPlace:
    """A sampler that has only `__getitem__` and `__len__`."""

    sampler: Any

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        return map(self.sampler.__getitem__, range(len(self)))


@dataclasses.dataclass
class _First:
    """A user's sampler under its source's `num_samples`."""

    sampler: Any
    count: int

    def __len__(self) -> int:
        return min(len(self.sampler), self.count)

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self.sampler, self.count)


class _BuiltIn(Recorded):
    num_samples: int | None
    child_sampler: _BuiltIn | None = None

    def add_child(self, sampler: _BuiltIn) -> None:
        """Choose among the rows that `sampler` gives. Call this before the dataset is made."""
        if not isinstance(sampler, _BuiltIn):
            raise TypeError(f"add_child takes a built-in sampler, not {sampler!r}")
        link: _BuiltIn | None = sampler
        while link is not None:
            if link is self:
                raise ValueError("a sampler cannot be its own child")
            link = link.child_sampler
        self.child_sampler = sampler

    def get_child(self) -> _BuiltIn | None:
        """Return the sampler given to `add_child`, or None."""
        return self.child_sampler

    def get_num_samples(self) -> int | None:
        """Return the most rows that it gives, or None if only the source limits them."""
        indices = getattr(self, "indices", None)
        child = self.child_sampler.get_num_samples() if self.child_sampler else None
        limits = (self.num_samples, None if indices is None else len(indices), child)
        return min((limit for limit in limits if limit is not None), default=None)

    def _arguments(self) -> dict[str, Any]:
        child = {} if self.child_sampler is None else {"child_sampler": self.child_sampler}
        return super()._arguments() | child

    def _over(self, rows: int, reader: Sized) -> Selection:
        raise NotImplementedError

    def _selection(self, reader: Sized) -> Selection:
        if self.child_sampler is None:
            return self._over(len(reader), reader)
        inner = self.child_sampler._selection(reader)
        outer = self._over(inner.length, reader)
        return dataclasses.replace(outer, order=_order.Nested(outer.order, inner))


class SequentialSampler(_BuiltIn):
    """Rows in their stored order, from `start_index` on."""

    def __init__(self, start_index: int | None = None, num_samples: int | None = None) -> None:
        self.start_index = 0 if start_index is None else check_int("start_index", start_index, 0, _INT64_MAX)
        self.num_samples = _check_limit(num_samples)

    def _over(self, rows: int, reader: Sized) -> Selection:
        if self.start_index >= max(rows, 1):
            raise ValueError(f"start_index is {self.start_index}, but the source has {rows} rows")
        order = _order.Sequential(rows - self.start_index, self.start_index)
        return Selection(order, num_samples=self.num_samples)


class RandomSampler(_BuiltIn):
    """Rows in random order: each once or, with `replacement`, drawn independently.

    An epoch never has more rows than the source.
    """

    def __init__(
        self, replacement: bool = False, num_samples: int | None = None, shuffle: bool | enum.Enum = True
    ) -> None:
        self.replacement = check_bool("replacement", replacement)
        self.num_samples = _check_limit(num_samples)
        if not _check_shuffle(shuffle):
            raise ValueError("RandomSampler cannot take shuffle=False; use SequentialSampler")

    def _over(self, rows: int, reader: Sized) -> Selection:
        order = _order.WithReplacement(rows) if self.replacement else _order.Shuffled(rows)
        return Selection(order, num_samples=self.num_samples)


class DistributedSampler(_BuiltIn):
    """Every `num_shards`-th row of one order that all shards share, wrapped round to equal length.

    With an `offset` of 0 or more, shard number `offset` gets the first row and nothing is wrapped.
    """

    def __init__(
        self,
        num_shards: int,
        shard_id: int,
        shuffle: bool | enum.Enum = True,
        num_samples: int | None = None,
        offset: int = -1,
    ) -> None:
        self.num_shards = check_int("num_shards", num_shards, 1)
        self.shard_id = check_int("shard_id", shard_id, 0, self.num_shards - 1)
        self.shuffle = _check_shuffle(shuffle)
        self.num_samples = _check_limit(num_samples)
        self.offset = check_int("offset", offset, -1, self.num_shards)

    def _over(self, rows: int, reader: Sized) -> Selection:
        order = _order.Shuffled(rows) if self.shuffle else _order.Sequential(rows)
        first = (self.shard_id - max(self.offset, 0)) % self.num_shards
        return Selection(order, self.num_shards, first, self.offset >= 0, self.num_samples)


class SubsetSampler(_BuiltIn):
    """The rows at `indices`, in that order."""

    _shuffle = False

    def __init__(self, indices: Iterable[int], num_samples: int | None = None) -> None:
        self.indices = _check_vector("indices", indices, "iu", "ints").astype(np.int64)
        self.num_samples = _check_limit(num_samples)

    def _over(self, rows: int, reader: Sized) -> Selection:
        outside = self.indices[(self.indices < 0) | (self.indices >= rows)]
        if len(outside):
            raise ValueError(f"the sampler has index {outside[0]}, but the source has rows 0 to {rows - 1}")
        return Selection(_order.Listed(self.indices, self._shuffle), num_samples=self.num_samples)


class SubsetRandomSampler(SubsetSampler):
    """The rows at `indices`, in random order."""

    _shuffle = True


class WeightedRandomSampler(_BuiltIn):
    """Row i with a probability in proportion to `weights[i]`.

    An epoch never has more rows than the source. Without replacement, rows of weight 0 come last.
    """

    def __init__(self, weights: ArrayLike, num_samples: int | None = None, replacement: bool = True) -> None:
        self.weights = _check_vector("weights", weights, "iuf", "numbers").astype(np.float64)
        if not (np.isfinite(self.weights).all() and (self.weights >= 0).all() and self.weights.any()):
            raise ValueError("weights must be finite and not negative, and at least one must be above 0")
        self.num_samples = _check_limit(num_samples)
        self.replacement = check_bool("replacement", replacement)

    def _over(self, rows: int, reader: Sized) -> Selection:
        count, length = len(self.weights), min(self.num_samples or rows, rows)
        if count > rows:
            raise ValueError(f"there are {count} weights, but the source has {rows} rows")
        if self.replacement:
            return Selection(_order.Weighted(self.weights, length))
        if length > count:
            raise ValueError(f"{length} rows cannot be drawn from {count} weights without replacement")
        return Selection(_order.WeightedOnce(self.weights, length))


class PKSampler(_BuiltIn):
    """`num_val` rows of each class, drawn with replacement; `shuffle` shuffles the order of the classes.

    It works on the CIFAR, MNIST and image folder sources, and on a column of `NumpySlicesDataset`.
    """

    def __init__(
        self,
        num_val: int,
        num_class: None = None,
        shuffle: bool = False,
        class_column: str = "label",
        num_samples: int | None = None,
    ) -> None:
        if num_class is not None:
            raise NotImplementedError("PKSampler does not support num_class; it draws from every class")
        if not isinstance(class_column, str):
            raise TypeError(f"class_column must be a column name, not {class_column!r}")
        self.num_val = check_int("num_val", num_val, 1)
        self.shuffle = check_bool("shuffle", shuffle)
        self.class_column = class_column
        self.num_samples = _check_limit(num_samples)

    def _over(self, rows: int, reader: Sized) -> Selection:
        if self.child_sampler is not None:
            raise ValueError("PKSampler cannot have a child sampler; make it the child instead")
        if not hasattr(reader, "labels"):
            raise ValueError("PKSampler needs a source that knows its labels without reading its rows")
        order = _order.PerClass(reader.labels(self.class_column), self.num_val, self.shuffle)
        return Selection(order, num_samples=self.num_samples)


def _select(
    reader: Sized,
    num_samples: int | None,
    shuffle: bool | enum.Enum | None,
    sampler: Any,
    num_shards: int | None,
    shard_id: int | None,
) -> Selection | Iterable[int]:
    """What a source's sampling arguments ask for. Only the user's own iterable is not a Selection."""
    if sampler is None:
        if (num_shards is None) != (shard_id is None):
            raise RuntimeError("num_shards and shard_id must be given together")
        shards = (1, 0) if num_shards is None or shard_id is None else (num_shards, shard_id)
        shuffle = True if shuffle is None else shuffle
        return DistributedSampler(*shards, shuffle, num_samples)._selection(reader)

    others = {"shuffle": shuffle, "num_shards": num_shards, "shard_id": shard_id, "num_samples": num_samples}
    for name, value in others.items():
        if value is not None and (isinstance(sampler, _BuiltIn) or name in ("num_shards", "shard_id")):
            raise RuntimeError(f"sampler and {name} cannot be given together: the sampler decides that")
    if isinstance(sampler, numbers.Integral | list | tuple | range | np.ndarray):
        sampler = SubsetSampler(sampler, num_samples)  # type: ignore[arg-type]
    if isinstance(sampler, _BuiltIn):
        return sampler._selection(reader)
    if not isinstance(sampler, Iterable) and isinstance(sampler, Sized) and hasattr(sampler, "__getitem__"):
        sampler = _ByPlace(sampler)
    if isinstance(sampler, str | bytes) or not isinstance(sampler, Iterable):
        raise TypeError(f"sampler must be a sampler or an iterable of row indices, not {sampler!r}")
    if isinstance(sampler, Sampler):
        sampler.dataset_size = len(reader)
        if sampler.num_samples or type(sampler).reset is not Sampler.reset:
            sampler = _Passes(sampler)
    limit = _check_limit(num_samples)
    return sampler if limit is None else _First(sampler, limit)

"""MindSpore's dataset classes, for `isinstance`. Here every op gives a `Dataset`, so they ask its last op."""

from __future__ import annotations

from typing import Any

from mdpipe._ops.indexed_source import IndexedOp
from mdpipe.dataset import Dataset
from mdpipe.sources._base import Source


class _Kind(type):
    def __instancecheck__(cls, value: Any) -> bool:
        if not isinstance(value, Dataset):
            return False
        is_source = isinstance(value, Source) or not value._node.inputs
        if cls is SourceDataset or cls is MappableDataset:
            return is_source and (cls is SourceDataset or isinstance(value._node.op, IndexedOp))
        return not is_source and value._node.label == cls.__name__.replace("Dataset", "Op")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{cls.__name__} is only for isinstance; make a source, and call its methods")


class SourceDataset(metaclass=_Kind):
    """For `isinstance`: any source."""


class MappableDataset(metaclass=_Kind):
    """For `isinstance`: a source that reads rows by index."""


class BatchDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `batch` or `padded_batch`."""


class BucketBatchByLengthDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `bucket_batch_by_length`."""


class ConcatDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `concat`."""


class FilterDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `filter`."""


class MapDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `map`."""


class ProjectDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `project`."""


class RenameDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `rename`."""


class RepeatDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `repeat`."""


class ShuffleDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `shuffle`."""


class SkipDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `skip`."""


class TakeDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `take`."""


class ZipDataset(metaclass=_Kind):
    """For `isinstance`: a dataset whose last op is `zip`."""

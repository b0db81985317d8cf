"""The source for the datasets of Hugging Face's `datasets` library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mdpipe._ops.context import TaskContext
from mdpipe._ops.generator_source import GeneratorOp
from mdpipe._ops.indexed_source import IndexedOp, ItemsOp, ReaderOp
from mdpipe._readers.huggingface import Examples, Resumable, Streamed, TableReader
from mdpipe._seeding.draws import combine
from mdpipe._util.checks import check_bool, check_names
from mdpipe.dataset import _nodes
from mdpipe.dataset._graph import Node
from mdpipe.samplers import _select
from mdpipe.sources._base import Source, check_shards, limited, sampling

_LABEL = "HuggingFaceOp"


@dataclass(eq=False)
class _HuggingFaceStreamOp(GeneratorOp):
    reshuffles: bool = True

    def run(self, task: TaskContext) -> None:
        if self.reshuffles:
            epoch, *repeats = task.spec.pass_id
            self.source.epoch = combine(epoch, *repeats) >> 34 if any(repeats) else epoch
        super().run(task)


def _is(dataset: Any, name: str) -> bool:
    return any(c.__name__ == name and c.__module__.startswith("datasets.") for c in type(dataset).__mro__)


class HuggingFaceDataset(Source):
    """Rows of a `datasets.Dataset` or a streaming `datasets.IterableDataset`. Media come as arrays.

    `column_names` chooses among its columns. A `Dataset` is read by a pool, and shuffled afresh each epoch
    unless `shuffle=False` or a `sampler` is given.

    A stream is read by one worker, so put heavy work in `map`. Unless `shuffle=False`, its `set_epoch`
    is called for each epoch, which reorders its shards and its shuffle buffer. To resume, it is read again up
    to its place. With `fast_resume` its own `state_dict` is used, which loses the rows in its shuffle buffer.
    """

    def __init__(
        self,
        dataset: Any,
        column_names: str | Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        fast_resume: bool = False,
    ) -> None:
        if isinstance(dataset, Mapping):
            raise TypeError(f"dataset has the splits {list(dataset)!r:.200}; pass one of them")
        streams = _is(dataset, "IterableDataset")
        if not streams and not _is(dataset, "Dataset"):
            raise TypeError(
                f"dataset must be a datasets.Dataset or IterableDataset, not {type(dataset).__name__}"
            )
        transformed = not streams and dataset.format["type"] == "custom"
        dataset = dataset if transformed else dataset.with_format(None)
        columns = _columns(dataset, column_names, None if transformed else dataset.column_names)
        features = dataset.features or {}
        labels = [features[name] for name in columns if type(features.get(name)).__name__ == "ClassLabel"]
        self._classes: list[str] | None = labels[0].names if labels else None
        pool = _nodes.pool(num_parallel_workers)
        if not streams:
            self._reader = dataset  # what a later sampler measures
            chosen = _select(dataset, num_samples, shuffle, sampler, num_shards, shard_id)
            op: IndexedOp = (
                ItemsOp(columns, len(dataset), *sampling(chosen), Examples(dataset, columns))
                if transformed
                else ReaderOp(columns, len(dataset), *sampling(chosen), TableReader(dataset, columns))
            )
            super().__init__(self._indexed_node(_LABEL, op, chosen, pool))
            return
        if sampler is not None:
            raise ValueError("a streaming dataset has no indices, so it takes no sampler")
        source = (Resumable if check_bool("fast_resume", fast_resume) else Streamed)(dataset, columns)
        stream = _HuggingFaceStreamOp(source, columns, None, None, *check_shards(num_shards, shard_id))
        stream.reshuffles = shuffle is None or check_bool("shuffle", shuffle)
        node = Node(_LABEL, stream, (), columns, self._arguments())
        super().__init__(limited(node, num_samples))

    def num_classes(self) -> int | None:
        """How many names its first `ClassLabel` column has, or None if it has no such column."""
        return None if self._classes is None else len(self._classes)

    def get_class_indexing(self) -> dict[str, int]:
        """The labels of its first `ClassLabel` column by name."""
        return {name: label for label, name in enumerate(self._classes or ())}


def _columns(dataset: Any, asked: Any, known: Sequence[str] | None) -> tuple[str, ...]:
    if asked is None:
        names = known or next(iter(dataset), None)  # only a row shows what a transform or a stream gives
        if not names:
            raise ValueError("the dataset has no row to show its columns; give column_names")
        return tuple(names)
    columns = check_names("column_names", asked)
    for name in columns:
        if known is not None and name not in known:
            raise ValueError(f"column_names names {name!r}, and the columns are {list(known)}")
    return columns

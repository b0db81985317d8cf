"""The half of a dataset that reads it: iterators and getters."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from logging import WARNING
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mdpipe import config
from mdpipe._ops.counting import RepeatOp
from mdpipe._ops.op import ENDLESS
from mdpipe._plan.settings import Settings
from mdpipe._runtime.log import log
from mdpipe._util.checks import check_bool, check_int, check_names
from mdpipe.dataset import _nodes, _tree
from mdpipe.dataset._graph import Node
from mdpipe.dataset._init_step import go_to
from mdpipe.dataset._iterator import Iterator
from mdpipe.dataset._tensor import as_plain_array, as_tensor

_T = TypeVar("_T")
Convert = Callable[[tuple[str, ...], tuple[Any, ...]], _T]


def _tensors(names: tuple[str, ...], row: tuple[Any, ...]) -> list[Any]:
    return [as_tensor(value) for value in row]


def _mindspore_tensors(names: tuple[str, ...], row: tuple[Any, ...]) -> list[Any]:
    return [sys.modules["mindspore"].Tensor(as_plain_array(value)) for value in row]


class _NamedRow(NamedTuple):
    names: tuple[str, ...]
    values: tuple[Any, ...]


class _LoopIterator(Iterator[list[Any]]):
    """The pipeline behind `for row in dataset`, which is kept from one loop to the next."""

    def __init__(self, root: Node, settings: Settings) -> None:
        super().__init__(_nodes.shown(root), settings, None, _tensors)
        self.settings = settings

    def can_serve(self, settings: Settings) -> bool:
        return settings == self.settings and not self._run.closed

    def begin_loop(self, epoch: int) -> None:
        self.set_epoch(epoch)
        self._run.refresh()


class Readable:
    _node: Node
    _loop_iterator: _LoopIterator | None = None  # kept between `for` loops
    _loops = 0
    _init_step = 0

    def _become(self, node: Node) -> None:
        self._node = node
        for known in ("_size", "_first_row", "_loop_iterator"):
            vars(self).pop(known, None)

    def set_init_step(self, init_step: int) -> None:
        """Start iterators after this many items, counted over epochs. `num_epochs` includes those passed.

        Datasets that are made from this one afterwards inherit it. An epoch with a buffer, a filter or a
        stream in it is run up to that place; `load_state_dict` would not need to.
        """
        self._init_step = check_int("init_step", init_step, 0, 2**62)
        self._loops = 0

    def get_init_step(self) -> int:
        """What was given to `set_init_step`, or 0."""
        return self._init_step

    def _start(self) -> tuple[int, int]:
        """The epoch and the step of `set_init_step`."""
        if not self._init_step or self._size < 1:
            return 0, self._init_step
        return divmod(self._init_step, self._size)

    def _iterate(self, node: Node, num_epochs: int, ordered: bool, convert: Convert[_T]) -> Iterator[_T]:
        if check_int("num_epochs", num_epochs, -1) == 0:
            raise ValueError("num_epochs must be -1, for no limit, or from 1 to 2147483647, not 0")
        settings = replace(config._snapshot(), ordered=check_bool("ordered", ordered))
        epoch, step = self._start()
        if 0 < num_epochs <= epoch:
            raise ValueError(f"set_init_step({self._init_step}) is past the end of {num_epochs} epochs")
        rows = Iterator(_nodes.shown(node), settings, None if num_epochs == -1 else num_epochs, convert)
        if self._init_step:
            go_to(rows, node, epoch, step)
        return rows

    def create_tuple_iterator(
        self,
        columns: str | Sequence[str] | None = None,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = True,
        *,
        ordered: bool = True,
    ) -> Iterator[list[Any]]:
        """Start the pipeline. Each item is a list with a value for each column, or for each of `columns`.

        Arrays are NumPy's either way; without `output_numpy` they also have MindSpore's `asnumpy()`.
        With `ordered=False` rows come as they are finished, and a slow one holds up no other.
        `do_copy` has no effect: every batch is yours to keep and to change.
        """
        node = self._node if columns is None else _nodes.project(self._node, check_names("columns", columns))
        plain = check_bool("output_numpy", output_numpy)
        # `Model.train` takes no other type of tensor, and gives no other sign of itself.
        if not plain and sys._getframe(1).f_globals.get("__name__", "").startswith("mindspore."):
            return self._iterate(node, num_epochs, ordered, _mindspore_tensors)
        return self._iterate(node, num_epochs, ordered, (lambda names, row: list(row)) if plain else _tensors)

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = True, *, ordered: bool = True
    ) -> Iterator[dict[str, Any]]:
        """Start the pipeline. Each item is a dict by column name; the rest is as `create_tuple_iterator`."""
        plain = check_bool("output_numpy", output_numpy)

        def convert(names: tuple[str, ...], row: tuple[Any, ...]) -> dict[str, Any]:
            return dict(zip(names, row if plain else map(as_tensor, row)))

        return self._iterate(self._node, num_epochs, ordered, convert)

    def create_arrow_iterator(
        self, columns: str | Sequence[str] | None = None, num_epochs: int = -1, *, ordered: bool = True
    ) -> Iterator[Any]:
        """Start the pipeline. Each item is a `pyarrow.RecordBatch`: one batch's rows, or else a single row.

        Arrays of numbers are not copied; those with several axes become fixed-shape tensors.
        """
        from mdpipe.dataset._arrow import record_batch

        node = self._node if columns is None else _nodes.project(self._node, check_names("columns", columns))
        return self._iterate(node, num_epochs, ordered, partial(record_batch, _is_batched(node)))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        shard_bytes: int = 2**26,
        overwrite: bool = False,
    ) -> list[str]:
        """Write the first epoch, in order, as a folder of shards, and return their paths. An item is a row.

        `format` is "parquet", "arrow" or "tar"; by default it is the path's extension, or else Parquet.
        `ParquetDataset`, `ArrowDataset` or `WebDataset` reads the folder back equal. A shard ends at about
        `shard_bytes` before compression. The folder appears only when it is whole. `overwrite` replaces
        one that holds only saved shards.
        """
        from mdpipe.dataset._save import save

        length = _tree.length(_tree.with_steps_per_epoch(self._node))
        if length == ENDLESS:
            raise ValueError("this dataset has no end, so it cannot be saved; put take() before save()")
        start = partial(self._iterate, self._node, 1, True, lambda names, row: (names, row))
        return save(start, None if length is None else int(length), path, format, shard_bytes, overwrite)

    def __iter__(self) -> Generator[list[Any], None, None]:
        """Each loop is a new epoch, and sees your objects as they are at its start.

        The workers stay between loops while those are unchanged, until the dataset is dropped.
        """
        settings, rows, self._loop_iterator = config._snapshot(), self._loop_iterator, None
        if rows is None or not rows.can_serve(settings):
            if rows is not None and rows.settings.seed != settings.seed:
                self._loops = 0
            rows = _LoopIterator(self._node, settings)
        epoch, step = self._start()
        rows.begin_loop(epoch + self._loops)
        if step and not self._loops:
            go_to(rows, self._node, epoch, step)
        self._loops += 1
        try:
            for row in rows:  # noqa: UP028 (`yield from` would close the iterator after a break)
                yield row
        finally:
            self._loop_iterator = rows

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loop_iterator"}

    def _probe(self, node: Node) -> Iterator[_NamedRow]:
        return Iterator(node, replace(config._snapshot(), workers=1, depth=1), 1, _NamedRow, quiet=True)

    @cached_property
    def _first_row(self) -> _NamedRow:
        with self._probe(_nodes.take(self._node, 1)) as rows:
            return next(rows, _NamedRow((), ()))

    @cached_property
    def _size(self) -> int:
        rows = _tree.length(_tree.with_steps_per_epoch(self._node))
        if rows is None:
            with self._probe(self._node) as counted:
                return sum(1 for _ in counted)
        return -1 if rows == ENDLESS else int(rows)

    def get_dataset_size(self) -> int:
        """Items in one epoch, or -1 if it has no end. Where only a run can tell, this runs one epoch."""
        return self._size

    @property
    def dataset_size(self) -> int:
        """The same as `get_dataset_size()`. Assign a number to save counting; no row changes."""
        return self._size

    @dataset_size.setter
    def dataset_size(self, size: int | None) -> None:
        if size is None:
            vars(self).pop("_size", None)
        else:
            self._size = check_int("dataset_size", size, -1, 2**62)

    @property
    def input_indexs(self) -> tuple[int, ...]:
        """Empty. MindSpore's `Model` reads it."""
        return ()

    def device_que(self, *arguments: Any, **named: Any) -> None:
        """Refuses MindSpore's sink mode, and says what to use."""
        raise TypeError("for dataset_sink_mode=True, give the Model mdpipe.mindspore.as_dataset(dataset)")

    def __len__(self) -> int:
        if "_size" not in vars(self) and _tree.length(_tree.with_steps_per_epoch(self._node)) is None:
            log(
                WARNING,
                "len() runs one whole epoch to count this dataset's rows, and list(dataset) calls len() "
                "before it reads them. list(iter(dataset)) reads them only once",
            )
        if self._size < 0:
            raise TypeError("this dataset has no end, so it has no len()")
        return self._size

    def __bool__(self) -> bool:
        return True

    def get_col_names(self) -> list[str]:
        """The column names, in order."""
        return list(self._node.columns or self._first_row.names)

    def output_shapes(self, estimate: bool = False) -> list[list[Any]]:
        """The shape of each column in the first item.

        With `estimate`, the first 10 items are read, and a size that varies among them is None.
        """
        rows = [self._first_row.values]
        if check_bool("estimate", estimate):
            with self._probe(_nodes.take(self._node, 10)) as first:
                rows = [row for _, row in first]
        columns = [[getattr(value, "shape", ()) for value in column] for column in zip(*rows)]
        return [[None if len(set(sizes)) > 1 else sizes[0] for sizes in zip(*each)] for each in columns]

    def output_types(self) -> list[np.dtype[Any]]:
        """The dtype of each column in the first item; `object` where it has none."""
        values = [
            np.asarray(value) if isinstance(value, str | bytes) else value for value in self._first_row.values
        ]
        return [value.dtype if isinstance(value, np.ndarray) else np.dtype(object) for value in values]

    def _main_branch(self) -> Iterable[Node]:
        node = self._node
        while node.inputs:
            yield node
            node = node.inputs[-1]  # as in MindSpore

    def get_batch_size(self) -> int:
        """The size given to the last `batch`: 1 if there is none, and -1 if it varies."""
        return next(filter(None, (node.op.batch_size() for node in self._main_branch())), 1)

    def get_repeat_count(self) -> int:
        """The count given to the last `repeat`: 1 if there is none, and -1 for no end."""
        ops = (node.op for node in self._main_branch())
        return next((op.count or -1 for op in ops if isinstance(op, RepeatOp) and op.count != 1), 1)


def _is_batched(node: Node) -> bool:
    unbatches = node.op.unbatches or not node.inputs
    return node.traits.batches or (not unbatches and all(map(_is_batched, node.inputs)))


def open_rows(result: Any, seed: int) -> Iterable[tuple[tuple[str, ...], Sequence[Any]]] | None:
    """Inside a worker: the rows of a dataset that a flat_map's function returned."""
    if not isinstance(result, Readable):
        return None
    return Iterator(
        result._node, Settings(seed=seed, debug=True, max_row_bytes=2**62), 1, _NamedRow, quiet=True
    )

"""The ops of a dataset. Each returns a new dataset, and does no work."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, TypeVar

from mdpipe import config
from mdpipe._kernels import flatten
from mdpipe._ops.batched_map import BatchedMapOp
from mdpipe._ops.batching import BatchInfo, BatchOp, Collator
from mdpipe._ops.bucket import BucketOp
from mdpipe._ops.counting import ConcatOp, EditOp, RepeatOp, SkipOp
from mdpipe._ops.filter import FilterOp
from mdpipe._ops.flat_map import FlatMapOp
from mdpipe._ops.map import MapOp
from mdpipe._ops.op import Op
from mdpipe._ops.shuffle import ShuffleOp
from mdpipe._ops.variable_batch import VariableBatchOp
from mdpipe._ops.zip import ZipOp
from mdpipe._plan.plan import PoolSize
from mdpipe._util.checks import check_bool, check_callable, check_int, check_names
from mdpipe.dataset import _cache, _display, _mixing, _nodes, _packing, _ranks, _splitting
from mdpipe.dataset._graph import Node
from mdpipe.dataset._reading import Readable, open_rows

Names = str | Sequence[str]
Function = Callable[..., Any]

_Method = TypeVar("_Method", bound=Function)

_MAX_COUNT = 2**62
SERIALIZABLE: dict[str, str] = {}  # the methods that `deserialize` may call, by their op's name in JSON


def _serializable(method: _Method) -> _Method:
    """For a method such as `flat_map`, whose op has the label "FlatMapOp" and its arguments as `params`."""
    SERIALIZABLE[method.__name__.title().replace("_", "")] = method.__name__
    return method


class Dataset(Readable):
    """A recipe for rows with named columns. Start from a source, such as `GeneratorDataset`."""

    __module__ = "mdpipe"
    _unsampled: Node | None = None  # as it was before `use_sampler`

    def __init__(self, node: Node, source: Dataset | None = None) -> None:
        self._node = node
        self._source = source

    def __repr__(self) -> str:
        return _display.as_text(self._node)

    def _repr_html_(self) -> str:
        return _display.as_html(self._node)

    def _wrap(self, node: Node) -> Dataset:
        made = Dataset(node, self._source or self)
        made._init_step = self._init_step if len(node.inputs) < 2 else 0
        return made

    def _then(
        self, label: str, op: Op, params: Mapping[str, Any], pool: PoolSize | None = None, columns: Any = ...
    ) -> Dataset:
        """This dataset with one more op. By default the columns stay as they are."""
        columns = self._node.columns if columns is ... else columns
        return self._wrap(Node(label, op, (self._node,), columns, params, pool or PoolSize()))

    @_serializable
    def map(
        self,
        operations: Function | Sequence[Function],
        input_columns: Names | None = None,
        output_columns: Names | None = None,
        num_parallel_workers: int | None = None,
        *,
        batched: bool = False,
        group_size: int = 256,
        stateful: bool = False,
        concurrency: int | Literal["auto"] | None = None,
        retries: int = 0,
        worker_init: Callable[[int], None] | None = None,
        max_workers: int | None = None,
        pinned: bool = False,
        python_multiprocessing: bool | None = None,
        max_rowsize: Any = None,
        cache: _cache.DatasetCache | None = None,
        callbacks: None = None,
        offload: bool | None = None,
        column_order: Names | None = None,
        roles: Mapping[str, str | tuple[str, int]] | None = None,
    ) -> Dataset:
        """Apply built-in transforms, your own functions, or a list of both, to each row.

        They get `input_columns` (by default the first column) and return a value, or a tuple of them, for
        `output_columns` (by default the same names). Equal counts replace in place; otherwise the outputs
        come first. A function may change or keep its input.

        With `batched`, a function gets a list of `group_size` values for each column, and returns as many.
        With `stateful`, it runs in one worker and sees every row in order. `worker_init(worker_id)` runs
        in each worker before its first row. AutoTune starts from `num_parallel_workers`, stays at or under
        `max_workers`, and leaves a `pinned` pool alone. `python_multiprocessing` and `max_rowsize` have
        no effect. `column_order` is a `project` afterwards. With `offload`, `mdpipe.torch.tensors` and
        `mdpipe.jax.arrays` do the trailing normalisation, cast and layout on their device.

        `roles` says which of `input_columns` are not images, so that the built-in transforms move them with
        the image: boxes ("xyxy", "xywh" or "cxcywh"), "keypoints", a "mask" of classes, "masks" of objects,
        or a "label" for each box. `("mask", 255)` gives the class of pixels from outside the image.

        For functions that wait, `concurrency` is the number of rows that each worker has in flight, or "auto"
        to have it tuned. Giving it says that they are safe to call from several threads. `async def`
        functions run on an event loop, with "auto" implied. A call that raises is made again up to
        `retries` times, after a growing pause.
        """
        if callbacks:
            raise ValueError("callbacks is not supported: leave it out")
        functions: list[Any] = list(operations) if isinstance(operations, list | tuple) else [operations]
        if not functions:
            raise ValueError("operations must not be empty")
        for function in functions:
            check_callable("each of operations", function, awaited=True)
        node = self._node
        inputs = _nodes.known_columns("input_columns", input_columns, node)
        outputs = None if output_columns is None else check_names("output_columns", output_columns)
        group = check_int("group_size", group_size, 1) if check_bool("batched", batched) else 1
        init = _nodes.optional_function("worker_init", worker_init, awaited=True)
        run = functions if roles is None else _nodes.with_roles(functions, roles, inputs, batched)
        common = run, inputs, outputs, init, check_bool("stateful", stateful)
        op = BatchedMapOp(*common, group) if batched else MapOp(*common)
        params = {"operations": functions, "input_columns": inputs, "output_columns": outputs}
        params |= _given(
            batched=batched, group_size=batched and group, stateful=stateful, worker_init=worker_init
        )
        columns = _nodes.columns_after(node, inputs or (node.columns and node.columns[:1]), outputs)
        params |= _given(concurrency=concurrency, retries=retries or None, offload=bool(offload))
        params |= _given(roles=None if roles is None else dict(roles))
        pool = _nodes.pool(num_parallel_workers, max_workers, pinned)
        calls = _nodes.calls(concurrency, retries, flatten(functions), stateful)
        mapped = self._wrap(
            _cache.with_option(Node("MapOp", op, (node,), columns, params, pool, calls=calls), cache)
        )
        return mapped if column_order is None else mapped.project(column_order)

    @_serializable
    def batch(
        self,
        batch_size: int | Callable[[BatchInfo], int],
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        *,
        per_batch_map: Function | None = None,
        collate_fn: Function | None = None,
        input_columns: Names | None = None,
        output_columns: Names | None = None,
        max_workers: int | None = None,
        pinned: bool = False,
        python_multiprocessing: bool | None = None,
        max_rowsize: Any = None,
    ) -> Dataset:
        """Stack rows along a new first axis. Rows of different shapes are an error.

        `per_batch_map` gets a list of values for each of `input_columns` (by default all) and a
        `BatchInfo`; the lists that it returns are stacked. `collate_fn` gets the lists alone, and what it
        returns is delivered as it is. A callable `batch_size` gets a `BatchInfo`, and has a pool of one.
        """
        if per_batch_map is not None and collate_fn is not None:
            raise ValueError("give per_batch_map or collate_fn, not both")
        if per_batch_map is None and collate_fn is None and (input_columns or output_columns):
            raise ValueError("input_columns and output_columns need a per_batch_map or a collate_fn")
        collator = Collator(
            _nodes.optional_function("per_batch_map", per_batch_map),
            _nodes.optional_function("collate_fn", collate_fn),
            _nodes.known_columns("input_columns", input_columns, self._node),
            None if output_columns is None else check_names("output_columns", output_columns),
        )
        pool = _nodes.pool(num_parallel_workers, max_workers, pinned)
        return self._batch(batch_size, drop_remainder, collator, pool)

    def padded_batch(
        self,
        batch_size: int | Callable[[BatchInfo], int],
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        pad_info: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Batch rows of different shapes.

        `pad_info={}` pads every column with zeros to the batch's longest. `{column: (shape, value)}` pads
        or cuts those columns alone; None, for the shape or a size in it, means the longest.
        """
        collator = Collator(pad_info=_nodes.check_pad_info(pad_info, self._node))
        return self._batch(batch_size, drop_remainder, collator, _nodes.pool(num_parallel_workers))

    def _batch(self, size: Any, drop_remainder: bool, collator: Collator, pool: PoolSize) -> Dataset:
        params = {"batch_size": size, "drop_remainder": check_bool("drop_remainder", drop_remainder)}
        params |= _given(
            per_batch_map=collator.per_batch_map, collate_fn=collator.collate_fn, pad_info=collator.pad_info
        )
        columns = _nodes.columns_after(self._node, collator.inputs or self._node.columns, collator.outputs)
        if collator.collate_fn and collator.names_its_columns and len(collator.inputs or columns or ()) > 1:
            columns = None  # known only from what it returns
        if callable(size):
            varying = VariableBatchOp(size, drop_remainder, collator)
            return self._then("BatchOp", varying, params, columns=columns)
        op = BatchOp(check_int("batch_size", size, 1), drop_remainder, collator)
        return self._then("BatchOp", op, params, pool, columns)

    @_serializable
    def bucket_batch_by_length(
        self,
        column_names: Names,
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        element_length_function: Function | None = None,
        pad_info: Mapping[str, Any] | None = None,
        pad_to_bucket_boundary: bool = False,
        drop_remainder: bool = False,
    ) -> Dataset:
        """Batch rows of similar length. Buckets are [low, high); a full one goes out at once, leftovers last.

        The length is `element_length_function(*column_names)`, or the first axis of the one column.
        Padding is as in `padded_batch`; without `pad_info`, every column is padded to the batch's longest.
        `pad_to_bucket_boundary` pads the sizes given as None to the bucket's boundary less one.
        """
        names = (
            _nodes.known_columns("column_names", check_names("column_names", column_names), self._node) or ()
        )
        bounds = [check_int("each of bucket_boundaries", bound, 1) for bound in bucket_boundaries]
        sizes = [check_int("each of bucket_batch_sizes", size, 1) for size in bucket_batch_sizes]
        if not bounds or any(low >= high for low, high in pairwise(bounds)):
            raise ValueError(f"bucket_boundaries must be one or more rising lengths, not {bounds}")
        if len(sizes) != len(bounds) + 1:
            raise ValueError(f"{len(bounds)} bucket_boundaries need {len(bounds) + 1} bucket_batch_sizes")
        if element_length_function is None and len(names) != 1:
            raise ValueError("without element_length_function, column_names must name exactly one column")
        op = BucketOp(
            names, bounds, sizes,
            _nodes.optional_function("element_length_function", element_length_function),
            check_bool("pad_to_bucket_boundary", pad_to_bucket_boundary),
            check_bool("drop_remainder", drop_remainder),
            Collator(pad_info=_nodes.check_pad_info(pad_info, self._node) or {}),
        )  # fmt: skip
        params = {"column_names": names, "bucket_boundaries": bounds, "bucket_batch_sizes": sizes} | _given(
            element_length_function=element_length_function,
            pad_info=op.collator.pad_info,
            pad_to_bucket_boundary=pad_to_bucket_boundary,
            drop_remainder=drop_remainder,
        )
        return self._then("BucketBatchByLengthOp", op, params)

    @_serializable
    def pack(
        self,
        column: Names,
        length: int,
        drop_remainder: bool = True,
        *,
        strategy: Literal["concat", "best_fit"] = "concat",
        pad_value: float | Sequence[float] | Mapping[str, float] | None = None,
        segments: bool | None = None,
        buffer_size: int = _packing.BUFFER_SIZE,
    ) -> Dataset:
        """Join the sequences of one or several columns into rows of `length`. Other columns go.

        "concat" joins them end to end and cuts where a row is full; `drop_remainder` drops the last row if it
        is not. "best_fit" fills each row with whole sequences from the next `buffer_size`, and pads the rest
        with `pad_value`: 0, or a value for each column. It cuts only those longer than a row, and drops none.

        With `segments`, the columns "segment_ids" (from 1; 0 is padding) and "positions" (from 0 in each
        segment) are added. That is the default with "best_fit" or a list of columns.
        """
        arguments = column, length, drop_remainder, strategy, pad_value, segments, buffer_size
        return self._wrap(_packing.pack_node(self._node, *arguments))

    @_serializable
    def shuffle(self, buffer_size: int) -> Dataset:
        """Give a random one of the next `buffer_size` rows at each step, afresh each epoch."""
        op = ShuffleOp(check_int("buffer_size", buffer_size, 2))
        return self._then("ShuffleOp", op, {"buffer_size": op.size})

    @_serializable
    def filter(
        self,
        predicate: Function,
        input_columns: Names | None = None,
        num_parallel_workers: int | None = None,
        *,
        max_workers: int | None = None,
        pinned: bool = False,
    ) -> Dataset:
        """Keep the rows for which `predicate(*input_columns)` is true. By default it gets all columns."""
        check_callable("predicate", predicate)
        op = FilterOp(predicate, _nodes.known_columns("input_columns", input_columns, self._node))
        pool = _nodes.pool(num_parallel_workers, max_workers, pinned)
        params = {"predicate": predicate, "input_columns": op.inputs}
        return self._then("FilterOp", op, params, pool)

    @_serializable
    def flat_map(
        self, func: Function, num_parallel_workers: int | None = None, *, output_columns: Names | None = None
    ) -> Dataset:
        """Replace each row by the rows of `func(*columns)`: a dataset, or an iterable of rows.

        `output_columns` names the columns of those rows. By default a dataset keeps its own, and an iterable
        has this dataset's. They stream, so one row may give more than the memory budget.
        """
        check_callable("func", func)
        outputs = None if output_columns is None else check_names("output_columns", output_columns)
        op, pool = FlatMapOp(func, open_rows, outputs), _nodes.pool(num_parallel_workers)
        return self._then("FlatMapOp", op, {"func": func} | _given(output_columns=outputs), pool, outputs)

    @_serializable
    def repeat(self, count: int | None = None) -> Dataset:
        """Go through the dataset `count` times in each epoch; None or -1 means for ever."""
        count = None if count is None or count == -1 else check_int("count (or -1)", count, 1)
        return self._then("RepeatOp", RepeatOp(count), {"count": count})

    @_serializable
    def take(self, count: int = -1) -> Dataset:
        """The first `count` rows of each pass; -1 means all."""
        if count == -1:
            return self._wrap(self._node)
        return self._wrap(_nodes.take(self._node, check_int("count (or -1)", count, 1, _MAX_COUNT)))

    @_serializable
    def skip(self, count: int) -> Dataset:
        """All but the first `count` rows of each pass."""
        count = check_int("count", count, 0, _MAX_COUNT)
        return self._then("SkipOp", SkipOp(count), {"count": count})

    @_serializable
    def project(self, columns: Names) -> Dataset:
        """Only these columns, in this order."""
        return self._wrap(_nodes.project(self._node, check_names("columns", columns)))

    @_serializable
    def rename(self, input_columns: Names, output_columns: Names) -> Dataset:
        """Give columns new names."""
        old, new = check_names("input_columns", input_columns), check_names("output_columns", output_columns)
        _nodes.known_columns("input_columns", old, self._node)
        if len(old) != len(new):
            raise ValueError(f"input_columns has {len(old)} names, and output_columns {len(new)}")
        params = {"input_columns": old, "output_columns": new}
        return self._then(
            "RenameOp", EditOp(old, new), params, columns=_nodes.columns_after(self._node, old, new)
        )

    @_serializable
    def cache(self, folder: str | os.PathLike[str] | None = None, max_bytes: int | None = None) -> Dataset:
        """Keep the rows of the ops before this, so that each is made once. The stream does not change.

        Each epoch still has its own order, and later ops their own draws. Rows are kept in memory, up to
        half of the memory budget, or in `folder`, where other ranks and later jobs find them as long as the
        data, the code and the values that it holds are the same. At `max_bytes` it keeps what it has.

        It may follow `map`, `filter` and the ops that only choose or order rows. An op before it that draws
        random numbers or reads `epoch()` is an error.
        """
        return self._wrap(_cache.cached(self._node, folder, max_bytes))

    def distribute(self, address: str | None = None) -> Dataset:
        """Run every op up to here on a Ray cluster. Later ops stay on this machine; the data is the same.

        `address` is the "host:port" of the cluster's head. By default it is the cluster that this process
        has joined with `ray.init`, or else that of `RAY_ADDRESS`, or else the one running on this machine.
        It needs the extra `mdpipe[ray]`.
        """
        from mdpipe._runtime.ray import RayCluster

        return self._wrap(self._node.on(RayCluster.at(address)))

    def apply(self, apply_func: Callable[[Dataset], Dataset]) -> Dataset:
        """`apply_func(self)`, for chaining."""
        check_callable("apply_func", apply_func)
        return _datasets("the result of apply_func", apply_func(self))[0]

    def zip(self, datasets: Dataset | Sequence[Dataset]) -> Dataset:
        """Join the columns of this dataset and others, row by row, until the shortest ends."""
        return zip((self, *_datasets("datasets", datasets)))

    def concat(self, datasets: Dataset | Sequence[Dataset]) -> Dataset:
        """This dataset's rows, then those of the others, which must have the same columns. Also `+`."""
        nodes, columns = _aligned([self, *_datasets("datasets", datasets)])
        if isinstance(nodes[0].op, ConcatOp):  # a long chain of `+` stays flat
            nodes = (*nodes[0].inputs, *nodes[1:])
        return self._wrap(Node("ConcatOp", ConcatOp(len(nodes)), nodes, columns))

    __add__ = concat

    def split(self, sizes: Sequence[float], randomize: bool = True) -> tuple[Dataset, ...]:
        """Parts that never overlap, by row counts or by fractions.

        With `randomize`, rows are dealt by the seed at the time of the call (0 if none is set), so the
        parts are the same in every epoch, rank and rerun.
        """
        seed = config._settings.seed or 0 if check_bool("randomize", randomize) else None
        counts = _splitting.part_sizes(sizes, self.get_dataset_size())
        return tuple(self._wrap(node) for node in _splitting.split(self._node, counts, seed))

    def shard(
        self,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        exact: bool = False,
        steps_per_epoch: int | None = None,
        group: Any = None,
    ) -> Dataset:
        """This rank's share of the rows. By default the process group or the launcher says which rank it is.

        Shares wrap round to one length, so that all ranks take as many steps. With `exact`, each row is
        in one share once, for evaluation. With `steps_per_epoch`, an epoch of the whole pipeline, later
        ops included, is cut or repeated to that many items. Each rank reads only its own rows, so an op
        before this one that must see them all is refused by name.

        Where several ranks hold one model, `group` is torch's data-parallel process group, or that axis of a
        `DeviceMesh`. The rows are divided among its members, so ranks with one place in it read the same.
        """
        if group is not None:
            num_shards, shard_id = _ranks.place_in(group, num_shards, shard_id)
        place = num_shards, shard_id, exact, steps_per_epoch, group is not None
        return self._wrap(_ranks.shard(self._node, *place))

    def use_sampler(self, new_sampler: Any) -> None:
        """Read by this sampler instead. Datasets that were already made from this one do not change.

        A part of a `split` takes a built-in sampler, which chooses among the part's rows. A `concat` takes
        a `DistributedSampler` with `shuffle=False`, which gives each row to one shard.
        """
        from mdpipe.dataset._sampling import sampled

        self._unsampled = self._unsampled or self._node
        self._become(sampled(self._unsampled, new_sampler))

    def reset(self) -> None:
        """Does nothing, as in MindSpore: each iterator and each `for` starts afresh."""

    def num_classes(self) -> int | None:
        """How many classes the source has, or None if it has no such notion."""
        return None if self._source is None else self._source.num_classes()

    def get_class_indexing(self) -> dict[str, int]:
        """The source's labels by class name; empty if it has none."""
        return {} if self._source is None else self._source.get_class_indexing()


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None and value is not False}


def _datasets(name: str, value: Any) -> list[Dataset]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, Dataset) for item in items):
        raise TypeError(f"{name} must be a dataset, or a list or tuple of them, not {value!r:.200}")
    return items


def _aligned(datasets: list[Dataset]) -> tuple[tuple[Node, ...], tuple[str, ...] | None]:
    """Nodes whose rows can follow each other: the same columns, in the first one's order."""
    nodes = [dataset._node for dataset in datasets]
    columns = nodes[0].columns
    for at, node in enumerate(nodes):
        if columns and node.columns and node.columns != columns:
            if set(node.columns) != set(columns):
                raise ValueError(f"the datasets' columns differ: {list(columns)} and {list(node.columns)}")
            nodes[at] = _nodes.project(node, columns)
    return tuple(nodes), columns


def zip(datasets: Sequence[Dataset]) -> Dataset:
    """Join the columns of several datasets, row by row, until the shortest ends."""
    items = _datasets("datasets", datasets)
    if len(items) < 2:
        raise ValueError("zip needs at least two datasets")
    nodes = tuple(item._node for item in items)
    known = all(node.columns for node in nodes)
    columns = _nodes.distinct([name for node in nodes for name in node.columns or ()])
    return items[0]._wrap(Node("ZipOp", ZipOp(), nodes, columns if known else None, pool=PoolSize(1)))


def mix(
    datasets: Sequence[Dataset],
    weights: Sequence[float] | Mapping[int, Sequence[float]] | Callable[[int], Sequence[float]] | None = None,
    *,
    on_end: Literal["stop", "continue", "repeat"] = "stop",
) -> Dataset:
    """Draw each row from one of several datasets at random, in proportion to `weights` (by default equal).

    For a schedule, `weights` is a dict of lists by the row from which each holds, or a function of the row's
    number. Rows are counted over all ranks, from 0 in each epoch.

    When the dataset that is drawn has run out, the mix will "stop", or "continue" with the others until all
    have ended, or "repeat" that one until all have ended once. `repeat()` them for a stream with no end.
    """
    items = _datasets("datasets", datasets)
    op, params = _mixing.mix_op(len(items), weights, on_end)
    nodes, columns = _aligned([item for item, included in builtins.zip(items, op.included) if included])
    return items[0]._wrap(_mixing.mix_node(op, params, nodes, columns))

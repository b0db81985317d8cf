"""A running pipeline, as its user sees it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from mdpipe._metrics.stats import Stats
from mdpipe._plan.errors import PipelineError
from mdpipe._plan.settings import MAX_CONCURRENCY, MAX_DEPTH, MAX_WORKERS, Settings
from mdpipe._schedule.resume import Cursor
from mdpipe._util.checks import check_int
from mdpipe.dataset import _launch, _mixing, _ranks, _tree
from mdpipe.dataset._graph import Node, make_plan
from mdpipe.dataset._state import StateFormat, graph_of

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="Iterator[Any]")


class Iterator(Generic[_T]):
    """A running pipeline, made by a dataset's `create_*_iterator` methods. It is a context manager.

    Each `for` takes one epoch; after a `break`, the next `for` goes on where that one stopped. Its
    processes end after its last epoch, on `close`, or when it is dropped.
    """

    __module__ = "mdpipe"

    def __init__(
        self,
        root: Node,
        settings: Settings,
        epochs: int | None,
        convert: Callable[[tuple[str, ...], tuple[Any, ...]], _T],
        quiet: bool = False,
        closes_itself: bool = True,
    ) -> None:
        self._steps = None if quiet else _tree.steps_per_epoch(root)
        if not quiet:
            _ranks.warn_of_unequal_steps(root, settings)
        root = _tree.with_steps_per_epoch(root)
        self._epochs = epochs
        self._closes_itself = closes_itself
        self._convert = convert
        self._columns = root.columns
        self._root = root
        self._launch = partial(_launch.start, settings=settings, epochs=epochs, quiet=quiet)
        self._start(root)

    def _start(self, root: Node) -> None:
        self._running = root
        self._run = run = self._launch(root)
        self._close = weakref.finalize(self, run.close)
        self._state = StateFormat(root, run.plan)

    def __iter__(self: _Self) -> _Self:
        return self

    def __next__(self) -> _T:
        run = self._run
        if self._epochs is not None and run.epoch >= self._epochs:
            raise RuntimeError(
                f"this iterator has given its {self._epochs} epochs; raise num_epochs for more"
            )
        step, row = run.step, run.next()
        if row is None:
            if self._steps and step < self._steps:
                self.close()
                raise PipelineError(
                    f"This rank cannot make its steps_per_epoch of {self._steps}: "
                    f"after {step} steps, a whole pass over its shard gave nothing"
                )
            if run.epoch == self._epochs and self._closes_itself:
                self.close()
            raise StopIteration
        return self._convert(run.names, row)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("an iterator cannot be pickled; save its state_dict(), or pass the dataset")

    def close(self) -> None:
        """End the pipeline's processes and free its memory. Batches that you hold stay valid."""
        self._close()

    stop = close  # MindSpore's name

    def get_col_names(self) -> list[str]:
        """The column names, in order. After a `flat_map` they are known from the first item on."""
        return list(self._columns or self._run.names)

    def stats(self) -> Stats:
        """A snapshot of the pools and rings; after `close`, the last one."""
        return _mixing.with_counts(self._running, self._run, self._run.stats())

    def explain(self) -> str:
        """A table of what each op costs, and a verdict on what limits the pipeline."""
        return self._run.explain()

    def resize(
        self,
        op: str,
        num_parallel_workers: int | None = None,
        prefetch_size: int | None = None,
        *,
        concurrency: int | None = None,
    ) -> None:
        """Change an op's pool, ring or rows in flight while data flows. The data stays the same.

        `op` is a name from `stats()`, such as "MapOp(ID:3)". The change starts at once; a busy worker
        finishes its chunk before it leaves.
        """
        stages = {node.name: node for node in self._run.plan.stages}
        for name, stage in stages.items():
            if any(each.name == op for each in stage.includes):
                workers_name = self._run.plan.cluster.workers_name
                raise ValueError(f"{op} runs inside the {workers_name} of {name}; resize that op")
        if op not in stages:
            raise ValueError(f"there is no op {op!r}; the ops are {list(stages)}")
        node, workers, depth = stages[op], num_parallel_workers, prefetch_size
        if workers is not None:
            what = f"num_parallel_workers of {'the sequential op ' * node.traits.sequential}{op}"
            workers = check_int(what, workers, node.pool.min_workers, node.pool.max_workers or MAX_WORKERS)
        if depth is not None:
            depth = check_int("prefetch_size", depth, 1, MAX_DEPTH)
        if concurrency is not None:
            if node.calls.concurrency is None or node.traits.stateful:
                raise ValueError(
                    f"{op} was not given concurrency=, so its function may not be safe to overlap"
                )
            concurrency = check_int("concurrency", concurrency, 1, MAX_CONCURRENCY)
        self._check_open()
        self._run.resize(op, workers, depth, concurrency)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, counted from 0. Shuffles and random draws depend on its number."""
        epoch = check_int("epoch", epoch, 0, 2**62 if self._epochs is None else self._epochs - 1)
        self._check_open()
        run = self._run
        if (run.epoch, run.step) != (epoch, 0):
            run.move_to(Cursor(run.seed, epoch, 0, _mixing.lasting(self._running, run)), origin=epoch)

    def set_mix_weights(
        self, weights: Sequence[float] | Mapping[int, Sequence[float]] | None, op: str | None = None
    ) -> None:
        """Change the weights of a `mix`, from the next row that no delivered item or buffer has drawn.

        They hold in later epochs too, and are part of the state. A dict is a schedule, as in `mix`, and None
        goes back to the pipeline's own. With several mixes, `op` is the name of one, from `stats()`.
        What was prefetched is dropped, so a change costs as much as a resume.
        """
        self._check_open()
        _mixing.set_weights(self._running, self._run, weights, op)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item delivered, as JSON-serialisable data.

        It holds no rows, and can be taken at any time: after an error or `close`, in a signal handler, or
        from another thread while `next` waits.
        """
        return self._state.write(self._run.position())

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from a saved position, under the seed that it was saved with, at any worker count.

        Given a list with the state of every rank of a job, any number of ranks share out what was left.
        """
        self._check_open()
        self._run.position()  # refuses an iterator that keeps no order
        if (root := graph_of(state, self._root)) is not self._running:
            # A state that is refused must leave this iterator as it was.
            StateFormat(root, make_plan(root, self._run.plan.settings, self._epochs)[0]).read(state)
            self._close()
            self._start(root)
        self._run.move_to(*self._state.read(state))

    def _check_open(self) -> None:
        if self._run.closed:
            raise RuntimeError("this iterator is closed")

"""The stand-in for torch's DataLoader."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from logging import INFO, WARNING
from typing import Any, Literal, TypeVar

import torch.utils.data

from mdpipe import config
from mdpipe._metrics.stats import Stats
from mdpipe._runtime.log import log
from mdpipe.dataset import _nodes
from mdpipe.torch import _counts, _lightning, _saved
from mdpipe.torch._epochs import EpochStart, InProcess, Pooled, Progress, attempt
from mdpipe.torch._generators import Generators
from mdpipe.torch._pools import Pools
from mdpipe.torch._positions import length_of
from mdpipe.torch._reading import Replica

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """`torch.utils.data.DataLoader`, on mdpipe's pools and rings. Every argument means what it does there.

    `num_workers="auto"` lets AutoTune size the pool; a number is kept unless AutoTune is enabled, and 0
    always reads in this process. Its processes end on `close`, or when it and its iterators are dropped.

    `concurrency` and `retries` are as in `Dataset.map`, for `__getitem__`, which may be `async def`. With
    them, `num_workers` is "auto" unless it is given.
    """

    __module__ = "mdpipe.torch"
    _iterator: Any
    concurrency: int | Literal["auto"] | None = None
    retries = 0
    _skipped = 0  # batches at the start of each epoch that count as delivered

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = _counts.UNSET,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        concurrency: int | Literal["auto"] | None = None,
        retries: int = 0,
    ) -> None:
        streams = isinstance(dataset, torch.utils.data.IterableDataset)
        getters = (
            [] if streams else [getattr(dataset, name, None) for name in ("__getitem__", "__getitems__")]
        )
        self.concurrency, self.retries, _ = _nodes.calls(concurrency, retries, getters)
        if self.concurrency or self.retries:
            if streams:
                raise ValueError(
                    "concurrency and retries need a map-style dataset, whose rows can be read in any order"
                )
            if num_workers is _counts.UNSET:
                num_workers = "auto"
            elif not num_workers:
                raise ValueError(
                    "concurrency, retries and an async __getitem__ need workers: leave num_workers out"
                )
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, _counts.checked(num_workers), collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        self._kept: list[Pools] = []
        self._progress: Progress | None = None
        self._loaded: dict[str, Any] | None = None
        self._before_iter: Any = None  # what `state_dict` gives while `iter` is opening an epoch
        self._replica: Replica | None = None  # an iterable dataset that is read in this process
        self._streams: int | None = None  # the number of workers that an iterable dataset last had
        self._warns_of_accelerate = True

    @property
    def num_workers(self) -> int:
        # Accelerate's `skip_first_batches` reads this, and then builds a loader of torch's in our place.
        from mdpipe.torch._accelerate import keep_skipping_on_mdpipe

        keep_skipping_on_mdpipe()
        workers: int = vars(self)["num_workers"]
        return workers

    @num_workers.setter
    def num_workers(self, value: Any) -> None:
        self.__dict__["num_workers"] = _counts.checked(value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": [], "_progress": None, "_iterator": None}

    def check_worker_number_rationality(self) -> None:
        """More workers than cores suit a dataset that waits; `explain` tells when they do not."""

    def __iter__(self) -> Any:
        return self._resumed_by_lightning() if _lightning.is_resuming(self) else self._next_epoch()

    def _resumed_by_lightning(self) -> Iterator[Any]:
        """Opens the epoch at the first `next`, by when Lightning has set the sampler's epoch.

        If the saved epoch has no batches left, it goes on to the next: Lightning would count an empty one.
        """
        if _saved.is_spent(self, self._loaded):
            generators = Generators(self)
            epochs = generators.epochs()
            next(self._next_epoch(), None)
            generators.restore(epochs, between_epochs=True)
        yield from self._next_epoch()

    def _next_epoch(self) -> Any:
        if not self.persistent_workers:
            return self._get_iterator()
        if isinstance(self._iterator, Pooled) and self._loaded is None:
            self._opening(lambda: self._iterator._reset(self))
        else:
            self._iterator = self._get_iterator()
        return self._iterator

    def _get_iterator(self) -> Any:
        return self._opening(self._open)

    def _opening(self, call: Callable[[], Any]) -> Any:
        """Opening an epoch draws from generators, so meanwhile `state_dict` gives the earlier state."""
        self._before_iter = self._loaded or attempt(self._state)
        try:
            return call()
        finally:
            self._before_iter = None

    def _open(self) -> InProcess | Pooled:
        workers = self._pool_size()
        start = EpochStart() if self._loaded is None else _saved.restore(self, self._loaded)
        epoch = Pooled(self, workers, start) if workers else InProcess(self, start)
        self._progress, self._loaded = epoch.progress, None
        return epoch

    def _pool_size(self) -> int:
        workers, auto = int(self.num_workers), isinstance(self.num_workers, _counts.Auto)
        if not workers and self.timeout:
            raise ValueError("timeout needs num_workers > 0")
        if not workers or not isinstance(self.dataset, torch.utils.data.IterableDataset):
            return workers
        if config.get_debug_mode():
            return 0
        if auto:
            workers = _saved.streams(self._loaded) or self._streams or _counts.auto_streams(self.dataset)
        if workers != self._streams and (auto or config.get_enable_autotune()):
            known = not auto or _counts.shares(self.dataset) is not None
            why = (
                "each worker reads the share that its id gives it, so another number would change the data"
                if known
                else "more could each give every row. If it shares its rows out by get_worker_info(), give "
                "num_workers a number, or give the dataset the attribute shards_by_worker = True"
            )
            text = (
                f"The iterable dataset {type(self.dataset).__name__} keeps a fixed pool of {workers}: {why}"
            )
            log(INFO, text, final=not known or config.get_enable_autotune(), once=True)
        self._streams = workers
        return workers

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the latest iterator delivered.

        It is JSON-serialisable if the states of the dataset and the sampler, where they have any, are. It can
        be taken at any time, also in a signal handler or from another thread, and never waits for `next`.
        """
        return self._state()

    def _state(self) -> dict[str, Any]:
        ahead, ended = _lightning.reading(self)
        while True:
            progress = self._progress
            at = latest = None if progress is None else progress.snapshot
            if held := self._before_iter or self._loaded:
                if isinstance(held, Exception):
                    raise held
                return copy.deepcopy(held)
            if progress and at and not at.finished:
                cut_short = ended and progress.position.steps != length_of(self)
                at = progress.previous if ahead else at._replace(finished=cut_short)
            state = _saved.write(self, at)
            # Some parts are read from live objects, which another thread may have begun to change.
            live = at is None or at.finished or (state["dataset"] is not None and not at.dataset)
            same = self._progress is progress and (progress and progress.snapshot) is latest
            if not live or (same and self._before_iter is None):
                return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter` go on from a saved position; after a finished epoch, it begins the next."""
        self._loaded = _saved.check(self, state_dict)

    def stats(self) -> Stats:
        """A snapshot of the pool and its ring; after `close`, the last one. Without workers it has no ops."""
        if self._kept:
            return self._kept[0].run.stats()
        return Stats((), steps=self._progress.position.steps if self._progress else 0)

    def explain(self) -> str:
        """What a batch costs, and a verdict on what limits the loader."""
        if self._kept:
            return self._kept[0].run.explain()
        return "The loader has not run." if self.num_workers else "With num_workers=0 nothing is measured."

    def close(self) -> None:
        """End the workers and free their memory now. Batches that you hold stay valid, as does the loader."""
        for pools in self._kept:
            pools.close()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it builds a loader of torch's from this one's attributes."""
        if self._warns_of_accelerate and self.num_workers:
            self._warns_of_accelerate = False
            log(
                WARNING,
                f"Accelerate replaces this loader by torch's own, with {int(self.num_workers)} workers. "
                "To stay on mdpipe, call mdpipe.torch.prepare(accelerator, ...) for accelerator.prepare(...)",
            )
        return False
